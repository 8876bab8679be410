"""Executors for tests that run on Ray."""

from functools import partial

from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.distributed.plan import plan_resources


def create_ray_executor(worker_count=1, shard_count=1):
    """Return an executor with `worker_count` training workers and `shard_count` index shards."""
    planner = partial(
        plan_resources,
        worker_count=worker_count,
        batch_size=64,
        bank_bytes=0,
        shard_count=shard_count,
    )
    return RayExecutor(planner)
