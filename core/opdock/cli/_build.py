"""`opdock build`: build ops ahead of time. It needs no device, and no torch for built-in ops."""

import argparse
import tempfile
from pathlib import Path

import opdock
from opdock import registry
from opdock._text import listing, printable
from opdock.build import _bundle, _prebuild, _wheel
from opdock.errors import OpdockError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument(
        "--backend",
        action="append",
        help="may be repeated; default: those in --arch, else the current accelerator",
    )
    parser.add_argument(
        "--arch",
        metavar="[BACKEND=]LIST",
        action="append",
        default=[],
        help="targets, such as '8.0;9.0', rocm=gfx942 or avx2; may be repeated",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="write or extend a bundle here")
    parser.add_argument("--wheel", action="store_true", help="write a wheel, into --out or dist")
    parser.add_argument(
        "--name", default="opdock-prebuilt", help="the wheel's (default: %(default)s)"
    )
    parser.add_argument(
        "--wheel-version", metavar="V", default=opdock.__version__, help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    # What can be refused is refused before the work, not after.
    if arguments.wheel:
        _wheel.module_name(arguments.name, arguments.wheel_version)
    elif arguments.out:
        _bundle.held_in(arguments.out)
    published = _published_sources(arguments.ops)
    requests = [
        request
        for backend, targets in _targets_by_backend(arguments.backend, arguments.arch).items()
        for request in _prebuild.plan(backend, arguments.ops, targets, published)
    ]
    built = []
    for request, artifact in _prebuild.build_all(requests):
        built.append((request, artifact))
        what = f"{request.op} for {request.backend.name} ({request.target})"
        line = f"[{len(built)}/{len(requests)}] {what}: {artifact.origin}, {artifact.toolchain}"
        print(printable(line), flush=True)
    if arguments.wheel:
        with tempfile.TemporaryDirectory() as bundle:
            _prebuild.write_bundle(Path(bundle), built)
            folder = arguments.out or Path("dist")
            wheel = _wheel.write(Path(bundle), folder, arguments.name, arguments.wheel_version)
        print(printable(f"To use the kernels, install {wheel}."))
    elif arguments.out:
        _prebuild.write_bundle(arguments.out, built)
        print(printable(f"To use the bundle, put {arguments.out} in OPDOCK_PREBUILT_PATH."))
    return 0


def _targets_by_backend(named: list[str] | None, lists: list[str]) -> dict[str, str | None]:
    named = named or [text.rpartition("=")[0] for text in lists]
    backends = ",".join(named).lower().replace(",", " ").split()
    targets: dict[str, list[str]] = {
        name: [] for name in backends or [opdock.get_accelerator().name]
    }
    for text in lists:
        backend, _, words = map(str.strip, text.rpartition("="))
        if not backend and len(targets) == 1:
            (backend,) = targets
        if backend.lower() not in targets:
            raise OpdockError(
                f"--arch {text} is for none of the backends being built ({listing(targets)}).",
                fix="write --arch BACKEND=LIST, and name that backend in --backend",
            )
        targets[backend.lower()].append(words)
    return {backend: ";".join(words) or None for backend, words in targets.items()}


def _published_sources(wanted: list[str]) -> dict[str, _prebuild.Published]:
    names = [entry.name for entry in registry.entries("opdock.ops")]
    if not (names := [name for name in names if name in wanted or not wanted]):
        return {}
    from opdock.ops._op import declaration  # imports torch

    return {name: (declaration(name).name, declaration(name).sources) for name in names}
