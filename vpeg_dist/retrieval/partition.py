"""Search among the entries of one group, excluding each query's source."""

from functools import partial
from typing import NamedTuple

import numpy as np

from vpeg_dist.retrieval.approximate import ApproximateIndex
from vpeg_dist.retrieval.engines import (
    MAX_NEIGHBOR_COUNT,
    FlatIndex,
    InvertedFileIndex,
    Neighbors,
    SearchEngine,
    split_rows,
)
from vpeg_dist.retrieval.keys import compute_squared_distance
from vpeg_dist.retrieval.ranking import Hits, merge_hits, select_top_hits

# An inverted file is faster than a flat index only within these limits.
MAX_INVERTED_FILE_DIMENSION = 8
MIN_INVERTED_FILE_ENTRY_COUNT = 20_000
RECALL_QUERY_COUNT = 128
RECALL_NEIGHBOR_COUNT = 20
KEY_VALUES_PER_NEIGHBOR = 150_000  # A flat search requests one neighbor per this many key values.
MAX_SCAN_SCORE_COUNT = 1 << 21  # Scores that a full scan holds in memory at once.
MAX_RANKED_VALUE_COUNT = 1 << 16  # Key values ranked at once, few enough to fit in the CPU cache.


class QueryKeys(NamedTuple):
    """B queries to one partition."""

    keys: np.ndarray  # [B, G, D]
    costs: np.ndarray  # [B, G], from `compute_unknown_costs`.
    excluded_sources: np.ndarray  # [B]

    def select_rows(self, rows: np.ndarray) -> QueryKeys:
        """Return the queries at the indices `rows`."""
        return QueryKeys(self.keys[rows], self.costs[rows], self.excluded_sources[rows])


class _Candidates(NamedTuple):
    """Pairs of a query and a partition row that may be in the result."""

    query_indices: np.ndarray
    rows: np.ndarray


