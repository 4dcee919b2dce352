"""Chooses the resources to ask of Ray, which would wait for ever for what no node has."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdock.errors import OpdockError
from opdock.remote import Job
from opdock.remote.runners._gpus import describe_request, is_kind, memory_of

_KIND = "accelerator_type:"
Resources = Mapping[str, float]


def possible_nodes(ray: Any) -> list[Resources]:
    """The nodes that are up, then those that the autoscaler may add."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    try:
        groups = ray._private.state.state.get_cluster_config().node_group_configs
    except Exception:  # no autoscaler, a ray:// address, or a Ray that moved this private call
        groups = ()
    return nodes + [dict(group.resources) for group in groups if group.max_count != 0]


def choose_resources(job: Job, nodes: Sequence[Resources]) -> dict[str, Any]:
    """Give the options of an actor that some node can hold: the smallest GPU that suits."""
    roomy = [n for n in nodes if n.get("CPU", 0) >= 1 and n.get("GPU", 0) >= job.gpu_count]
    options: dict[str, Any] = {"num_cpus": 1, "num_gpus": job.gpu_count}
    if roomy and not job.gpu and not job.gpu_memory:
        return options
    kinds = [
        kind
        for node in roomy
        for kind in _kinds(node)
        if is_kind(kind, job.gpu) and memory_of(kind) >= (job.gpu_memory or 0)
    ]
    if kinds:
        return {**options, "accelerator_type": min(kinds, key=memory_of)}
    fix = "ask for what one node has, or add such a node"
    if job.gpu_memory:
        fix += "\nRay does not report GPU memory; if a kind has more than is shown, use --gpu alone"
    raise OpdockError(
        f"no node of the Ray cluster has a CPU and {describe_request(job)}.",
        found="\n".join(dict.fromkeys(map(_describe, nodes))) or "no nodes",
        fix=fix,
    )


def _kinds(node: Resources) -> list[str]:
    return [name.removeprefix(_KIND) for name in node if name.startswith(_KIND)]


def _describe(node: Resources) -> str:
    kinds = "".join(
        f", {kind} ({f'{memory_of(kind)} GB' if memory_of(kind) else 'memory unknown'})"
        for kind in _kinds(node)
    )
    return f"nodes with {node.get('CPU', 0):g} CPUs and {node.get('GPU', 0):g} GPUs{kinds}"
