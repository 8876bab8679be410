"""Bank metadata: the clips that a bank holds, and how its entries are numbered and grouped."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpeg_dist.config.retrieval import ExampleSettings, MotionSettings
from vpeg_dist.data.dataset import ClipRecord, read_clip
from vpeg_dist.data.windows import WindowIndex, resample_track
from vpeg_dist.retrieval.geometry import mirror_track
from vpeg_dist.retrieval.keys import compute_keys
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.utils.errors import require

ANY_ID = -1  # As a group ID, searches every group. As a source ID, excludes no source.


class Queries(NamedTuple):
    """A batch of B windows to retrieve examples for."""

    past: np.ndarray  # Canonical context frames [B, M, J, D].
    group: np.ndarray  # [B]: the group to search, from `BankCatalog.get_group_ids`.
    source: np.ndarray  # [B]: the source to exclude, from `BankCatalog.get_source_ids`.


class RetrievalResult(NamedTuple):
    """K examples for each of B queries."""

    entries: np.ndarray  # [B, K]
    distances: np.ndarray  # [B, K]
    windows: np.ndarray  # Canonical [B, K, M + segment_length, J, D].


@dataclass(kw_only=True)
class BankCatalog:
    """Describe a bank, whose entries are all windows of `context_length + segment_length` frames.

    Each class at each speed forms one group, which is indexed and searched separately.
    """

    directory: Path  # Contains the feature shards.
    records: list[ClipRecord]
    context_length: int
    segment_length: int
    motion: MotionSettings
    examples: ExampleSettings
    mirror_partners: list[int] = field(default_factory=list)
    speeds: list[float] = field(default_factory=lambda: [1.0])

    def __post_init__(self) -> None:
        require(
            self.records,
            "The example bank is empty: 0 clips match its classes and split; expected at least 1.",
        )
        self.side_count = 2 if self.examples.mirror else 1
        clip_lengths = [record.length for record in self.records]
        window_length = self.context_length + self.segment_length
        variant_speeds = np.repeat(self.speeds, self.side_count).tolist()
        self.windows = WindowIndex(clip_lengths, window_length, variant_speeds)
        require(
            len(self.windows),
            f"The example bank is empty: a window needs {window_length} frames, and its longest "
            f"clip has {max(clip_lengths)}. Lower context or horizon.",
        )
        record_counts = zip(self.records, self.windows.counts, strict=True)
        self.labels = sorted({record.label for record, counts in record_counts if any(counts)})
        self._class_ids = {label: index for index, label in enumerate(self.labels)}
        source_names = sorted({record.source for record in self.records})
        self._source_ids = {name: index for index, name in enumerate(source_names)}
        self.clip_sources = self.get_source_ids([record.source for record in self.records])
        clip_groups = self.get_group_ids([record.label for record in self.records])[:, None]
        speed_indices = np.arange(self.windows.counts.shape[1]) // self.side_count
        # [clips, variants]
        self.track_groups = np.where(clip_groups == ANY_ID, 0, clip_groups) + speed_indices

    @cached_property
    def key(self) -> str:
        """A digest of everything that determines the bank's search results."""
        search_settings = asdict(self.examples) | {"k": None, "every": None, "shards": None}
        layout = (self.context_length, self.segment_length, self.mirror_partners, self.speeds)
        return compute_digest(
            str(self.directory), self.records, layout, asdict(self.motion), search_settings
        )

    @cached_property
    def record_columns(self) -> dict[str, np.ndarray]:
        """The `name`, `source` and `label` of every clip."""
        return {
            name: np.array([getattr(record, name) for record in self.records])
            for name in ("name", "source", "label")
        }

    def get_source_ids(self, source_names: Sequence[str | None]) -> np.ndarray:
        """Return the ID of each of `source_names`, or `ANY_ID` for one that is not in the bank."""
        source_ids = [self._source_ids.get(name or "", ANY_ID) for name in source_names]
        return np.array(source_ids, dtype=int)

    def get_group_ids(
        self, labels: Sequence[str | None], speed_index: np.ndarray | int = 0
    ) -> np.ndarray:
        """Return the group to search for each of `labels`, at `speeds[speed_index]`."""
        if not self.examples.same_class:
            return np.zeros(len(labels), int) + speed_index
        class_ids = np.array([self._class_ids.get(label or "", ANY_ID) for label in labels], int)
        return np.where(class_ids == ANY_ID, ANY_ID, class_ids * len(self.speeds) + speed_index)

    def estimate_bytes(self, joint_count: int) -> int:
        """Estimate the total memory of all loaded shards, for poses of `joint_count` joints."""
        past = np.zeros((1, self.context_length, joint_count, 2), np.float32)
        part_count = compute_keys(past, self.motion, self.examples).shape[1]
        return len(self.windows) * (4 * (2 * joint_count + 6 * part_count) + 80)

    def get_shard_indices(self, shard_count: int) -> np.ndarray:
        """Return the index of the shard that holds each clip, for `shard_count` shards."""
        return self.clip_sources % shard_count

    def read_tracks(self, clip_index: int) -> list[np.ndarray]:
        """Read the track of `records[clip_index]` in every variant: by speed, then by mirroring."""
        track = read_clip(self.directory, self.records[clip_index]).arrays["keypoints"]
        sides = [track, mirror_track(track, self.mirror_partners, self.motion)][: self.side_count]
        return [resample_track(side, speed) for speed in self.speeds for side in sides]
