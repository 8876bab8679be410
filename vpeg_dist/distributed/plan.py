"""Resource planning. Ray leaves an infeasible request pending, so requests are checked first."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil

from vpeg_dist.utils.errors import require

MAX_SHARD_BYTES = 2 << 30  # The default limit of an index shard, and its limit on a GPU.
SHARD_OVERHEAD_BYTES = 150 << 20
MAX_CPUS_PER_WORKER = 8  # These networks are too small to benefit from more threads.


class NodeResources(NamedTuple):
    """The resources of one node. `node_id` is empty if Ray has not started."""

    node_id: str
    cpu_count: int
    gpu_count: int
    memory_bytes: int


class ShardPlacement(NamedTuple):
    """The node and GPU of an index shard. It reserves no resources, so it cannot block a worker."""

    node_id: str
    gpu_index: int | None


@dataclass(frozen=True, kw_only=True)
class ResourcePlan:
    """The resources of one run, or of each trial of a study.

    Attributes:
        worker_count: The number of training workers.
        cpus_per_worker: The number of CPUs that each worker reserves.
        uses_gpu: Whether each worker also reserves one GPU.
        single_node: Whether the cluster has only one node.
        concurrent_runs: The number of such runs that fit at the same time.
        concurrent_tasks: The number of encoding or scoring tasks that fit at the same time.
        shards: The placement of each index shard.
    """

    worker_count: int
    cpus_per_worker: int
    uses_gpu: bool
    single_node: bool
    concurrent_runs: int
    concurrent_tasks: int
    shards: tuple[ShardPlacement, ...]

    def __str__(self) -> str:
        resources = f"{self.cpus_per_worker} CPU" + (" + 1 GPU" if self.uses_gpu else "")
        return f"{self.worker_count} worker(s) x {resources}, {len(self.shards)} index shard(s)"


def get_local_resources() -> NodeResources:
    """Return the resources that a private Ray instance on this machine would have."""
    import joblib
    import torch

    return NodeResources(
        node_id="",
        memory_bytes=psutil.virtual_memory().available,
        cpu_count=joblib.cpu_count(),
        gpu_count=torch.cuda.device_count(),
    )


def plan_resources(
    nodes: list[NodeResources],
    *,
    worker_count: int | None,
    batch_size: int,
    bank_bytes: int,
    shard_count: int | None = None,
    run_count: int = 1,
) -> ResourcePlan:
    """Fit up to `run_count` concurrent runs, and one index that they share, on `nodes`.

    Args:
        nodes: The available resources.
        worker_count: Workers per run. None divides the GPUs among the runs, or selects 1 on CPUs.
        batch_size: The global batch size, which is an upper bound on `worker_count`.
        bank_bytes: The memory that one run's example banks need.
        shard_count: The number of index shards. None derives it from the GPUs and `bank_bytes`.
        run_count: The maximum number of concurrent runs.

    Raises:
        VpegError: If not even one run fits.
    """
    cpu_count = sum(node.cpu_count for node in nodes)
    gpu_count = sum(node.gpu_count for node in nodes)
    memory_bytes = sum(node.memory_bytes for node in nodes)
    uses_gpu = bool(gpu_count)
    capacity = _count_worker_capacity(nodes, 1, uses_gpu)
    worker_count = worker_count or max(1, min(capacity // run_count if uses_gpu else 1, batch_size))
    require(
        worker_count <= capacity,
        f"workers={worker_count} does not fit: it requires {worker_count} x "
        f"(1 CPU{' + 1 GPU' if uses_gpu else ''}), and {len(nodes)} node(s) have {cpu_count} CPU "
        f"and {gpu_count} GPU available, enough for {capacity} worker(s).",
    )
    require(
        worker_count <= batch_size,
        f"workers={worker_count} exceeds batch={batch_size}. Increase batch or decrease workers.",
    )
    runs_in_memory = memory_bytes // 2 // max(1, bank_bytes)
    concurrent_runs = max(1, min(run_count, capacity // worker_count, runs_in_memory))
    total_bank_bytes = bank_bytes * concurrent_runs  # Each run may need separate banks.
    shard_count = shard_count or max(1, gpu_count, -(-total_bank_bytes // MAX_SHARD_BYTES))
    required_bytes = total_bank_bytes + shard_count * SHARD_OVERHEAD_BYTES
    require(
        required_bytes <= memory_bytes,
        f"The index does not fit in memory: a bank of {total_bank_bytes / 1e9:.1f} GB + "
        f"{shard_count} shard(s) x 0.15 GB = {required_bytes / 1e9:.1f} GB, and "
        f"{memory_bytes / 1e9:.1f} GB is available.",
    )
    cpus_per_worker = max(
        candidate
        for candidate in range(1, MAX_CPUS_PER_WORKER + 1)
        if _count_worker_capacity(nodes, candidate, uses_gpu) >= worker_count * concurrent_runs
    )
    return ResourcePlan(
        worker_count=worker_count,
        cpus_per_worker=cpus_per_worker,
        uses_gpu=uses_gpu,
        single_node=len(nodes) == 1,
        concurrent_runs=concurrent_runs,
        concurrent_tasks=capacity,
        shards=_assign_shards(nodes, shard_count, total_bank_bytes),
    )


def shrink_plan(plan: ResourcePlan, nodes: list[NodeResources]) -> ResourcePlan:
    """Return `plan` with only as many workers, each of unchanged size, as fit on `nodes`."""
    capacity = _count_worker_capacity(nodes, plan.cpus_per_worker, plan.uses_gpu)
    return replace(plan, worker_count=min(plan.worker_count, capacity), single_node=len(nodes) == 1)


def _count_worker_capacity(nodes: list[NodeResources], cpus_per_worker: int, uses_gpu: bool) -> int:
    """Return how many workers fit on `nodes`. If `uses_gpu`, each also needs one GPU."""
    return sum(
        min(node.cpu_count // cpus_per_worker, node.gpu_count if uses_gpu else node.cpu_count)
        for node in nodes
    )


def _assign_shards(
    nodes: list[NodeResources], shard_count: int, bank_bytes: int
) -> tuple[ShardPlacement, ...]:
    """Assign shards round-robin to GPUs if they fit there, or else to nodes by free memory."""
    placements = [
        ShardPlacement(node.node_id, gpu_index)
        for node in nodes
        for gpu_index in range(node.gpu_count)
    ]
    if not placements or bank_bytes > shard_count * MAX_SHARD_BYTES:
        nodes_by_memory = sorted(nodes, key=lambda node: -node.memory_bytes)
        placements = [ShardPlacement(node.node_id, None) for node in nodes_by_memory]
    return tuple(placements[rank % len(placements)] for rank in range(shard_count))
