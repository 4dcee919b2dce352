"""A real one-node Ray cluster in namespaces of its own.

Its network has loopback only. Its processes have their own PID namespace, so ending the first of
them ends them all, and no other.
"""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from remote.harness import eventually
from support.tools import lacking, program

ADDRESS, CLIENT_ADDRESS = "127.0.0.1:6379", "ray://127.0.0.1:10001"


def child_of(process):
    """`unshare` and `nsenter` fork, and pass on no signal."""
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


class Cluster:
    def __init__(self, process, env):
        self.env = env
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self._enter = [program("nsenter"), f"--target={child_of(process)}", *user]

    def prefix(self, folder):
        """The words that run a command inside."""
        return [*self._enter, "--net", "--pid", "--mount", f"--wd={folder}"]


@contextlib.contextmanager
def running_cluster():
    user = ["--map-root-user"] if os.geteuid() else []
    isolate = [program("unshare"), *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        lacking("the right to make namespaces; be root, or allow user namespaces")
    # Ray's socket paths must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as name:
        home = Path(name)
        env = {
            "PATH": os.environ["PATH"],
            "HOME": name,
            "TMPDIR": name,
            "RAY_TMPDIR": name,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray use loopback on Linux too
            "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory must not kill our jobs
        }
        # The node must manage without opdock.
        (home / "hide").mkdir()
        (home / "hide/opdock.py").write_text("raise ImportError('this node has no opdock')")
        node = {**env, "PYTHONPATH": str(home / "hide"), "ON_THE_NODE": "yes"}
        # The head forks for each ray:// client, and gRPC's fork handlers crash some such children.
        node["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        start = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"),
            *("--disable-usage-stats", "--include-dashboard=false", "--node-ip-address=127.0.0.1"),
            *("--port=6379", "--ray-client-server-port=10001", "--object-store-memory=200000000"),
            *("--num-cpus=1", "--num-gpus=2"),  # Ray takes our word for the GPUs
            f"--resources={json.dumps({'accelerator_type:L4': 1})}",
        ]
        log = home / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*isolate, "sh", "-c", '"$0" link set lo up && "$@"', program("ip"), *start],
                env={**node, "PYTHONUNBUFFERED": "1"},
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            eventually(lambda: "runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Cluster(process, env)
        finally:
            if process.poll() is None:  # unshare then waits until the namespace is empty
                os.kill(child_of(process), signal.SIGKILL)
            process.wait()
