"""GPU kinds, and how a request for one is matched and worded."""

import re

from opdock.remote import Job

#: GB as sold. A kind that comes in several sizes has its smallest.
MEMORY = {
    "T4": 16,
    "V100": 16,
    "L4": 24,
    "A10": 24,
    "A10G": 24,
    "A100": 40,
    "A100-40GB": 40,
    "L40": 48,
    "L40S": 48,
    "A100-80GB": 80,
    "H100": 80,
    "RTX-PRO-6000": 96,
    "H200": 141,
    "B200": 180,
    "MI210": 64,
    "MI300X": 192,
    "MI325X": 256,
}


def _words(name: str) -> set[str]:
    """Ray writes 80G where others write 80GB."""
    return {re.sub(r"^(\d+)G$", r"\1GB", word) for word in re.findall(r"[^\W_]+", name.upper())}


def is_kind(name: str, kind: str | None) -> bool:
    """Match whole words: "NVIDIA A100-SXM4-80GB" is an A100-80GB and an A100, but no A10."""
    return kind is None or set() < _words(kind) <= _words(name)


def gigabytes_of(name: str) -> int:
    """The GB that a GPU of this name surely has; 0 if that is not known."""
    return max((size for kind, size in MEMORY.items() if is_kind(name, kind)), default=0)


def describe_request(job: Job) -> str:
    if not job.gpu_count:
        return "no GPU"
    memory = f" with at least {job.gpu_memory:g} GB" if job.gpu_memory else ""
    return f"{job.gpu_count} x {job.gpu or 'GPU'}{memory}"
