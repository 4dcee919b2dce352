"""What one probe has said so far, and what that amounts to when it ends."""

from opdock._text import decode, describe_exit
from opdock.registry import _frames
from opdock.registry._probe import Answer

_OUTPUT_KEPT = 4000


class Transcript:
    def __init__(self) -> None:
        self._reader = _frames.Reader()
        self._stage = "starting its probe"
        self._output = b""
        self.answer: Answer | None = None

    def hear(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            match message:
                case {"stage": str(stage)}:
                    self._stage = stage
                case {"answer": [value, str() | None as fault, str(output)]}:
                    self.answer = Answer(value, fault, output)

    def overhear(self, output: bytes) -> None:
        self._output = (self._output + output)[-_OUTPUT_KEPT:]

    def conclude(self, status: int | None, timeout: float) -> Answer:
        """`status` is the probe's return code, or None if it was still running."""
        output = decode(self._output)
        if self.answer:
            both = f"{output}\n{self.answer.output[-_OUTPUT_KEPT:]}"
            return self.answer._replace(output=both.strip())
        if status is None:
            cause = f"gave no answer within {timeout:g} s (OPDOCK_PROBE_TIMEOUT)"
        else:
            cause = describe_exit(status)
        return Answer(None, f"{self._stage} {cause}", output)
