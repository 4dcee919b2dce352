"""Starts torch.distributed on the chosen accelerator."""

import itertools
import json
import os
from collections import defaultdict
from datetime import timedelta
from typing import Any

import torch

from opdock import _settings
from opdock._log import warn
from opdock._text import describe_exception
from opdock.accelerator import get_accelerator
from opdock.errors import OpdockError

__all__ = ["init"]

dist: Any = torch.distributed  # most of its names exist only if it is available
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# How many processes srun, Open MPI and MPICH started. They set none of the above.
_TASK_COUNT_VARIABLES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_REFUSED_OPTIONS = ("init_method", "store", "rank", "world_size")
_calls = itertools.count()


def init(*, timeout: timedelta | None = None, **options: Any) -> torch.device:
    """Bind this rank to its device, start its communication backend, and return the device.

    If the ranks chose different backends, or one cannot start, every rank raises. With no launcher
    the group holds this process alone. `options` go to `torch.distributed.init_process_group`.
    """
    if given := [name for name in _REFUSED_OPTIONS if name in options]:
        raise TypeError(
            f"init takes no {given[0]}, since it reads {', '.join(_LAUNCHER_VARIABLES)}; "
            "set those, or call torch.distributed.init_process_group first"
        )
    if not dist.is_available():
        raise OpdockError("this torch was built without torch.distributed.", fix="install another")
    if dist.is_initialized():
        return get_accelerator().set_device()
    store, rank, size = _rendezvous(timeout or dist.default_pg_timeout)
    # Ranks meet before they choose, so that one which fails can still tell the others.
    try:
        accelerator = get_accelerator()
        device = accelerator.set_device()
        is_named = size > 1 and len(accelerator.devices) > 1 and accelerator._named is not None
        if is_named and _settings.local_rank() not in (None, device.index):
            warn(
                f"rank {rank} uses {device}, which was named, and not its LOCAL_RANK's device; "
                f"ranks that name the same device share it, so name just {accelerator.name!r}"
            )
        backend = options.pop("backend", None) or accelerator.communication_backend
        if not backend:
            raise OpdockError(
                f"{accelerator.name} has no communication backend.",
                fix='name one, as in init(backend="gloo")',
            )
        outcome = True, f"{accelerator.name} over {backend}"
    except Exception as error:
        if size == 1:
            raise
        outcome = False, describe_exception(error)
    prefix = f"opdock/{next(_calls)}"
    _agree(dist.PrefixStore(f"{prefix}/choice", store), rank, size, outcome)
    # torch 2.6 refuses any other device, and no release takes one that the backend does not serve.
    if device.type == "cuda" and (":" not in backend or "cuda:" in backend):
        options.setdefault("device_id", device)
    store = dist.PrefixStore(prefix, store)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timeout, **options
    )
    return device


def _rendezvous(timeout: timedelta) -> tuple[Any, int, int]:
    missing = [name for name in _LAUNCHER_VARIABLES if not os.environ.get(name)]
    if {"RANK", "WORLD_SIZE"} <= set(missing):
        _check_alone()
        return dist.HashStore(), 0, 1
    if missing and os.environ.get("WORLD_SIZE") == "1":
        return dist.HashStore(), 0, 1
    if missing:
        raise OpdockError(
            "this rank cannot find the others.",
            found=f"it has no {', '.join(missing)}",
            fix=f"start it with torchrun, or set {', '.join(_LAUNCHER_VARIABLES)}",
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return store, rank, size


def _check_alone() -> None:
    """Otherwise each of a job's processes would quietly train a model of its own."""
    for name in _TASK_COUNT_VARIABLES:
        if os.environ.get(name, "") not in ("", "1"):
            raise OpdockError(
                "this rank cannot find the others.",
                found=f"{name} is {os.environ[name]}, but RANK and WORLD_SIZE are not set",
                fix=f"start it with torchrun, or set LOCAL_RANK, {', '.join(_LAUNCHER_VARIABLES)}; "
                "if each process is a job of its own, set WORLD_SIZE=1",
            )


def _agree(store: Any, rank: int, size: int, outcome: tuple[bool, str]) -> None:
    """Rank 0 judges for all, so that the store's load grows only with the number of ranks."""
    store.set(str(rank), json.dumps(outcome))
    if rank == 0:
        ranks: dict[tuple[bool, str], list[int]] = defaultdict(list)
        for each in range(size):
            ranks[tuple(json.loads(store.get(str(each))))].append(each)
            store.delete_key(str(each))  # a restarted job may be given the same store
        lines = [f"{_describe_ranks(some)}: {text}" for (_, text), some in ranks.items()]
        verdict = "" if len(ranks) == 1 and outcome[0] else "\n".join(lines)
        for each in range(size):
            store.set(f"verdict/{each}", json.dumps(verdict))
    verdict = json.loads(store.get(f"verdict/{rank}"))
    store.delete_key(f"verdict/{rank}")
    if verdict:
        store.set(f"told/{rank}", "")
        if rank == 0:  # the store may end with this process
            store.wait([f"told/{each}" for each in range(size)])
        raise OpdockError(
            "the ranks cannot all start on one backend.",
            found=verdict,
            fix="run `opdock report` on the odd rank's machine, or set OPDOCK_ACCELERATOR on all",
        )


def _describe_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