class Partition:
    """Index the entries of one group within one shard.

    Args:
        keys: [N, G, D].
        entries: The entry number [N] of each key.
        sources: The source ID [N] of each key.
        gpu_index: The GPU to search on, or None for the CPU.
        target_recall: Below 1, a large partition uses an approximate index tuned to this recall.
    """

    def __init__(
        self,
        *,
        keys: np.ndarray,
        entries: np.ndarray,
        sources: np.ndarray,
        gpu_index: int | None = None,
        target_recall: float = 1.0,
    ) -> None:
        order = np.argsort(sources, kind="stable") if (np.diff(sources) < 0).any() else slice(None)
        self.keys = keys[order]
        self.entries = entries[order]
        self.sources = sources[order]
        self.gpu_index = gpu_index
        self.source_ids, self.source_starts, self.source_sizes = np.unique(
            self.sources, return_index=True, return_counts=True
        )
        known_counts = sum((~np.isnan(chunk)).sum(axis=0) for chunk in split_rows(keys))
        self.is_complete = bool(np.all(known_counts == len(keys)))  # No key has unknown parts.
        key_sum = sum(np.nansum(chunk, axis=0, dtype=np.float64) for chunk in split_rows(keys))
        self.center = (key_sum / np.maximum(known_counts, 1)).astype(np.float32)
        self._flat_indexes: dict[bool, FlatIndex] = {}
        self.inverted_file: InvertedFileIndex | None = None
        self.approximate_index: ApproximateIndex | None = None
        self.recall = 1.0
        if len(keys) < MIN_INVERTED_FILE_ENTRY_COUNT:
            return
        if self.is_complete and keys[0].size <= MAX_INVERTED_FILE_DIMENSION and gpu_index is None:
            self.inverted_file = InvertedFileIndex(self.keys - self.center)
        elif target_recall < 1:
            self._build_approximate_index(target_recall)

    def _get_flat_index(self, is_masked: bool) -> FlatIndex:
        if is_masked not in self._flat_indexes:
            self._flat_indexes[is_masked] = FlatIndex(
                self.keys, self.center, is_masked=is_masked, gpu_index=self.gpu_index
            )
        return self._flat_indexes[is_masked]

    def _build_approximate_index(self, target_recall: float) -> None:
        """Tune an index to `target_recall` on stored keys, and measure recall on a disjoint set."""
        tuning_rows, test_rows = np.random.default_rng(0).choice(
            len(self.keys), (2, RECALL_QUERY_COUNT), replace=False
        )
        exact_tuning_ids = self._search_stored_keys(tuning_rows)
        exact_test_ids = self._search_stored_keys(test_rows)
        self._flat_indexes.clear()  # Frees the exact engine's copy of the keys.
        measure_tuning_recall = partial(self._measure_recall, tuning_rows, exact_tuning_ids)
        # The margin allows for the sampling error of so few queries.
        tuning_target = target_recall + (1 - target_recall) / 3
        for uses_product_quantization in (True, False):
            flat_index = self._get_flat_index(not self.is_complete)
            self.approximate_index = ApproximateIndex(flat_index, uses_product_quantization)
            if self.approximate_index.tune_parameters(measure_tuning_recall, tuning_target):
                self.recall = self._measure_recall(test_rows, exact_test_ids)
                return
        self.approximate_index = None  # Neither encoding attains the target: search exactly.

    def _build_test_queries(self, rows: np.ndarray) -> QueryKeys:
        keys = self.keys[rows]
        return QueryKeys(keys, 0.01 * ~np.isnan(keys[..., 0]), self.sources[rows])

    def _search_stored_keys(self, rows: np.ndarray) -> np.ndarray:
        """Search for the keys at `rows`, and return a unique ID for each (query, entry) hit."""
        hits = self.search_keys(self._build_test_queries(rows), RECALL_NEIGHBOR_COUNT)
        return hits.entries * len(rows) + hits.query_indices

    def _measure_recall(self, rows: np.ndarray, exact_hit_ids: np.ndarray) -> float:
        is_retrieved = np.isin(exact_hit_ids, self._search_stored_keys(rows))
        return float(is_retrieved.mean()) if len(is_retrieved) else 1.0

    def search_keys(self, queries: QueryKeys, k: int) -> Hits:
        """Return the top `k` entries for each of `queries`, under the ranking rule."""
        has_unknown_parts = np.isnan(queries.keys).any(axis=(1, 2))
        is_mixed_batch = has_unknown_parts.any() and not has_unknown_parts.all()
        if self.approximate_index and self.is_complete and is_mixed_batch:
            # Queries with unknown parts are searched exactly, which must not affect the others.
            partial_hits = [
                self.search_keys(queries.select_rows(indices), k).remap_queries(indices)
                for indices in map(np.flatnonzero, (has_unknown_parts, ~has_unknown_parts))
            ]
            return merge_hits(partial_hits, k)
        flat_index = self._get_flat_index(not self.is_complete or bool(has_unknown_parts.any()))
        centered_queries = queries._replace(keys=queries.keys - self.center)
        candidate_sets = self._find_candidates(flat_index, centered_queries, k)
        partial_hits = [self._compute_hits(queries, candidates) for candidates in candidate_sets]
        return merge_hits(partial_hits, k)

    def _select_engine(self, flat_index: FlatIndex) -> SearchEngine:
        """Return the fastest engine that supports the masking mode of `flat_index`."""
        if self.approximate_index and self.approximate_index.flat_index is flat_index:
            return self.approximate_index
        if self.inverted_file and not flat_index.is_masked:
            return self.inverted_file
        return flat_index

    def _find_candidates(
        self, flat_index: FlatIndex, queries: QueryKeys, k: int
    ) -> list[_Candidates]:
        """Find a superset of the top `k` entries of the centered `queries`, in single precision."""
        keys, costs, excluded_sources = queries
        engine = self._select_engine(flat_index)
        is_exact = engine is not self.approximate_index
        margins = 2 * flat_index.compute_error_bound(keys, costs) * is_exact
        pending = np.arange(len(keys))
        candidate_sets = []

        # Request more neighbors until they cover k sources. With few sources for the partition's
        # size, that would include most entries, and a full scan is then faster than a heap.
        is_on_cpu = self.gpu_index is None
        neighbor_count = 2 * k + 8
        max_neighbor_count = min(MAX_NEIGHBOR_COUNT, len(self.keys) // (8 if is_on_cpu else 1))
        if engine is flat_index:  # Each pass reads every key, so extra neighbors cost little.
            affordable_count = min(max_neighbor_count, self.keys.size // KEY_VALUES_PER_NEIGHBOR)
            neighbor_count = max(neighbor_count, affordable_count)
        has_enough_sources = len(self.source_ids) > (4 * k if is_on_cpu else k)
        while len(pending) and has_enough_sources and neighbor_count <= max_neighbor_count:
            neighbors = engine.search_neighbors(keys[pending], costs[pending], neighbor_count)
            candidates, is_resolved = self._filter_neighbors(
                neighbors, excluded_sources=excluded_sources[pending], margins=margins[pending], k=k
            )
            candidate_sets.append(_Candidates(pending[candidates.query_indices], candidates.rows))
            pending = pending[~is_resolved]
            neighbor_count *= 3

        chunk_size = max(1, MAX_SCAN_SCORE_COUNT // len(self.keys))
        for start in range(0, len(pending), chunk_size):
            chunk = pending[start : start + chunk_size]
            scores = flat_index.score_all_rows(keys[chunk], costs[chunk])
            is_candidate = self._filter_scan(
                scores, excluded_sources=excluded_sources[chunk], margins=margins[chunk], k=k
            )
            query_indices, rows = np.divmod(np.flatnonzero(is_candidate), len(self.keys))
            candidate_sets.append(_Candidates(chunk[query_indices], rows))
        return candidate_sets

    def _filter_neighbors(
        self, neighbors: Neighbors, *, excluded_sources: np.ndarray, margins: np.ndarray, k: int
    ) -> tuple[_Candidates, np.ndarray]:
        """Keep the `neighbors` that may be in the top `k`, given score error `margins` [B].

        Returns:
            The candidates of the resolved queries, and a mask [B] of those queries. A query is
            resolved if no entry outside `neighbors` can be in its top `k`.
        """
        column_count = neighbors.rows.shape[1]
        sort_keys = self.sources[neighbors.rows] * column_count + np.arange(column_count)
        sources, columns = np.divmod(np.sort(sort_keys, axis=1), column_count)
        scores = np.take_along_axis(neighbors.scores, columns, axis=1)
        scores[sources == excluded_sources[:, None]] = np.inf
        is_source_minimum = np.diff(sources, axis=1, prepend=-1) != 0
        minimum_scores = np.where(is_source_minimum, scores, np.inf)
        kth_score = np.partition(minimum_scores, k - 1, axis=1)[:, k - 1]
        is_resolved = kth_score + margins < neighbors.lower_bound
        # With k sources covered, a row must also be within the margin of its source's minimum.
        run_indices = is_source_minimum.cumsum().reshape(is_source_minimum.shape) - 1
        source_minima = scores[is_source_minimum][run_indices]
        is_candidate = scores <= np.minimum(source_minima, kth_score[:, None]) + margins[:, None]
        query_indices, sorted_columns = np.nonzero(is_candidate & is_resolved[:, None])
        rows = neighbors.rows[query_indices, columns[query_indices, sorted_columns]]
        return _Candidates(query_indices, rows), is_resolved

    def _filter_scan(
        self, scores: np.ndarray, *, excluded_sources: np.ndarray, margins: np.ndarray, k: int
    ) -> np.ndarray:
        """Return a mask of the `scores` [B, N] that may be in the top `k`, within `margins` [B]."""
        is_excluded = self.source_ids == excluded_sources[:, None]
        if len(self.source_ids) > k:  # One round suffices, even without the excluded source.
            thresholds = np.minimum.reduceat(scores, self.source_starts, axis=1)
            thresholds[is_excluded] = np.inf
            kth_score = np.partition(thresholds, k - 1, axis=1)[:, k - 1 : k]
            thresholds[thresholds > kth_score + margins[:, None]] = -np.inf
        else:
            # [k, sources]: the entries that each source has contributed after each round.
            entry_counts = np.minimum(self.source_sizes, np.arange(1, k + 1)[:, None])
            guaranteed_counts = entry_counts.sum(axis=1) - entry_counts.max(axis=1)
            round_count = min(k, 1 + int(np.searchsorted(guaranteed_counts, k)))
            last_ranks = np.minimum(round_count, self.source_sizes) - 1
            blocks = zip(np.split(scores, self.source_starts[1:], axis=1), last_ranks, strict=True)
            thresholds = np.stack(
                [np.partition(block, rank, axis=1)[:, rank] for block, rank in blocks], axis=1
            )
        thresholds[is_excluded] = -np.inf
        limits = thresholds + margins[:, None]
        return scores <= np.repeat(limits, self.source_sizes, axis=1)

    def _compute_hits(self, queries: QueryKeys, candidates: _Candidates) -> Hits:
        """Compute the double-precision distance of each of `candidates` to its query."""
        query_indices, rows = candidates
        squared_distances = np.empty(len(rows))
        chunk_size = max(1, MAX_RANKED_VALUE_COUNT // queries.keys[0].size)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            squared_distances[chunk] = compute_squared_distance(
                queries.keys.take(query_indices[chunk], axis=0),
                self.keys.take(rows[chunk], axis=0),
                queries.costs[query_indices[chunk]],
            )
        return Hits(
            query_indices=query_indices,
            entries=self.entries[rows],
            sources=self.sources[rows],
            squared_distances=squared_distances,
        )

    def is_consistent_with_brute_force(self) -> bool:
        """Return whether FAISS and brute force give the same result for the first stored key."""
        query = self._build_test_queries(np.zeros(1, int))
        rows = np.flatnonzero(self.sources != query.excluded_sources)
        all_hits = self._compute_hits(query, _Candidates(np.zeros_like(rows), rows))
        expected = select_top_hits(all_hits, 2)
        return np.array_equal(self.search_keys(query, 2).entries, expected.entries)
