"""Runs a job in an actor on a Ray cluster that the user already has. It never starts a cluster."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import opdock
from opdock import _signals
from opdock._extras import import_package
from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.remote import Connection, Job, Runner
from opdock.remote._console import note
from opdock.remote.runners import _process, _ray_actor
from opdock.remote.runners._gpus import describe_request
from opdock.remote.runners._ray_placement import choose_resources, possible_nodes

_ADDRESS_FIX = "set RAY_ADDRESS to ray://HEAD:10001, or on a node of the cluster to HEAD:6379"
_LEAST_WAIT = 60.0  # seconds; even a free node needs some to start a worker


class RayRunner(Runner):
    def plan(self, job: Job) -> Mapping[str, str]:
        address = _address()
        return {
            "cluster": "the one that runs on this machine" if address == "auto" else address,
            "actor": f"1 CPU and {describe_request(job)}, on one node",
        }

    @contextlib.contextmanager
    def start(self, job: Job, program: Path) -> Iterator[Connection]:
        # Under `uv run`, Ray would upload the folder too, by rules of its own. It has no argument
        # for this, and reads the variable when it is imported.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        ray = import_package("the ray runner", "ray", '"ray[client]"')
        with contextlib.ExitStack() as stack:
            if not ray.is_initialized():
                _connect(ray, _address())
                stack.callback(ray.shutdown)
            options = choose_resources(job, possible_nodes(ray))
            for module in (_process, _ray_actor):
                ray.cloudpickle.register_pickle_by_value(module)
            # One thread waits in `read` while another answers `stop`.
            actor = ray.remote(_ray_actor.OpdockJob).options(max_concurrency=2, **options).remote()
            stack.callback(ray.kill, actor)
            started = actor.start.remote(ray.put(program.read_bytes()), job.gpu_count)
            _await_start(ray, started, job)
            yield _ActorConnection(ray, actor)


class _ActorConnection:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def read(self) -> bytes:
        return bytes(self._ray.get(self._actor.read.remote()))

    def stop(self) -> None:
        self._actor.stop.remote()


def _address() -> str:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local" or address.startswith(("http://", "https://")):
        meaning = "would start a new cluster" if address == "local" else "is a dashboard's address"
        raise OpdockError(f"RAY_ADDRESS={address} {meaning}.", fix=_ADDRESS_FIX)
    return address


def _connect(ray: Any, address: str) -> None:
    try:
        _check_reachable(ray, address)
        _join(ray, address)
    except OpdockError:
        raise
    except Exception as error:
        _signals.reraise_if_from_handler(error)
        where = "on this machine" if address == "auto" else f"at {address}"
        raise OpdockError(
            f"cannot join a Ray cluster {where}.",
            found=describe_exception(error),
            fix=f"{_ADDRESS_FIX}\nuse the cluster's token, and its versions of Ray and Python",
        ) from error


def _join(ray: Any, address: str, tries: int = 3) -> None:
    """The head forks a server for each client, and gRPC's fork handlers crash some at random."""
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionAbortedError as error:
        if "Starting Ray client server failed" not in str(error):
            raise
        if tries == 1:
            raise OpdockError(
                f"the Ray cluster at {address} cannot start a server for this client.",
                found=describe_exception(error),
                fix="start the head with GRPC_ENABLE_FORK_SUPPORT=0, or use HEAD:6379 on a node",
            ) from error
        note("the cluster's server for this client died as it started; trying again")
        _join(ray, address, tries - 1)


def _check_reachable(ray: Any, address: str) -> None:
    """Fail at once where nothing listens: `ray.init` would go on trying for minutes."""
    if address == "auto":
        resolve = getattr(ray._private.services, "canonicalize_bootstrap_address", None)
        if resolve is None:
            return
        address = resolve(address)
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.scheme in ("", "ray") and parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


def _await_start(ray: Any, started: Any, job: Job) -> None:
    begun, told = time.monotonic(), False
    while not ray.wait([started], timeout=0.2)[0]:
        waited = time.monotonic() - begun
        if waited > max(job.timeout, _LEAST_WAIT):
            raise OpdockError(
                f"no node of the Ray cluster came free in {waited:.0f} s.",
                found=f"the job waited for 1 CPU and {describe_request(job)}",
                fix="see what holds them with `ray status`, or raise --timeout",
            )
        if waited > 5 and not told:
            told = True
            note(f"waiting for a node with 1 CPU and {describe_request(job)} to be free")
    ray.get(started)


@opdock.hookimpl
def opdock_runner() -> Runner:
    return RayRunner()
