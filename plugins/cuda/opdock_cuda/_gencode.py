"""The targets of an extension: from its flags, TORCH_CUDA_ARCH_LIST, the cards or the defaults."""

import os
import re
from collections.abc import Sequence

from opdock import gpu
from opdock_cuda import _targets

_OPTIONS = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")


def choose(
    nvcc: gpu.Compiler, flags: Sequence[str], present: Sequence[str]
) -> tuple[list[str], bool]:
    """nvcc's flags, and whether they depend on the cards. Raises ValueError for a bad list."""
    if any(flag.startswith(_OPTIONS) for flag in flags):
        return [], any(re.search(r"(^|(arch|ure)=)native$", flag) for flag in flags)
    asked = _targets.parse(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    codes = re.findall(r"sm_(\d+)", gpu.output_of([nvcc.path, "--list-gpu-code"]))
    offered = _targets.with_suffixes(sorted(set(map(int, codes))), nvcc.version)
    wanted = asked or _for_cards(present, offered)
    if missing := [each for each in wanted if _targets.as_cubin(each) not in offered]:
        raise gpu.ChildFailed(f"it cannot target {missing[0]}, only {', '.join(offered)}")
    return [
        f"-gencode=arch=compute_{each.partition('_')[2]},code={each}" for each in wanted
    ], not asked


def _for_cards(present: Sequence[str], offered: Sequence[str]) -> list[str]:
    if not present:
        return [each for each in _targets.DEFAULTS if each in offered]
    best = set()
    for card in present:  # one that is newer than nvcc gets PTX
        runnable = _targets.runnable_on(_targets.number_of(card))
        best.add(next((each for each in runnable if _targets.as_cubin(each) in offered), card))
    return sorted(best)
