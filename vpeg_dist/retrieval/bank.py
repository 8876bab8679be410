"""The example bank: it queries the shards, merges their hits and gathers the example windows."""

import zlib
from typing import Protocol

import numpy as np

from vpeg_dist.retrieval.catalog import BankCatalog, Queries, RetrievalResult
from vpeg_dist.retrieval.keys import compute_keys, compute_squared_distance, compute_unknown_costs
from vpeg_dist.retrieval.partition import QueryKeys
from vpeg_dist.retrieval.ranking import merge_hits
from vpeg_dist.retrieval.shard import SearchRequest
from vpeg_dist.retrieval.shard_set import LocalShardSet, ShardSet
from vpeg_dist.utils.errors import VpegError

MAX_CACHE_BYTES = 256 << 20
NO_EXAMPLES_MESSAGE = (
    "The example bank is empty for some clips: it has no window of their class with enough known "
    "joints outside their own source, which retrieval excludes. Add clips, or search all classes "
    "with examples.same_class=false."
)
_MATCH_DTYPE = np.dtype([("entry", np.int64), ("squared_distance", np.float32)])


class NoExamplesError(VpegError):
    """The bank has no eligible entry for at least one query."""


class ExampleBank(Protocol):
    """A searchable bank, either in this process or served by the index actor."""

    catalog: BankCatalog

    def search_examples(self, queries: Queries, k: int, training: bool = False) -> RetrievalResult:
        """Return the `k` nearest examples for each of `queries` (Eq. 3).

        If fewer than `k` entries are eligible, they repeat in rank order.

        Args:
            queries: The context frames, with the group to search and the source to exclude.
            k: The number of examples for each query.
            training: Caches the results, since every epoch repeats the same queries. A query with
                no eligible entry gets entry -1 instead of an error, unless that applies to all.

        Raises:
            NoExamplesError: A query has no eligible entry.
        """

    def draw_random_examples(self, queries: Queries, k: int, seed: int) -> RetrievalResult:
        """Draw `k` eligible entries for each of `queries`, uniformly and with replacement.

        Each query's draw depends only on `seed` and on that query.
        """

    def measure_recall(self) -> float:
        """Return the lowest measured recall of any partition. An exact partition counts as 1."""


