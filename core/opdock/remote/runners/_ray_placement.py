"""Chooses the resources to request, and checks that some node has them: Ray would wait for ever."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opdock import _signals
from opdock.errors import OpdockError
from opdock.remote import Job
from opdock.remote.runners._gpus import describe_request, gigabytes_of, is_kind

_KIND = "accelerator_type:"
#: The most GB of the kinds that are sold in several sizes under one label.
_LARGEST = {"V100": 32, "A100": 80, "H100": 94}
Resources = Mapping[str, float]


def possible_nodes(ray: Any) -> list[Resources]:
    """The nodes that are up, then those that the autoscaler may add."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    groups = ()
    # There may be no autoscaler, a ray:// address, or a Ray that moved this private call.
    with _signals.suppress(Exception):
        groups = ray._private.state.state.get_cluster_config().node_group_configs
    return nodes + [dict(group.resources) for group in groups if group.max_count != 0]


def choose_resources(job: Job, nodes: Sequence[Resources]) -> dict[str, Any]:
    """Give the options of an actor that some node can hold: the smallest GPU that suits."""
    large_enough = [n for n in nodes if n.get("CPU", 0) >= 1 and n.get("GPU", 0) >= job.gpu_count]
    options: dict[str, Any] = {"num_cpus": 1, "num_gpus": job.gpu_count}
    if large_enough and not job.gpu and not job.gpu_memory:
        return options
    kinds = [
        kind
        for node in large_enough
        for kind in _kinds(node)
        if is_kind(kind, job.gpu) and gigabytes_of(kind) >= (job.gpu_memory or 0)
    ]
    if kinds:
        return {**options, "accelerator_type": min(kinds, key=gigabytes_of)}
    fixes = [
        f"Ray labels a card plain {kind} whatever its memory; if yours suit, ask for --gpu {kind} "
        "with no --gpu-memory"
        for kind in dict.fromkeys(kind for node in large_enough for kind in _kinds(node))
        if _may_suit(kind, job)
    ]
    raise OpdockError(
        f"no node of the Ray cluster has a CPU and {describe_request(job)}.",
        found="\n".join(dict.fromkeys(map(_describe, nodes))) or "no nodes",
        fix="\n".join([*fixes, "ask for what one node has, or add such a node"]),
    )


def _may_suit(label: str, job: Job) -> bool:
    """Whether a label such as A100 could hide the card that the job asks for, such as A100-80GB."""
    most = _LARGEST.get(label) or gigabytes_of(label) or math.inf
    is_named = job.gpu is None or is_kind(job.gpu, label) or is_kind(label, job.gpu)
    return is_named and most >= (job.gpu_memory or 0)


def _kinds(node: Resources) -> list[str]:
    return [name.removeprefix(_KIND) for name in node if name.startswith(_KIND)]


def _describe(node: Resources) -> str:
    kinds = "".join(
        f", {kind} ({f'{gigabytes_of(kind)} GB' if gigabytes_of(kind) else 'memory unknown'})"
        for kind in _kinds(node)
    )
    return f"nodes with {node.get('CPU', 0):g} CPUs and {node.get('GPU', 0):g} GPUs{kinds}"
