"""Runs a job in a sandbox on Modal.

Three things end the billing, each without the others: we terminate the sandbox, its app lives
only while we are connected, and the sandbox has a time limit of its own.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import opdock
from opdock._extras import import_package
from opdock.errors import OpdockError
from opdock.remote import Connection, Job, Runner
from opdock.remote._console import note
from opdock.remote.runners._modal_machine import choose_gpu, choose_image

_PROGRAM = "/tmp/opdock-job.pyz"
_TRANSFER_TIME = 600  # seconds beyond the job's limit, for the files to go and come
_LONGEST_LIFE = 24 * 3600
# Any one of these sets of settings lets the SDK sign in.
_CREDENTIALS = (
    ("token_id", "token_secret"),
    ("access_token",),
    ("oauth_refresh_token",),
    ("oidc_token_file",),
)
_CAVEATS: dict[str | None, str] = {
    "nsys": "Modal says that nsys needs its runc runtime, which only some accounts have. If yours "
    "does, set MODAL_FUNCTION_RUNTIME=runc; else use --profile torch, which needs nothing",
    "ncu": "Modal may deny the system calls and counters that ncu needs; if it does, use "
    "--profile torch, which needs nothing",
}


class ModalRunner(Runner):
    def plan(self, job: Job) -> Mapping[str, str]:
        return {
            "gpus": choose_gpu(job) or "none",
            "image": choose_image(job).describe(),
            "sandbox": f"Modal ends it after {_lifetime(job)} s at the latest",
            **({"caveat": _CAVEATS[job.profile]} if job.profile in _CAVEATS else {}),
        }

    @contextlib.contextmanager
    def start(self, job: Job, program: Path) -> Iterator[Connection]:
        modal = import_package("the modal runner", "modal")
        _check_credentials(modal.config.config)
        gpu, image, app = choose_gpu(job), choose_image(job).declare(modal), modal.App("opdock")
        note(f"starting a sandbox on Modal with {gpu or 'no GPU'}; a new image takes minutes")
        # `closing` hides our exceptions from `app.run`, which would swallow a KeyboardInterrupt.
        with contextlib.closing(contextlib.ExitStack()) as stack:
            stack.enter_context(app.run())
            with contextlib.redirect_stdout(sys.stderr), modal.enable_output():  # the image's log
                sandbox = modal.Sandbox.create(
                    "sleep", "infinity", app=app, image=image, gpu=gpu, timeout=_lifetime(job)
                )
                stack.callback(sandbox.terminate)
            sandbox.filesystem.copy_from_local(program, _PROGRAM)
            process = sandbox.exec("sh", "-c", 'exec python "$0" 2>&1', _PROGRAM, text=False)
            yield _SandboxConnection(process)


class _SandboxConnection:
    def __init__(self, process: Any) -> None:
        self._input = process.stdin
        self._chunks: Iterator[bytes] = filter(None, process.stdout)

    def read(self) -> bytes:
        return next(self._chunks, b"")

    def stop(self) -> None:
        self._input.write_eof()
        self._input.drain()


def _lifetime(job: Job) -> int:
    seconds = math.ceil(job.timeout) + _TRANSFER_TIME
    if seconds > _LONGEST_LIFE:
        raise OpdockError(
            "a sandbox on Modal lives for 24 hours at most.",
            found=f"a time limit of {job.timeout:g} s, and {_TRANSFER_TIME} s to move files",
            fix=f"use --timeout {_LONGEST_LIFE - _TRANSFER_TIME} or less",
        )
    return seconds


def _check_credentials(config: Any) -> None:
    def is_set(key: str) -> bool:
        try:
            return bool(config.get(key))
        except KeyError:  # a setting of a newer SDK
            return False

    if not any(all(map(is_set, keys)) for keys in _CREDENTIALS):
        raise OpdockError(
            "the modal runner has no credentials.",
            found="no token in the environment or in Modal's active profile",
            fix="run `modal token new`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET",
        )


@opdock.hookimpl
def opdock_runner() -> Runner:
    return ModalRunner()
