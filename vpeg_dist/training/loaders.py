"""Batch loaders: they read windows from shards and collate them on a background thread."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from vpeg_dist.config.retrieval import MotionSettings
from vpeg_dist.data.dataset import ClipRecord
from vpeg_dist.data.stream import WindowOrder, WindowReader, get_block_size
from vpeg_dist.data.windows import WindowIndex
from vpeg_dist.retrieval.bank import ExampleBank, NoExamplesError
from vpeg_dist.retrieval.catalog import Queries
from vpeg_dist.retrieval.geometry import compute_coordinate_frame, has_enough_joints
from vpeg_dist.training.task import Batch
from vpeg_dist.training.trainer import Schedule

# Consecutive steps are collated as one chunk, to amortize the round trip to the index actor.
MAX_CHUNK_ROW_COUNT = 256
MAX_CHUNK_BYTES = 16 << 20
PREFETCH_CHUNK_COUNT = 2
MAX_VALIDATION_ROW_COUNT = 128

Arrays = dict[str, np.ndarray]


@dataclass(kw_only=True)
class BatchLoader:
    """Load windows of `window_length` frames from `records`, at each playback speed in `speeds`.

    Subclasses define the contents of a batch in `collate_windows`.
    """

    directory: Path
    records: list[ClipRecord]
    window_length: int
    speeds: list[float] = field(default_factory=lambda: [1.0])

    array_name = "keypoints"

    def __post_init__(self) -> None:
        lengths = [record.length for record in self.records]
        self.windows = WindowIndex(lengths, self.window_length, self.speeds)
        self.reader = WindowReader(
            directory=self.directory,
            records=self.records,
            windows=self.windows,
            array_name=self.array_name,
        )

    @property
    def uses_index(self) -> bool:
        """Whether collation sends queries to the retrieval index."""
        return False

    def collate_windows(self, window_indices: np.ndarray, sample_indices: np.ndarray) -> Arrays:
        """Return named arrays with one row per window.

        Args:
            window_indices: [B] indices into `self.windows`.
            sample_indices: [B] positions of those windows in the global sample order.
        """
        raise NotImplementedError

    def iterate_batches(
        self, schedule: Schedule, slots: range, start_step: int, pin_memory: bool
    ) -> Iterator[Batch]:
        """Yield the rows `slots` of the global batch of each step, beginning at `start_step`."""
        [first_window] = self.reader.read_windows(np.zeros(1, int))
        block_size = get_block_size(first_window[0].nbytes)
        order = WindowOrder(
            windows=self.windows,
            batch_size=schedule.batch_size,
            seed=schedule.seed,
            slots=slots,
            block_size=block_size,
        )
        self.reader.set_capacity(len(slots), block_size)
        chunk_row_count = min(MAX_CHUNK_ROW_COUNT, MAX_CHUNK_BYTES // first_window.nbytes)
        chunk_step_count = max(1, chunk_row_count // len(slots))
        with ThreadPoolExecutor(1) as thread_pool:
            pending: deque[Future[list[Batch]]] = deque()
            for first_step in range(start_step, schedule.step_count, chunk_step_count):
                chunk = thread_pool.submit(
                    self._load_chunk,
                    order=order,
                    steps=range(first_step, schedule.step_count)[:chunk_step_count],
                    global_batch_size=schedule.batch_size,
                    slots=slots,
                    pin_memory=pin_memory,
                )
                pending.append(chunk)
                if len(pending) > PREFETCH_CHUNK_COUNT:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

    def get_validation_batches(self, batch_size: int) -> list[Batch]:
        """Return up to `MAX_VALIDATION_ROW_COUNT` evenly spaced windows, in batches."""
        row_count = min(MAX_VALIDATION_ROW_COUNT, len(self.windows))
        if not row_count:
            return []
        window_indices = np.arange(row_count) * len(self.windows) // row_count
        arrays = self.collate_windows(window_indices, np.arange(row_count))
        return _split_into_batches(arrays, batch_size, pin_memory=False)

    def _load_chunk(
        self,
        *,
        order: WindowOrder,
        steps: range,
        global_batch_size: int,
        slots: range,
        pin_memory: bool,
    ) -> list[Batch]:
        """Return one batch for each of `steps`, collated together."""
        window_indices = np.concatenate([order.get_indices(step) for step in steps])
        sample_indices = np.add.outer(np.array(steps) * global_batch_size, slots).ravel()
        arrays = self.collate_windows(window_indices, sample_indices)
        return _split_into_batches(arrays, len(slots), pin_memory)


def _split_into_batches(arrays: Arrays, batch_size: int, pin_memory: bool) -> list[Batch]:
    """Convert `arrays`, which have equal row counts, to tensors and split them by row."""
    # Ray returns read-only views of its shared memory, which must be copied.
    tensors = {
        name: torch.from_numpy(np.require(array, requirements="W"))
        for name, array in arrays.items()
    }
    if pin_memory:
        tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
    row_count = len(next(iter(tensors.values())))
    return [
        {name: tensor[start : start + batch_size] for name, tensor in tensors.items()}
        for start in range(0, row_count, batch_size)
    ]


@dataclass(kw_only=True)
class FramePairLoader(BatchLoader):
    """Load `pair`, two distinct frames of each window, for the disentangler."""

    array_name = "frames"

    def collate_windows(self, window_indices: np.ndarray, sample_indices: np.ndarray) -> Arrays:
        windows = self.reader.read_windows(window_indices)
        pairs = [
            window[np.random.default_rng(sample_index).choice(self.window_length, 2, replace=False)]
            for window, sample_index in zip(windows, sample_indices.tolist(), strict=True)
        ]
        return {"pair": np.stack(pairs)}


@dataclass(kw_only=True)
class ClipLoader(BatchLoader):
    """Load `clip`, unmodified windows of `array_name`, and `label`, their indices in `classes`."""

    classes: list[str]
    array_name: str = "frames"

    def collate_windows(self, window_indices: np.ndarray, sample_indices: np.ndarray) -> Arrays:
        clip_indices = self.windows.locate_windows(window_indices).clip.tolist()
        labels = [self.records[clip_index].label for clip_index in clip_indices]
        clips = np.stack(self.reader.read_windows(window_indices))
        return {"clip": clips, "label": np.searchsorted(self.classes, labels)}


@dataclass(kw_only=True)
class WindowLoader(BatchLoader):
    """Load motion windows in canonical coordinates, for the predictor.

    A batch holds `window` and `label` (1-based, since 0 means unknown). If `bank` is set, it also
    holds the `example_count` retrieved `examples` of each window and their `distances`.
    """

    context_length: int
    motion: MotionSettings
    classes: list[str]
    bank: ExampleBank | None
    example_count: int

    @property
    def uses_index(self) -> bool:
        return self.bank is not None

    def collate_windows(self, window_indices: np.ndarray, sample_indices: np.ndarray) -> Arrays:
        windows = np.stack(self.reader.read_windows(window_indices))
        coordinate_frame = compute_coordinate_frame(windows[:, : self.context_length], self.motion)
        windows = coordinate_frame.to_canonical(windows)
        # These rows stay in the batch, and contribute no loss.
        windows[~has_enough_joints(windows[:, : self.context_length])] = np.nan
        location = self.windows.locate_windows(window_indices)
        records = [self.records[clip_index] for clip_index in location.clip.tolist()]
        labels = [record.label for record in records]
        arrays = {"window": windows, "label": np.searchsorted(self.classes, labels) + 1}
        if self.bank is None:
            return arrays
        catalog = self.bank.catalog
        group_ids = catalog.get_group_ids(labels, location.variant)
        source_ids = catalog.get_source_ids([record.source for record in records])
        queries = Queries(windows[:, : self.context_length], group_ids, source_ids)
        try:
            result = self.bank.search_examples(queries, self.example_count, training=True)
        except NoExamplesError:  # Every row belongs to a class with one source, and has no loss.
            windows[:, self.context_length :] = np.nan
            return arrays | {
                "examples": np.zeros_like(windows)[:, None].repeat(self.example_count, axis=1),
                "distances": np.zeros((len(windows), self.example_count), np.float32),
            }
        windows[result.entries[:, 0] < 0, self.context_length :] = np.nan
        return arrays | {"examples": result.windows, "distances": result.distances}
