"""The least time in which a device's memory can serve an op's reads and writes.

No one pattern is a limit: a read outruns a copy, and so does an update in place. So several are
timed, and the op is allowed the best rate of any for its reads, for its writes, and for both.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from opdock.testing._timing import Timings


class Stream(NamedTuple):
    run: Callable[[], object]
    read: int
    written: int


def streams(read: int, written: int, device: torch.device) -> dict[str, Stream]:
    """The copy moves the op's bytes. The rest span no more memory, so caches serve them as well."""
    source = torch.ones((read + written) // 8 + 1, dtype=torch.float32, device=device)
    copy = partial(torch.zeros_like(source).copy_, source)
    third = max(read, written) // 12 // 64 * 64 + 64
    whole = torch.zeros(3 * third, dtype=torch.float32, device=device)
    a, b, c = whole.chunk(3)
    return {
        "copy": Stream(copy, source.nbytes, source.nbytes),
        "read": Stream(whole.sum, whole.nbytes, 0),
        "fill": Stream(whole.zero_, 0, whole.nbytes),
        "update": Stream(whole.neg_, whole.nbytes, whole.nbytes),
        "gather": Stream(partial(a.addcmul_, b, c), whole.nbytes, a.nbytes),
    }


def share_of_bound(
    timings: Timings, name: str, read: int, written: int, timed: dict[str, Stream]
) -> float:
    """The bound's time over that of the rival `name`, which was timed beside the streams."""
    # What each stream would move in the rival's time.
    speeds = {key: timings.ratio(name, to=key) for key in timed}
    reads = [each.read * speeds[key] for key, each in timed.items()]
    writes = [each.written * speeds[key] for key, each in timed.items()]
    both = max(map(sum, zip(reads, writes, strict=True)))
    return max(read / max(reads), written / max(writes), (read + written) / both)
