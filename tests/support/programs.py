"""Runs programs as a user would, with plugins that are really installed."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

GOOD_PLUGIN = """
import opdock

@opdock.hookimpl
def opdock_detect():
    device = opdock.Device(index=0, name="test card", arch="t1")
    return opdock.Detection(device_type={device_type!r}, devices=[device], priority={priority})
"""


def good_plugin(priority=50, device_type="cpu"):
    return GOOD_PLUGIN.format(priority=priority, device_type=device_type)


def python_path(*folders):
    """These, then the inherited ones: `make test-gpu` supplies opdock itself that way."""
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return os.pathsep.join(map(str, [*folders, *inherited]))


class Site:
    """A site-packages folder of its own, with a cold cache beside it."""

    def __init__(self, folder):
        self.folder = folder / "site"
        self.folder.mkdir()
        self.cache = folder / "cache"
        self.variables = {
            "PYTHONPATH": python_path(self.folder),
            "OPDOCK_CACHE_DIR": str(self.cache),
            "OPDOCK_VERIFY": None,
        }

    def install(self, name, *source, distribution=None):
        module = (distribution or f"test_{name}").replace("-", "_")
        (self.folder / f"{module}.py").write_text("\n".join(map(textwrap.dedent, source)))
        info = self.folder / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[opdock]\n{name} = {module}\n")
        return info

    def pip_install(self, *what):
        options = ["--no-index", "--no-build-isolation", "--target", self.folder]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, *what], check=True)

    def pytest(self, project):
        """Runs a project's own tests, with its own settings."""
        words = ["-v", "-p", "no:cacheprovider", "-c", f"{project}/pyproject.toml", str(project)]
        return self.run(f"import pytest; raise SystemExit(pytest.main({words!r}))", cwd=self.folder)

    def hide(self, package):
        """A module that cannot be imported takes the place of an installed package."""
        (self.folder / f"{package}.py").write_text("raise ImportError('not installed')")

    def environment(self, **variables):
        merged = {**os.environ, **self.variables, **variables}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def start(self, code, cwd=None, **variables):
        return subprocess.Popen(
            [sys.executable, "-W", "error", "-c", textwrap.dedent(code)],
            env=self.environment(**variables),
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, code, **options):
        return finish(self.start(code, **options))

    def opdock(self, *words, status=0, **variables):
        code = f"import sys, opdock.cli; sys.exit(opdock.cli.main({list(map(str, words))!r}))"
        return finish(self.start(code, **variables), status)

    def report(self, **variables):
        report = json.loads(self.opdock("report", "--json", **variables).stdout)
        report["backends"] = {backend["name"]: backend for backend in report["backends"]}
        return report


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def script(path, body):
    path.write_text("#!/bin/sh\n" + textwrap.dedent(body))
    path.chmod(0o755)
    return path


def wait_for(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return result


def is_running(pid):
    if sys.platform != "linux":
        import psutil

        return psutil.pid_exists(pid)
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
