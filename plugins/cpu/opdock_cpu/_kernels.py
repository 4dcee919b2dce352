import os

from opdock import Sources

FOLDER = os.path.realpath(os.path.join(os.path.dirname(__file__), "kernels"))


def sources() -> dict[str, Sources]:
    """Each `NAME.cpp` is the op `NAME`."""
    return {
        name.removesuffix(".cpp"): Sources(files=[os.path.join(FOLDER, name)])
        for name in sorted(os.listdir(FOLDER))
        if name.endswith(".cpp")
    }
