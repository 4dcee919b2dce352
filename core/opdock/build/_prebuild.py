"""Builds ahead of time, for targets that this machine need not have."""

from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opdock import registry
from opdock._log import warn
from opdock._text import listing
from opdock.build import _bundle, _platforms
from opdock.build._builder import Artifact, Request
from opdock.build._ninja import job_count
from opdock.errors import BuildError, OpdockError
from opdock.hookspecs import Sources, Unavailable
from opdock.registry._op_names import TORCH_SERVES

#: A package's op: its qualified name, and its sources by backend.
Published = tuple[str, Mapping[str, Sources]]
#: Takes an op's name and its fault, which must not stop the other ops.
OnFailure = Callable[[str, OpdockError], None]


def plan(
    backend_name: str,
    ops: Sequence[str],
    targets: str | None,
    published: Mapping[str, Published],
    fail: OnFailure,
    platforms: Sequence[str] = (),
) -> list[Request]:
    """Check names and targets before anything is built. No `ops` means all that it has."""
    # A stub or faulty driver makes a backend broken, and is no obstacle to compiling.
    backend = registry.backend(backend_name)
    kernels = registry.ask(backend.name, "opdock_kernels") or {}
    sources = {
        name: (op, own)
        for name, (op, by) in published.items()
        if (own := registry.sources_for(backend, by))
    }
    sources |= {name: (name, each) for name, each in kernels.items() if isinstance(each, Sources)}
    without_kernel = [op for op in ops if sources and op in TORCH_SERVES and op not in sources]
    if unknown := [op for op in ops if op not in (*sources, *without_kernel)]:
        raise BuildError(
            f"{backend.name} has no sources for {listing(map(repr, unknown))}.",
            fix=f"choose from {listing(sources)}",
        )
    if not sources:
        raise BuildError(
            f"{backend.name} has nothing to build.",
            fix="install a plugin (the cpu, cuda or rocm extra) and name it with --backend",
        )
    # Device code is the same under every host.
    is_host = backend.detection and backend.detection.device_type == "cpu"
    lists: list[str | None] = [f"{each}/{targets or ''}" for each in platforms if is_host]
    chosen = [target for each in lists or [targets] for target in _targets(backend, each)]
    requests = []
    for op in dict.fromkeys(ops or sources):
        if op in without_kernel:
            warn(f"{op} is left out for {backend.name}, which runs it with no kernel to build")
            continue
        try:
            requests += [Request(backend, *sources[op], target) for target in chosen]
        except BuildError as error:
            fail(op, error)
    Request.plan_together(requests)
    return requests


def _targets(backend: registry.Backend, requested: str | None) -> Sequence[str]:
    devices = backend.detection.devices if backend.detection else ()
    present = list(dict.fromkeys(device.arch for device in devices))
    answer = registry.ask(backend.name, "opdock_targets", requested=requested, present=present)
    if isinstance(answer, Unavailable):
        other = "; for another backend, write --arch BACKEND=LIST" * bool(requested)
        summary = f"{backend.name} cannot build that."
        raise BuildError(summary, found=answer.reason, fix=answer.fix + other)
    chosen = answer or ([requested] if requested else present)
    if not chosen:
        raise BuildError(f"{backend.name} has no default target.", fix="name one with --arch")
    return chosen


def build_all(
    requests: Sequence[Request], fail: OnFailure, platforms: Sequence[str] = ()
) -> Generator[tuple[Request, Artifact], None, None]:
    pool = ThreadPoolExecutor(job_count())
    try:
        builds = [pool.submit(request.obtain) for request in requests]
        for request, build in zip(requests, builds, strict=True):
            try:
                _check_platform(request, build.result(), platforms)
                yield request, build.result()
            except BuildError as error:
                fail(request.op, error)
    finally:
        for request in requests:  # an interrupt reaches only this thread
            request.cancelled.set()
        pool.shutdown(cancel_futures=True)


def _check_platform(request: Request, artifact: Artifact, platforms: Sequence[str]) -> None:
    """A plugin that knows no platforms, as `sim`, builds a library for this machine."""
    named, _ = _platforms.split_target(request.target)
    wanted, got = [named] if named else platforms, _platforms.of_library(artifact.path)
    if got and (missed := [each for each in wanted if each != got]):
        raise BuildError(
            f"{request.op} cannot be built for {listing(missed)}.",
            found=f"the {request.backend.name} backend built a library for {got}",
            fix="build that backend on the platform itself, with no --platform",
        )


def write_bundle(folder: Path, built: Sequence[tuple[Request, Artifact]]) -> None:
    def item(request: Request, artifact: Artifact) -> _bundle.Item:
        _, target = _platforms.split_target(request.target)
        what = request.op, request.backend.name, target, request.fingerprint
        needs = artifact.needs_runtime or _platforms.glibc_needed(artifact.path)
        inputs = request.other_inputs(artifact)
        return _bundle.Item(*what, artifact.toolchain, needs, artifact.path.name, inputs)

    _bundle.write(folder, [(item(*each), each[1].path) for each in built])