class ShardedBank:
    """An `ExampleBank` whose exact results do not depend on the shard count or on batching."""

    def __init__(self, catalog: BankCatalog, shards: ShardSet) -> None:
        self.catalog = catalog
        self.shards = shards
        self._cache: dict[bytes, bytes] = {}
        self._cache_bytes = 0

    @classmethod
    def load_in_process(
        cls, catalog: BankCatalog, shard_count: int = 1, gpu_index: int | None = None
    ) -> ShardedBank:
        """Load the bank of `catalog` into this process, on the CPU if `gpu_index` is None."""
        return cls(catalog, LocalShardSet(catalog, shard_count, gpu_index))

    def search_examples(self, queries: Queries, k: int, training: bool = False) -> RetrievalResult:
        request = SearchRequest(self._to_query_keys(queries), queries.group, k)
        matches = (
            self._search_cached(request, queries) if training else self._search_shards(request)
        )
        entries = matches["entry"]
        has_examples = entries[:, 0] >= 0
        if not (has_examples.all() or (training and has_examples.any())):
            raise NoExamplesError(NO_EXAMPLES_MESSAGE)
        # A query with no examples gets another query's windows, to keep the array rectangular.
        valid_entries = np.where(entries < 0, entries[has_examples.argmax()], entries)
        distances = np.sqrt(matches["squared_distance"]).astype(np.float32)
        return RetrievalResult(entries.copy(), distances, self.gather_windows(valid_entries))

    def draw_random_examples(self, queries: Queries, k: int, seed: int) -> RetrievalResult:
        entries = self._draw_entries(queries, k, seed)
        windows = self.gather_windows(entries)
        example_past = windows[:, :, : self.catalog.context_length]
        example_keys = self._compute_keys(example_past.reshape(-1, *example_past.shape[2:]))
        example_keys = example_keys.reshape(*entries.shape, *example_keys.shape[1:])
        query_keys = self._to_query_keys(queries)
        squared_distances = compute_squared_distance(
            query_keys.keys[:, None], example_keys, query_keys.costs[:, None]
        )
        return RetrievalResult(entries, np.sqrt(squared_distances).astype(np.float32), windows)

    def measure_recall(self) -> float:
        return float(min(self.shards.measure_recall()))

    def gather_windows(self, entries: np.ndarray) -> np.ndarray:
        """Fetch the canonical windows [..., M + segment_length, J, D] of `entries` [...]."""
        flat_entries = entries.ravel()
        shard_count = len(self.shards)
        if shard_count == 1:
            [windows] = self.shards.fetch_windows([flat_entries])
            assert windows is not None
        else:
            clip_indices = self.catalog.windows.locate_windows(flat_entries).clip
            shard_indices = self.catalog.get_shard_indices(shard_count)[clip_indices]
            shard_windows = self.shards.fetch_windows(
                [flat_entries[shard_indices == index] for index in range(shard_count)]
            )
            concatenated = np.concatenate([array for array in shard_windows if array is not None])
            windows = np.empty_like(concatenated)
            windows[np.argsort(shard_indices, kind="stable")] = concatenated
        return windows.reshape(*entries.shape, *windows.shape[1:])

    def _compute_keys(self, past: np.ndarray) -> np.ndarray:
        return compute_keys(past, self.catalog.motion, self.catalog.examples)

    def _to_query_keys(self, queries: Queries) -> QueryKeys:
        keys = self._compute_keys(queries.past)
        costs = compute_unknown_costs(queries.past, keys, self.catalog.examples)
        return QueryKeys(keys, costs, queries.source)

    def _draw_entries(self, queries: Queries, k: int, seed: int) -> np.ndarray:
        entries = np.empty((len(queries.past), k), int)
        for group in np.unique(queries.group).tolist():
            group_entries = np.sort(np.concatenate(self.shards.list_entries(group)))
            clip_indices = self.catalog.windows.locate_windows(group_entries).clip
            sources = self.catalog.clip_sources[clip_indices]
            for row in np.flatnonzero(queries.group == group):
                eligible_entries = group_entries[sources != queries.source[row]]
                if not len(eligible_entries):
                    raise NoExamplesError(NO_EXAMPLES_MESSAGE)
                rng = np.random.default_rng([seed, zlib.crc32(queries.past[row].tobytes())])
                entries[row] = eligible_entries[rng.integers(len(eligible_entries), size=k)]
        return entries

    def _search_shards(self, request: SearchRequest) -> np.ndarray:
        """Return the matches [B, k] for `request`, with entry -1 for a query that has none."""
        shard_hits = self.shards.search_entries(request)
        hits = shard_hits[0] if len(shard_hits) == 1 else merge_hits(shard_hits, request.k)
        hit_counts = np.bincount(hits.query_indices, minlength=len(request.groups))
        ranks = np.arange(request.k) % hit_counts.clip(1)[:, None]
        first_hit_indices = hit_counts.cumsum() - hit_counts
        hit_indices = np.where(hit_counts[:, None] > 0, first_hit_indices[:, None] + ranks, -1)
        matches = np.empty(hit_indices.shape, _MATCH_DTYPE)
        matches["entry"] = np.append(hits.entries, -1)[hit_indices]
        matches["squared_distance"] = np.append(hits.squared_distances, 0)[hit_indices]
        return matches

    def _search_cached(self, request: SearchRequest, queries: Queries) -> np.ndarray:
        """Return the matches [B, k] for `request`, searching only for uncached `queries`.

        The cache key omits k: the result for a smaller k is a prefix of that for a larger one.
        """
        flat_past = queries.past.reshape(len(queries.past), -1)
        filters = np.column_stack([queries.group, queries.source])
        cache_keys = [
            ids.tobytes() + past.tobytes() for ids, past in zip(filters, flat_past, strict=True)
        ]
        row_bytes = request.k * _MATCH_DTYPE.itemsize
        rows = [self._cache.get(cache_key, b"")[:row_bytes] for cache_key in cache_keys]
        if missing_indices := [index for index, row in enumerate(rows) if len(row) < row_bytes]:
            new_matches = self._search_shards(request.select_rows(np.array(missing_indices)))
            for index, matches in zip(missing_indices, new_matches, strict=True):
                rows[index] = matches.tobytes()
                if self._cache_bytes < MAX_CACHE_BYTES:
                    self._cache[cache_keys[index]] = rows[index]
                    self._cache_bytes += len(cache_keys[index]) + row_bytes
        return np.frombuffer(b"".join(rows), _MATCH_DTYPE).reshape(len(rows), request.k)
