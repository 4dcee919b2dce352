"""The few lines of a failed process's output that help a plugin's author."""

import re

_KEPT = 6


def summarize_output(output: str) -> str:
    """Its last lines, and the innermost frames if faulthandler saw it crash."""
    said, fatal, dump = output.partition("Fatal Python error")
    said += "\n" + fatal + dump.partition("\n")[0]
    stack = dump.partition("Current thread ")[2].partition("\n\n")[0]
    return "\n".join([*_lines(said)[-_KEPT:], *_lines(stack)[1:4]])


def _lines(text: str) -> list[str]:
    is_noise = re.compile(r'[\s^~]*$|\s*File "<frozen ').match
    return [line.strip()[:200] for line in text.splitlines() if not is_noise(line)]
