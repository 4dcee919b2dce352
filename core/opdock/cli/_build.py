"""`opdock build`: build ops ahead of time. It needs no device, and no torch for built-in ops."""

import argparse
import contextlib
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import opdock
from opdock._log import warn, warn_once
from opdock._text import listing, printable
from opdock.build import Artifact, Request, _bundle, _platforms, _prebuild, _wheel
from opdock.cli._published import published_sources
from opdock.errors import OpdockError
from opdock.registry._op_names import DEEPSPEED_NAMES, op_names

_WHEEL_NAME = "opdock-prebuilt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="ours or DeepSpeed's; default: all")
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
    parser.add_argument(
        "--platform",
        metavar="LIST",
        action="append",
        default=[],
        help=f"of {listing(_platforms.WHEEL_TAGS)}, or all; default: this machine",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="write or extend a bundle here")
    parser.add_argument("--wheel", action="store_true", help="write a wheel, into --out or dist")
    parser.add_argument(
        "--into", metavar="WHEEL", type=Path, help="write a copy of this wheel that has the kernels"
    )
    parser.add_argument(
        "--check", action="store_true", help="build nothing, and fail unless bundles hold it all"
    )
    parser.add_argument("--name", default=_WHEEL_NAME, help="the wheel's (default: %(default)s)")
    parser.add_argument(
        "--wheel-version", metavar="V", default=opdock.__version__, help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    # Check the arguments before anything is compiled.
    if arguments.check and (
        arguments.out or arguments.wheel or arguments.into or arguments.platform
    ):
        raise OpdockError(
            "--check looks in this machine's bundles, and writes nothing.",
            fix="leave out --out, --wheel, --into and --platform; set OPDOCK_PREBUILT_PATH",
        )
    platforms, package = _platforms.parse(arguments.platform), _package(arguments)
    if arguments.out and not package:
        _bundle.held_in(arguments.out)
    failed: dict[str, None] = {}

    def fail(op: str, error: OpdockError) -> None:
        failed[op] = None
        warn_once(str(error), key=error.found)  # a missing compiler is logged once for all ops

    named = [op for name in arguments.ops for op in _ops_meant_by(name)]
    published = published_sources(fail, arguments.ops)
    ops = [op for op in named if op not in failed]
    requests = []
    if ops or not arguments.ops:
        backends = _targets_by_backend(arguments.backend, arguments.arch, bool(platforms))
        for backend, targets in backends.items():
            requests += _prebuild.plan(backend, ops, targets, published, fail, platforms)
    if arguments.check:
        return _check(requests, failed)
    if package:
        _wheel.require_same_sources(package, (file for each in requests for file in each.files))
    built = []
    with contextlib.closing(_prebuild.build_all(requests, fail, platforms)) as results:
        for request, artifact in results:
            built.append((request, artifact))
            line = f"{request.title}: {artifact.origin}, {artifact.toolchain}"
            print(printable(f"[{len(built)}/{len(requests)}] {line}"), flush=True)
    if built and package:
        _write_wheels(package, arguments.out, built, platforms)
    elif built and arguments.out:
        _prebuild.write_bundle(arguments.out, built)
        print(printable(f"To use the bundle, put {arguments.out} in OPDOCK_PREBUILT_PATH."))
    if failed:
        raise OpdockError(
            f"{listing(failed)} could not be built.",
            fix="correct the causes above, or name only the ops that you need",
        )
    if not built and (package or arguments.out):
        raise OpdockError(
            "nothing was written.",
            found=f"there is no kernel to build for {listing(arguments.ops)}",
            fix="name other ops, or none to build them all",
        )
    return 0


def _check(requests: Sequence[Request], failed: Collection[str]) -> int:
    missing = [*failed]
    for request in requests:
        if artifact := request.in_bundles():
            print(printable(f"{request.title}: in {artifact.path.parent}"))
        else:
            print(printable(f"{request.title}: missing"))
            missing.append(request.title)
    if missing:
        raise OpdockError(
            f"{len(missing)} kernel(s) are in no bundle that can serve.",
            found=listing(missing[:8]),
            fix="build them with --out DIR, and put DIR in OPDOCK_PREBUILT_PATH",
        )
    return 0


def _ops_meant_by(name: str) -> Sequence[str]:
    if name in op_names() or name not in DEEPSPEED_NAMES:
        return [name]
    if not DEEPSPEED_NAMES[name]:
        warn(f"{name} has no kernel to build")
    return DEEPSPEED_NAMES[name]


def _package(arguments: argparse.Namespace) -> _wheel.Package | None:
    """What the kernels go into, if that is a wheel."""
    if arguments.wheel and not arguments.into:
        return _wheel.new_package(arguments.name, arguments.wheel_version)
    if (arguments.name, arguments.wheel_version) != (_WHEEL_NAME, opdock.__version__):
        case = "with --into" if arguments.into else "without --wheel"
        warn(f"--name and --wheel-version have no effect {case}")
    return _wheel.read_package(arguments.into) if arguments.into else None


def _write_wheels(
    package: _wheel.Package,
    out: Path | None,
    built: list[tuple[Request, Artifact]],
    platforms: list[str],
) -> None:
    """One for each platform that has a library. Device code goes into them all."""
    folder = out or (package.path.parent if package.path else Path("dist"))
    found = [_platforms.of_library(artifact.path) for _, artifact in built]
    for platform in list(dict.fromkeys(filter(None, found))) or [""]:
        own = [each for each, its in zip(built, found, strict=True) if its in (None, platform)]
        with tempfile.TemporaryDirectory() as bundle:
            _prebuild.write_bundle(Path(bundle), own)
            wheel = _wheel.write(package, Path(bundle), folder, is_portable=bool(platforms))
        print(printable(f"To use the kernels, install {wheel}."))


def _targets_by_backend(
    named: list[str] | None, lists: list[str], has_platforms: bool
) -> dict[str, str | None]:
    named = named or [text.rpartition("=")[0] for text in lists]
    backends = ",".join(named).lower().replace(",", " ").split()
    if not backends:
        backends = ["cpu" if has_platforms else opdock.get_accelerator().name]
    targets: dict[str, list[str]] = {name: [] for name in backends}
    for text in lists:
        backend, _, words = map(str.strip, text.rpartition("="))
        if not backend and len(targets) == 1:
            (backend,) = targets
        if backend.lower() not in targets:
            raise OpdockError(
                f"--arch {text} is for none of the backends being built ({listing(targets)}).",
                fix="write --arch BACKEND=LIST, and name that backend in --backend",
            )
        if not words:  # as from a variable that is not set
            warn(f"--arch {text!r} names no target, so {backend} gets its default ones")
        targets[backend.lower()].append(words)
    return {backend: ";".join(words) or None for backend, words in targets.items()}
