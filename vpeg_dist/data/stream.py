"""The order in which training reads windows: a pure function of the seed and the step.

Each slot of the global batch is a logical stream, and the streams are partitioned among the
workers. An epoch shuffles the tracks, concatenates their windows and assigns every stream an
equally long range, which the stream shuffles in blocks. A worker therefore accesses few clips at
a time, every window is read once per epoch, and the order is independent of the worker count and
of the shard boundaries.
"""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vpeg_dist.data.dataset import ClipRecord, read_clip
from vpeg_dist.data.windows import WindowIndex, resample_track

# A block is a range of windows that one stream shuffles together.
MIN_BLOCK_SIZE = 64
MAX_BLOCK_SIZE = 2048
TARGET_BLOCK_BYTES = 4 << 20


def get_block_size(frame_bytes: int) -> int:
    """Return the windows per block, which shrinks with `frame_bytes` to bound worker memory."""
    return min(MAX_BLOCK_SIZE, max(MIN_BLOCK_SIZE, TARGET_BLOCK_BYTES // frame_bytes))


def get_worker_slots(slot_count: int, rank: int, worker_count: int) -> range:
    """Return the part of `range(slot_count)` for worker `rank`. Sizes differ by at most one."""
    return range(slot_count * rank // worker_count, slot_count * (rank + 1) // worker_count)


class WindowOrder:
    """The sequence of window indices for a range of slots of the global batch.

    Args:
        windows: The windows of one epoch.
        batch_size: The slot count of the global batch.
        seed: The seed of every shuffle.
        slots: The slots of this worker.
        block_size: The number of windows that a stream shuffles together.
    """

    def __init__(
        self,
        windows: WindowIndex,
        batch_size: int,
        seed: int,
        slots: range,
        block_size: int = MAX_BLOCK_SIZE,
    ) -> None:
        self.windows = windows
        self.seed = seed
        self.slots = slots
        self.block_size = block_size
        self.steps_per_epoch = -(-len(windows) // batch_size)
        self._cached_block_key: tuple[int, int] | None = None
        self._cached_indices: np.ndarray = np.empty(0)

    def get_indices(self, step: int) -> np.ndarray:
        """Return the window index of each slot at `step`."""
        epoch, epoch_step = divmod(step, self.steps_per_epoch)
        block_index, row_index = divmod(epoch_step, self.block_size)
        if self._cached_block_key != (epoch, block_index):
            self._cached_indices = self._shuffle_block(epoch, block_index)
            self._cached_block_key = (epoch, block_index)
        return self._cached_indices[row_index]

    def _shuffle_block(self, epoch: int, block_index: int) -> np.ndarray:
        """Return the window indices [steps, slots] of block `block_index` of `epoch`."""
        window_counts = self.windows.counts.ravel()
        first_indices = self.windows.first_indices.ravel()
        track_order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(window_counts))
        track_ends = window_counts[track_order].cumsum()
        track_starts = track_ends - window_counts[track_order]
        end_step = min((block_index + 1) * self.block_size, self.steps_per_epoch)
        steps = np.arange(block_index * self.block_size, end_step)
        columns = [
            slot * self.steps_per_epoch
            + np.random.default_rng([self.seed, 1, epoch, block_index, slot]).permutation(steps)
            for slot in self.slots
        ]
        positions = np.stack(columns, axis=1) % len(self.windows)
        order_indices = np.searchsorted(track_ends, positions, side="right")
        return first_indices[track_order[order_indices]] + positions - track_starts[order_indices]


class WindowReader:
    """Read windows from shards through an LRU cache of about `capacity` decoded frames.

    Args:
        directory: The dataset directory.
        records: The clips that `windows` indexes.
        windows: The index that maps window indices to locations.
        array_name: The array to read: "frames" or "keypoints".
    """

    def __init__(
        self, directory: Path, records: Sequence[ClipRecord], windows: WindowIndex, array_name: str
    ) -> None:
        self.directory = directory
        self.records = records
        self.windows = windows
        self.array_name = array_name
        self.capacity = MAX_BLOCK_SIZE
        self._cached_tracks: OrderedDict[tuple[int, int], np.ndarray] = OrderedDict()
        self._cached_frame_count = 0

    def set_capacity(self, stream_count: int, block_size: int) -> None:
        """Size the cache for the tracks of one block of `block_size` in `stream_count` streams."""
        window_counts = self.windows.counts[self.windows.counts > 0]
        # Each of a block's two boundaries falls in a track, with probability proportional to its
        # length, so the expected length of such a track is the length-weighted mean.
        boundary_window_count = 2 * (window_counts @ window_counts) / window_counts.sum()
        frames_per_window = 1 + self.windows.window_length / window_counts.mean()
        self.capacity = int(
            1.2 * stream_count * (block_size + boundary_window_count) * frames_per_window
        )

    def read_windows(self, window_indices: np.ndarray) -> list[np.ndarray]:
        """Return a view [window_length, ...] of each of `window_indices`."""
        location = self.windows.locate_windows(window_indices)
        window_length = self.windows.window_length
        return [
            self._load_track(clip_index, variant)[start : start + window_length]
            for clip_index, variant, start in zip(
                location.clip.tolist(),
                location.variant.tolist(),
                location.start.tolist(),
                strict=True,
            )
        ]

    def _load_track(self, clip_index: int, variant: int) -> np.ndarray:
        """Return clip `clip_index` at the speed `variant`, from the cache or from its shard."""
        key = (clip_index, variant)
        if key not in self._cached_tracks:
            while self._cached_frame_count > self.capacity:
                _, evicted_track = self._cached_tracks.popitem(last=False)
                self._cached_frame_count -= len(evicted_track)
            array = read_clip(self.directory, self.records[clip_index]).arrays[self.array_name]
            self._cached_tracks[key] = resample_track(array, self.windows.speeds[variant])
            self._cached_frame_count += len(self._cached_tracks[key])
        self._cached_tracks.move_to_end(key)
        return self._cached_tracks[key]
