"""opdock's exceptions. Each says what failed, what was found, and what to do next."""

from opdock._text import printable


class OpdockError(RuntimeError):
    """The base of opdock's own errors."""

    summary: str
    found: str
    fix: str

    def __init__(self, summary: str, *, found: str = "", fix: str = "") -> None:
        self.summary, self.found, self.fix = summary, found, fix
        lines = [summary]
        for label, text in (("found:", found), ("fix:", fix)):
            if text:
                lines.append(f"  {label:<8}" + text.replace("\n", "\n" + " " * 10))
        super().__init__(printable("\n".join(lines)))


class BackendUnavailableError(OpdockError):
    """A backend that was asked for is unknown, absent, broken or disabled."""


class BuildError(OpdockError):
    """A native op could not be built or loaded."""
