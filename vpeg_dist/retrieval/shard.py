"""One shard of a bank: the tracks of its clips, and an index over their windows."""

from typing import NamedTuple

import numpy as np

from vpeg_dist.retrieval.catalog import ANY_ID, BankCatalog
from vpeg_dist.retrieval.engines import split_rows
from vpeg_dist.retrieval.geometry import (
    CoordinateFrame,
    compute_coordinate_frame,
    has_enough_joints,
)
from vpeg_dist.retrieval.keys import compute_keys
from vpeg_dist.retrieval.partition import Partition, QueryKeys
from vpeg_dist.retrieval.ranking import Hits, merge_hits
from vpeg_dist.utils.errors import require

FAISS_FAILURE_MESSAGE = (
    "FAISS returned incorrect results or failed to run on this machine. With the faiss-gpu wheel, "
    "the usual cause is that it has no kernels for this GPU: replace it with faiss-cpu, which "
    "returns the same results. Never install both wheels, since they overwrite each other."
)


class SearchRequest(NamedTuple):
    """A request for the top `k` entries of B queries."""

    queries: QueryKeys
    groups: np.ndarray  # [B]: the group to search, or `ANY_ID`.
    k: int

    def select_rows(self, rows: np.ndarray) -> SearchRequest:
        """Return the request for the queries at the indices `rows`."""
        return SearchRequest(self.queries.select_rows(rows), self.groups[rows], self.k)


class Shard:
    """Load and search only one shard's clips, so that a bank can exceed one process's memory.

    Args:
        catalog: Describes the whole bank.
        shard_index: This shard's index, below `shard_count`.
        shard_count: The number of shards in the bank.
        gpu_index: The GPU to search on, or None for the CPU.
    """

    def __init__(
        self,
        catalog: BankCatalog,
        *,
        shard_index: int = 0,
        shard_count: int = 1,
        gpu_index: int | None = None,
    ) -> None:
        self.catalog = catalog
        self.gpu_index = gpu_index
        self.partitions: dict[int, Partition] = {}
        self.group_rows: dict[int, np.ndarray] = {}
        is_assigned = catalog.get_shard_indices(shard_count) == shard_index
        clip_indices = np.flatnonzero(is_assigned & catalog.windows.counts.any(axis=1))
        if len(clip_indices):
            self._load_tracks(clip_indices.tolist())
            self._assign_groups()

    def _load_tracks(self, clip_indices: list[int]) -> None:
        """Concatenate the tracks of `clip_indices`, and record each window's entry and start."""
        windows = self.catalog.windows
        tracks = []
        entries = []
        start_frames = []
        frame_count = 0
        for clip_index in clip_indices:
            for variant, track in enumerate(self.catalog.read_tracks(clip_index)):
                offsets = np.arange(windows.counts[clip_index, variant])
                tracks.append(track)
                entries.append(windows.first_indices[clip_index, variant] + offsets)
                start_frames.append(frame_count + offsets)
                frame_count += len(track)
        self.tracks = np.concatenate(tracks)
        self.entries = np.concatenate(entries)
        self.start_frames = np.concatenate(start_frames)

    def _assign_groups(self) -> None:
        """Compute each window's coordinate frame, and group the windows usable as examples."""
        coordinate_frames = []
        usable_masks = []
        for start_frames in split_rows(self.start_frames):
            past = self._slice_windows(start_frames, self.catalog.context_length)
            coordinate_frame = compute_coordinate_frame(past, self.catalog.motion)
            coordinate_frames.append(coordinate_frame)
            usable_masks.append(has_enough_joints(past) & ~np.isnan(coordinate_frame.unit))
        self.origins = np.concatenate([frame.origin for frame in coordinate_frames])
        self.units = np.concatenate([frame.unit for frame in coordinate_frames])
        location = self.catalog.windows.locate_windows(self.entries)
        self.sources = self.catalog.clip_sources[location.clip]
        usable_rows = np.flatnonzero(np.concatenate(usable_masks))
        groups = self.catalog.track_groups[location.clip, location.variant][usable_rows]
        self.group_rows = {int(group): usable_rows[groups == group] for group in np.unique(groups)}

    def _slice_windows(self, start_frames: np.ndarray, frame_count: int) -> np.ndarray:
        return self.tracks.take(start_frames[:, None] + np.arange(frame_count), axis=0)

    def _get_canonical_windows(self, rows: np.ndarray, frame_count: int) -> np.ndarray:
        windows = self._slice_windows(self.start_frames[rows], frame_count)
        return CoordinateFrame(self.origins[rows], self.units[rows]).to_canonical(windows)

    def _compute_keys(self, rows: np.ndarray) -> np.ndarray:
        past = self._get_canonical_windows(rows, self.catalog.context_length)
        return compute_keys(past, self.catalog.motion, self.catalog.examples)

    def _get_partition(self, group: int) -> Partition:
        if group not in self.partitions:
            self.partitions[group] = self._build_partition(self.group_rows[group])
        return self.partitions[group]

    def _build_partition(self, rows: np.ndarray) -> Partition:
        """Index the windows at `rows`, and verify an exact index against brute force."""
        rows = rows[np.argsort(self.sources[rows], kind="stable")]
        keys = np.empty((len(rows), *self._compute_keys(rows[:1]).shape[1:]), np.float32)
        for row_chunk, key_chunk in zip(split_rows(rows), split_rows(keys), strict=True):
            key_chunk[:] = self._compute_keys(row_chunk)
        partition = Partition(
            keys=keys,
            entries=self.entries[rows],
            sources=self.sources[rows],
            gpu_index=self.gpu_index,
            target_recall=self.catalog.examples.recall,
        )
        if partition.approximate_index is None:
            require(partition.is_consistent_with_brute_force(), FAISS_FAILURE_MESSAGE)
        return partition

    def search_entries(self, request: SearchRequest) -> Hits:
        """Return this shard's top `request.k` entries for each query of `request`."""
        group_hits = []
        for group in self.group_rows:
            indices = np.flatnonzero((request.groups == group) | (request.groups == ANY_ID))
            if len(indices):
                queries = request.queries.select_rows(indices)
                hits = self._get_partition(group).search_keys(queries, request.k)
                group_hits.append(hits.remap_queries(indices))
        return group_hits[0] if len(group_hits) == 1 else merge_hits(group_hits, request.k)

    def fetch_windows(self, entries: np.ndarray) -> np.ndarray | None:
        """Return the canonical windows [n, M + segment_length, J, D] of this shard's `entries`.

        Returns None if `entries` is empty, since a shard with no clips has no joint count.
        """
        if not len(entries):
            return None
        rows = np.searchsorted(self.entries, entries)
        return self._get_canonical_windows(rows, self.catalog.windows.window_length)

    def list_entries(self, group: int) -> np.ndarray:
        """Return the entries that a search of `group` can return from this shard."""
        entries = [
            self.entries[rows]
            for group_id, rows in self.group_rows.items()
            if group in (group_id, ANY_ID)
        ]
        return np.concatenate([np.empty(0, int), *entries])

    def measure_recall(self) -> float:
        """Index every group, and return the lowest measured recall."""
        return min((self._get_partition(group).recall for group in self.group_rows), default=1.0)
