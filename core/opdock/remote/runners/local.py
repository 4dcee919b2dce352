"""Runs a job on this machine, in a copy of the folder and a bare environment, as if elsewhere."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import opdock
from opdock.errors import OpdockError
from opdock.remote import Connection, Job, Runner
from opdock.remote.runners._gpus import describe_request, is_kind
from opdock.remote.runners._process import Process

# These describe the machine, as another machine's own would.
_KEPT: tuple[str, ...] = (
    "PATH",
    "HOME",
    "USER",
    "LANG",
    "LC_ALL",
    "TERM",
    "TMPDIR",
    "LD_LIBRARY_PATH",
    "CUDA_HOME",
    "ROCM_PATH",
)
if os.name == "nt":  # without some of these, Python cannot even start
    _KEPT += ("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "TEMP", "TMP")
    _KEPT += ("USERNAME", "USERPROFILE", "APPDATA", "LOCALAPPDATA", "PROGRAMDATA", "PROGRAMFILES")
    _KEPT += ("PROGRAMFILES(X86)", "PROCESSOR_ARCHITECTURE", "NUMBER_OF_PROCESSORS", "CUDA_PATH")
# A driver reports less than a card is sold with: a 24 GB L4 shows 23.6.
_BYTES_IN_A_SOLD_GB = 0.95e9


class LocalRunner(Runner):
    def plan(self, job: Job) -> Mapping[str, str]:
        chosen = "".join(f" ({name}={value})" for name, value in _choose_gpus(job).items())
        return {
            "machine": "this one, in a temporary copy of the folder",
            "gpus": describe_request(job) + chosen if job.gpu_count else "all that are visible",
        }

    @contextlib.contextmanager
    def start(self, job: Job, program: Path) -> Iterator[Connection]:
        env = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT or name.endswith("_VISIBLE_DEVICES")
        }
        with contextlib.closing(Process(str(program), env | _choose_gpus(job))) as process:
            yield process


def _choose_gpus(job: Job) -> dict[str, str]:
    """Give the variables that show the job only the GPUs that it asked for."""
    if not job.gpu_count:
        return {}
    accelerator = opdock.get_accelerator()
    gpus = () if accelerator.device_type == "cpu" else accelerator.devices
    least = (job.gpu_memory or 0) * _BYTES_IN_A_SOLD_GB
    fitting = [
        gpu.index for gpu in gpus if is_kind(gpu.name, job.gpu) and gpu.total_memory >= least
    ]
    if len(fitting) < job.gpu_count:
        found = "\n".join(f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus)
        raise OpdockError(
            f"this machine does not have {describe_request(job)}.",
            found=found or "no GPU; `opdock report` says why",
            fix="ask for what is here, or use --on ray or --on modal",
        )
    return accelerator.visibility_environment(fitting[: job.gpu_count])


@opdock.hookimpl
def opdock_runner() -> Runner:
    return LocalRunner()
