"""Facts about this process, noted when opdock is first imported."""

import os
import time

IMPORTED_AT = time.time()
_IMPORTED_BY = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTED_BY
