"""The interface through which a bank calls all of its shards, and its in-process implementation."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from vpeg_dist.retrieval.catalog import BankCatalog
from vpeg_dist.retrieval.ranking import Hits
from vpeg_dist.retrieval.shard import SearchRequest, Shard


class ShardSet(Protocol):
    """All shards of one bank. Each method returns one result for each shard, in shard order."""

    def __len__(self) -> int: ...

    def search_entries(self, request: SearchRequest) -> list[Hits]:
        """Call `Shard.search_entries` with `request` on every shard."""

    def fetch_windows(self, entries_by_shard: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """Call `Shard.fetch_windows` on each shard with its element of `entries_by_shard`."""

    def list_entries(self, group: int) -> list[np.ndarray]:
        """Call `Shard.list_entries` with `group` on every shard."""

    def measure_recall(self) -> list[float]:
        """Call `Shard.measure_recall` on every shard."""


class LocalShardSet:
    """A `ShardSet` whose shards are loaded in this process and called sequentially."""

    def __init__(self, catalog: BankCatalog, shard_count: int, gpu_index: int | None) -> None:
        self._shards = [
            Shard(catalog, shard_index=shard_index, shard_count=shard_count, gpu_index=gpu_index)
            for shard_index in range(shard_count)
        ]

    def __len__(self) -> int:
        return len(self._shards)

    def search_entries(self, request: SearchRequest) -> list[Hits]:
        return [shard.search_entries(request) for shard in self._shards]

    def fetch_windows(self, entries_by_shard: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        assignments = zip(self._shards, entries_by_shard, strict=True)
        return [shard.fetch_windows(entries) for shard, entries in assignments]

    def list_entries(self, group: int) -> list[np.ndarray]:
        return [shard.list_entries(group) for shard in self._shards]

    def measure_recall(self) -> list[float]:
        return [shard.measure_recall() for shard in self._shards]
