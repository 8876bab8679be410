"""The interface through which stages run their computation, and its in-process implementation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from vpeg_dist.retrieval.bank import ExampleBank, ShardedBank
from vpeg_dist.retrieval.catalog import BankCatalog
from vpeg_dist.training.devices import get_default_device
from vpeg_dist.training.worker import MetricsCallback, TrainingJob, run_training

DEFAULT_CHUNK_SIZE = 64  # Clips per task.


def split_into_chunks[T](
    items: Sequence[T], chunk_size: int = DEFAULT_CHUNK_SIZE
) -> list[Sequence[T]]:
    """Split `items` into consecutive slices of at most `chunk_size`, one for each task."""
    return [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]


class LocalExecutor(ExitStack):
    """Run everything in this process. Subclasses distribute the same operations."""

    worker_count = 1

    def verify_shared_paths(self, shared_directory: Path, *input_paths: Path) -> None:
        """Raise `VpegError` if a node cannot access `shared_directory` or one of `input_paths`."""

    def open_bank(self, catalog: BankCatalog) -> ExampleBank:
        """Return a searchable bank of the windows in `catalog`."""
        return ShardedBank.load_in_process(catalog)

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Yield `function(item)` for each of `items`, in order."""
        return map(function, items)

    def map_retrieval_items[T, R](
        self, function: Callable[[T], R], items: Sequence[T]
    ) -> Iterator[R]:
        """Run `map_items` for a `function` that blocks on the retrieval index."""
        return self.map_items(function, items)

    def run_job(self, job: TrainingJob, directory: Path, on_metrics: MetricsCallback) -> None:
        """Train `job` with checkpoints in `directory`, passing each record to `on_metrics`."""
        run_training(job, directory, get_default_device(), on_metrics=on_metrics)
