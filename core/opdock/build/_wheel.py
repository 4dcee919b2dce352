"""Puts a bundle in a wheel: a new one, or a copy of a library's. Its entry point finds it."""

import base64
import csv
import hashlib
import io
import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opdock import _signals, host, registry
from opdock.build import _cache, _platforms
from opdock.errors import BuildError

_VERSION = r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?"
_GROUP = "[opdock.bundles]"
_FOLDER_IN_A_LIBRARY = "prebuilt_kernels"


class Package(NamedTuple):
    """A pure wheel's contents, and the place in it for a bundle."""

    stem: str  # its file's name, up to the platform's tag
    info: str  # its .dist-info folder
    files: dict[str, bytes]
    bundle: str
    programs: frozenset[str] = frozenset()  # the files that are executable
    path: Path | None = None


def new_package(name: str, version: str) -> Package:
    """Raises if such a wheel could not be installed, or would replace another package."""
    if not re.fullmatch(_VERSION, version, re.ASCII):
        raise BuildError(
            f"{version!r} cannot be a wheel's version.", fix="write it like 1.2, 1.2rc1 or 1.2+cu13"
        )
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_.][A-Za-z0-9]+)*", name):
        raise BuildError(
            f"{name!r} cannot name a wheel.", fix="use letters, digits and single dashes"
        )
    module = re.sub(r"[-.]", "_", name).lower()
    is_bundle = any(entry.target == module for entry in registry.entries("opdock.bundles"))
    if host.is_installed(module) and not is_bundle:
        raise BuildError(
            f"a wheel named {name} would replace the package {module}.",
            fix=f"give it a name of its own, such as {name}-kernels",
        )
    info = f"{module}-{version}.dist-info"
    texts = {
        f"{module}/__init__.py": '"""Prebuilt opdock kernels. See manifest.json."""\n',
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\n",
    }
    files = {path: text.encode() for path, text in texts.items()}
    return Package(f"{module}-{version}-py3-none", info, files, module)


def read_package(wheel: Path) -> Package:
    """Raises unless it is a pure wheel that has no kernels from here yet."""

    def refuse(cause: str) -> BuildError:
        fix = "name a library's pure wheel, as `python -m build` writes it"
        return BuildError(f"kernels cannot be added to {wheel}.", found=cause, fix=fix)

    try:
        with zipfile.ZipFile(wheel) as archive:
            entries = [each for each in archive.infolist() if not each.is_dir()]
            files = {each.filename: archive.read(each) for each in entries}
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        _signals.reraise_if_from_handler(error)
        raise refuse(f"it cannot be read: {error}") from error
    infos = [path[:-6] for path in files if re.fullmatch(r"[^/]+\.dist-info/WHEEL", path)]
    if len(infos) != 1:
        raise refuse("it is not a wheel")
    if not re.fullmatch(r"[^-]+(-[^-]+){2,3}-none-any\.whl", wheel.name):
        raise refuse("its name does not end in -none-any.whl, so it is for one platform already")
    module = wheel.name.partition("-")[0].lower()
    packages = sorted(path[:-12] for path in files if re.fullmatch(r"\w+/__init__\.py", path))
    package = module if module in packages or not packages else packages[0]
    # An entry point names a folder in a package, and a lone module is none.
    bundle = f"{package}{'/' if packages else '_'}{_FOLDER_IN_A_LIBRARY}"
    if any(path.startswith((f"{bundle}/", f"{bundle}.py")) for path in files):
        raise refuse(f"it has {bundle} already")
    programs = frozenset(each.filename for each in entries if each.external_attr >> 16 & 0o100)
    return Package(wheel.name.removesuffix("-any.whl"), infos[0], files, bundle, programs, wheel)


def require_same_sources(package: Package, sources: Iterable[str | os.PathLike[str]]) -> None:
    """Ops are built from the installed package, and would never load beside other sources."""
    paths = {Path(file).as_posix() for file in sources}
    own = [name for name in package.files if not name.startswith(f"{package.info}/")]
    roots = {path[: -len(name)] for path in paths for name in own if path.endswith(f"/{name}")}
    for root, name in itertools.product(sorted(roots), own):
        installed = Path(root, name)
        if installed.is_file() and installed.read_bytes() != package.files[name]:
            raise BuildError(
                f"kernels cannot be added to {package.path}.",
                found=f"its {name} differs from the installed {installed}",
                fix="install that wheel first, with `pip install --force-reinstall --no-deps`",
            )


def write(package: Package, bundle: Path, folder: Path, is_portable: bool) -> Path:
    """The same bundle gives the same bytes: the wheel holds no date or owner, and is sorted.

    `is_portable` says that its libraries were built for a named platform, and not for this machine.
    """
    tag = _platform_tag(bundle, is_portable)
    wheel = folder / f"{package.stem}-{tag}.whl"
    if package.path and wheel.resolve() == package.path.resolve():
        raise BuildError(f"{wheel} would be replaced.", fix="name another folder in --out")
    files = package.files | _metadata(package, tag)
    files |= {f"{package.bundle}/{each.name}": each.read_bytes() for each in bundle.iterdir()}
    files.pop(record := f"{package.info}/RECORD", None)
    last = f"{package.info}/"  # the wheel format wants .dist-info last
    files = dict(sorted(files.items(), key=lambda pair: (pair[0].startswith(last), pair[0])))
    files[record] = _record(files, record)

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)  # dated 1980
            entry.create_system = 3  # Unix, whose modes follow
            entry.external_attr = (0o100755 if path in package.programs else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _cache.write_atomically(wheel, content.getvalue())
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        raise BuildError(
            f"{wheel} cannot be written.", found=str(error), fix="name a writable folder in --out"
        ) from error
    return wheel


def _platform_tag(bundle: Path, is_portable: bool) -> str:
    libraries = {path: name for path in bundle.iterdir() if (name := _platforms.of_library(path))}
    if not libraries:
        return "any"  # device code runs under any host
    platform = min(libraries.values())
    glibc = max(map(_platforms.glibc_needed, libraries))
    if platform.startswith("linux") and (glibc > _platforms.MANYLINUX_GLIBC or not is_portable):
        return platform.replace("-", "_")  # the manifest states the glibc that each one needs
    return _platforms.WHEEL_TAGS[platform]


def _metadata(package: Package, tag: str) -> dict[str, bytes]:
    def lines_of(name: str) -> list[str]:
        text = package.files.get(f"{package.info}/{name}", b"")
        return text.decode("utf-8", "surrogateescape").strip().splitlines()

    wheel = [each for each in lines_of("WHEEL") if not each.startswith(("Tag:", "Root-Is-Pure"))]
    pythons = package.stem.split("-")[-2].split(".")
    wheel += ["Root-Is-Purelib: false"]
    wheel += [f"Tag: {python}-none-{each}" for python in pythons for each in tag.split(".")]
    points = lines_of("entry_points.txt")
    if _GROUP not in points:
        points.append(_GROUP)
    name, target = package.bundle.replace("/", "_"), package.bundle.replace("/", ".")
    points.insert(points.index(_GROUP) + 1, f"{name} = {target}")
    return {
        f"{package.info}/{name}": "\n".join([*lines, ""]).encode("utf-8", "surrogateescape")
        for name, lines in (("WHEEL", wheel), ("entry_points.txt", points))
    }


def _record(files: dict[str, bytes], own_path: str) -> bytes:
    text = io.StringIO()
    rows = [(path, f"sha256={_digest(data)}", len(data)) for path, data in files.items()]
    csv.writer(text, lineterminator="\n").writerows([*rows, (own_path, "", "")])
    return text.getvalue().encode()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
