"""`opdock new op NAME`: write a package that works as it stands."""

import argparse
import keyword
import re
import sys
from pathlib import Path

from opdock import host
from opdock.errors import OpdockError

_TEMPLATES = Path(__file__).with_name("templates")
# torch's own namespaces, and our ops.
_TAKEN = ("aten", "prim", "prims", "quantized", "c10d", "adam", "grad_norm", "tests")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=sorted(each.name for each in _TEMPLATES.iterdir()))
    parser.add_argument("name", help="of the folder, the package and the op")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or keyword.iskeyword(name):
        raise OpdockError(
            f"{name!r} is not a valid package name.",
            fix="use lower-case letters, digits and single underscores, starting with a letter",
        )
    if name in _TAKEN or name in sys.stdlib_module_names or host.is_installed(name):
        raise OpdockError(f"the name {name} is taken by a module or an op.", fix="choose another")
    template = _TEMPLATES / arguments.kind
    try:
        Path(name).mkdir()  # fails if anything is there, so nothing is overwritten
        for source in sorted(template.rglob("*.in")):
            place = str(source.relative_to(template).with_suffix(""))
            target = Path(name, place.replace("NAME", name))
            target.parent.mkdir(exist_ok=True)
            target.write_text(source.read_text("utf-8").replace("NAME", name), "utf-8")
    except OSError as error:
        raise OpdockError(
            f"./{name} cannot be made.", found=str(error), fix="choose another name or folder"
        ) from error
    steps = (f"pip install ./{name}", f"pytest {name}/tests", f"opdock bench {name}")
    print(f"Wrote ./{name}. Next:", *steps, sep="\n  ")
    return 0
