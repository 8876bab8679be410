"""The ranking rule that selects K examples from the candidates of any number of shards.

Selection is round-robin over sources: every source's nearest window precedes any source's second
nearest. Within a round, the order is by distance, and then by entry number. Applying the rule to
the union of the shards' results gives the result for the whole bank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Hits(NamedTuple):
    """Parallel arrays with one element for each pair of a query and a candidate entry."""

    query_indices: np.ndarray
    entries: np.ndarray
    sources: np.ndarray
    squared_distances: np.ndarray

    def select_rows(self, rows: np.ndarray) -> Hits:
        """Return the pairs selected by `rows`, an index array or a mask."""
        return Hits(
            query_indices=self.query_indices[rows],
            entries=self.entries[rows],
            sources=self.sources[rows],
            squared_distances=self.squared_distances[rows],
        )

    def remap_queries(self, batch_indices: np.ndarray) -> Hits:
        """Renumber the queries of a sub-batch, given its `batch_indices` in the full batch."""
        return self._replace(query_indices=batch_indices[self.query_indices])


_EMPTY_HITS = Hits(
    query_indices=np.empty(0, int),
    entries=np.empty(0, int),
    sources=np.empty(0, int),
    squared_distances=np.empty(0),
)


def merge_hits(partial_hits: Sequence[Hits], k: int) -> Hits:
    """Concatenate `partial_hits`, which may be empty, and keep each query's top `k`."""
    columns = zip(_EMPTY_HITS, *partial_hits, strict=True)
    return select_top_hits(Hits._make(map(np.concatenate, columns)), k)


def select_top_hits(hits: Hits, k: int) -> Hits:
    """Keep each query's top `k` of `hits` under the rule, sorted by query and then by rank."""
    if not len(hits.query_indices):
        return hits
    hits = hits.select_rows(np.lexsort((hits.entries, hits.squared_distances, hits.query_indices)))
    query_source_ids = hits.query_indices * (hits.sources.max() + 1) + hits.sources
    source_order = np.argsort(query_source_ids, kind="stable")
    rounds = np.empty_like(source_order)
    rounds[source_order] = _compute_run_offsets(query_source_ids[source_order])
    order = np.argsort(hits.query_indices * (rounds.max() + 1) + rounds, kind="stable")
    return hits.select_rows(order[_compute_run_offsets(hits.query_indices[order]) < k])


def _compute_run_offsets(values: np.ndarray) -> np.ndarray:
    """Return each element's offset from the start of its run of equal `values`."""
    indices = np.arange(len(values))
    is_run_start = np.ones(len(values), bool)
    is_run_start[1:] = values[1:] != values[:-1]
    return indices - np.maximum.accumulate(np.where(is_run_start, indices, 0))
