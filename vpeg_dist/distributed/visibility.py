"""A preflight check that every node of the cluster can access the same files."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vpeg_dist.storage.files import make_directory, resolve_path, write_atomically
from vpeg_dist.utils.errors import VpegError


def _find_inaccessible_path(paths: list[str]) -> str | None:
    """Return the first of `paths` that this node cannot access, or None."""
    try:
        return next((path for path in paths if not resolve_path(path).exists()), None)
    except (VpegError, OSError) as error:
        return f"{paths[0]} ({error})"


def verify_paths_on_nodes(shared_directory: Path, input_paths: Sequence[Path]) -> None:
    """Raise `VpegError` unless every node can access `shared_directory` and `input_paths`.

    Each node looks for a new probe file in `shared_directory`, so a node-local directory with the
    same path does not pass.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    probe_path = shared_directory / f".probe-{uuid.uuid4().hex}"
    make_directory(shared_directory)
    write_atomically(probe_path, b"")
    paths = [str(path) for path in (probe_path, *input_paths)]
    task: Any = ray.remote(num_cpus=0)(_find_inaccessible_path)
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        references = [
            task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            ).remote(paths)
            for node in nodes
        ]
        for node, reference in zip(nodes, references, strict=True):
            if inaccessible_path := ray.get(reference):
                path = inaccessible_path.replace(f"/{probe_path.name}", "")
                raise VpegError(
                    f"Node {node['NodeManagerAddress']} cannot access {path}. Every node must "
                    "have it at the same path: use a shared file system or s3://."
                )
    finally:
        probe_path.unlink()
