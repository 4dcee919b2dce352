"""`opdock build`: build ops ahead of time. It needs no device, and imports no torch."""

import argparse
from pathlib import Path

import opdock
from opdock._text import printable
from opdock.build import _bundle, _prebuild


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument("--backend", help="default: the current accelerator")
    parser.add_argument(
        "--arch",
        metavar="LIST",
        action="append",
        help="targets, such as '8.0;9.0', gfx942 or avx2; may be repeated",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="write or extend a bundle here")


def run(arguments: argparse.Namespace) -> int:
    if arguments.out:
        _bundle.held_in(arguments.out)  # refuse a foreign folder before the work, not after
    backend = arguments.backend or opdock.get_accelerator().name
    targets = ";".join(arguments.arch) if arguments.arch else None
    requests = _prebuild.plan(backend, arguments.ops, targets)
    built = []
    for request, artifact in _prebuild.build_all(requests):
        built.append((request, artifact))
        what = f"{request.op} for {request.backend.name} ({request.target})"
        line = f"[{len(built)}/{len(requests)}] {what}: {artifact.origin}, {artifact.toolchain}"
        print(printable(line), flush=True)
    if arguments.out:
        _prebuild.write_bundle(arguments.out, built)
        print(printable(f"To use the bundle, put {arguments.out} in OPDOCK_PREBUILT_PATH."))
    return 0
