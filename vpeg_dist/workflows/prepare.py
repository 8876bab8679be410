"""`vpeg prepare`: run an importer in this process, or on Ray when the source is large."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.importers.item import SourceItem, list_source_files
from vpeg_dist.data.importers.staging import Mapper
from vpeg_dist.data.importing import import_dataset
from vpeg_dist.distributed.plan import NodeResources, ResourcePlan, plan_resources
from vpeg_dist.distributed.session import has_cluster
from vpeg_dist.storage.files import is_remote

PARALLEL_IMPORT_MIN_BYTES = 64 << 20  # A smaller source is decoded before Ray would have started.


def prepare_dataset(kind: str, settings: Any, output_directory: Path) -> Dataset:
    """Import the source that `settings` names with the importer `kind`."""
    open_mapper = partial(_open_mapper, getattr(settings, "workers", None), output_directory)
    return import_dataset(kind, settings, output_directory, open_mapper=open_mapper)


@contextmanager
def _open_mapper(
    worker_count: int | None, output_directory: Path, items: list[SourceItem]
) -> Iterator[Mapper]:
    """Yield a `map` that uses `worker_count` cores, or all of them if that is None and it pays."""
    if worker_count == 1 or not (worker_count or has_cluster() or _is_large_source(items)):
        yield map
        return
    from vpeg_dist.distributed.executor import RayExecutor

    with RayExecutor(partial(_plan_import, worker_count)) as executor:
        # An import to S3 is assembled on this machine's disk, which other nodes cannot see.
        executor.driver_node_only = is_remote(output_directory)
        if not executor.driver_node_only:
            executor.verify_shared_paths(output_directory.parent, items[0].paths[0])
        yield partial(executor.map_items, max_in_flight=worker_count)


def _plan_import(worker_count: int | None, nodes: list[NodeResources]) -> ResourcePlan:
    cpu_nodes = [node._replace(gpu_count=0) for node in nodes]
    return plan_resources(
        cpu_nodes, worker_count=worker_count, batch_size=sys.maxsize, bank_bytes=0
    )


def _is_large_source(items: list[SourceItem]) -> bool:
    """Return whether the files of `items` total more than `PARALLEL_IMPORT_MIN_BYTES`."""
    total_bytes = 0
    for path in {path for item in items for path in item.paths}:
        total_bytes += sum(file.stat().st_size for file in list_source_files(path))
        if total_bytes > PARALLEL_IMPORT_MIN_BYTES:
            return True
    return False
