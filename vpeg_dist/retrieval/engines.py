"""FAISS indexes that return candidates, with a lower bound on the scores of all other entries.

Scores are single-precision squared distances, up to a constant for each query. They are used
only to filter candidates: `Partition` ranks the remaining ones in double precision.
"""

import mmap
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import faiss
import numpy as np
from faiss.contrib import inspect_tools

from vpeg_dist.retrieval.keys import to_entry_vectors, to_query_vectors

EPSILON = float(np.finfo(np.float32).eps)
GPU_SCRATCH_BYTES = 256 << 20  # FAISS's default takes 1.5 GB from the workers that share the GPU.
CHUNK_ROW_COUNT = 1 << 14
CHUNK_QUERY_COUNT = 128
MAX_NEIGHBOR_COUNT = 2048  # The limit of FAISS on a GPU.


class Neighbors(NamedTuple):
    """The k candidates that an engine returns for each of B queries."""

    scores: np.ndarray  # [B, k], ascending; infinite where `rows` is -1.
    rows: np.ndarray  # [B, k]
    lower_bound: np.ndarray  # [B]: no omitted entry has a lower score.


class SearchEngine(Protocol):
    """A nearest-neighbor index over the keys of one partition."""

    def search_neighbors(self, keys: np.ndarray, costs: np.ndarray, k: int) -> Neighbors:
        """Return `k` candidates for each of the centered `keys` [B, G, D] with `costs` [B, G]."""


@cache
def _get_gpu_resources() -> Any:
    resources = faiss.StandardGpuResources()  # type: ignore[attr-defined,unused-ignore]
    resources.setTempMemory(GPU_SCRATCH_BYTES)
    return resources


def split_rows(array: np.ndarray, row_count: int = CHUNK_ROW_COUNT) -> list[np.ndarray]:
    """Split `array` into views of at most `row_count` rows, to bound the size of temporaries."""
    return np.split(array, range(row_count, len(array), row_count))


class FlatIndex:
    """Compare each query with every entry.

    Args:
        keys: Entry keys [N, G, D].
        center: Subtracted from `keys`; without it, rounding error dominates small distances.
            Query keys must already be centered.
        is_masked: Whether entries or queries may have unknown parts.
        gpu_index: The GPU to search on, or None for the CPU.
    """

    def __init__(
        self, keys: np.ndarray, center: np.ndarray, *, is_masked: bool, gpu_index: int | None
    ) -> None:
        self.keys = keys
        self.center = center
        self.is_masked = is_masked
        self.gpu_index = gpu_index
        self.dimension = self._to_vectors(keys[:1]).shape[1]
        squared_norms = (
            np.nansum(np.square(chunk - center), axis=(1, 2)) for chunk in split_rows(keys)
        )
        self.max_squared_norm = float(max(chunk.max() for chunk in squared_norms))

    def _to_vectors(self, entry_keys: np.ndarray) -> np.ndarray:
        return to_entry_vectors(entry_keys - self.center, self.is_masked)

    @cached_property
    def vectors(self) -> np.ndarray:
        """The search vectors [N, dimension] of all entries."""
        # The heap would retain these pages after an approximate index has replaced this one.
        pages = mmap.mmap(-1, 4 * len(self.keys) * self.dimension, mmap.MAP_PRIVATE)
        vectors = np.frombuffer(pages, np.float32).reshape(-1, self.dimension)
        for key_chunk, vector_chunk in zip(split_rows(self.keys), split_rows(vectors), strict=True):
            vector_chunk[:] = self._to_vectors(key_chunk)
        return vectors

    @cached_property
    def _device_index(self) -> Any:
        index = faiss.index_cpu_to_gpu(
            _get_gpu_resources(), self.gpu_index or 0, faiss.IndexFlatIP(self.dimension)
        )
        index.add(self.vectors)
        return index

    def compute_error_bound(self, keys: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return an upper bound [B] on the rounding error of the scores of the query `keys`."""
        magnitude = np.nansum(np.square(keys), axis=(1, 2)) + self.max_squared_norm
        magnitude += self.is_masked * costs.sum(axis=1)
        return (self.dimension + 8) * EPSILON * magnitude

    def search_neighbors(self, keys: np.ndarray, costs: np.ndarray, k: int) -> Neighbors:
        """Return the `k` entries with the lowest scores for each of the query `keys`."""
        query_vectors = to_query_vectors(keys, self.is_masked, costs)
        if self.gpu_index is not None:
            products, rows = self._device_index.search(query_vectors, k)
        else:
            # By default FAISS skips BLAS below about 200 queries, which is faster only for a few.
            faiss.cvar.distance_compute_blas_threshold = 4 * query_vectors.shape[1]
            products, rows = faiss.knn(
                query_vectors, self.vectors, k=k, metric=faiss.METRIC_INNER_PRODUCT
            )
        return Neighbors(-products, rows, -products[:, -1])

    def score_rows(self, keys: np.ndarray, costs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Score each of the query `keys` against its `rows` [B, n], without building `vectors`."""
        if self.is_masked:
            pairs = zip(to_query_vectors(keys, True, costs), rows, strict=True)
            return np.stack(
                [-self._to_vectors(self.keys[query_rows]) @ vector for vector, query_rows in pairs]
            )
        scores = np.empty(rows.shape, np.float32)
        # swig_ptr does not keep its array alive, so each array needs a reference here.
        uncentered_keys = keys + self.center
        valid_rows = rows.clip(0)
        query_count, candidate_count = rows.shape
        faiss.fvec_L2sqr_by_idx(  # type: ignore[attr-defined,unused-ignore]
            faiss.swig_ptr(scores),
            faiss.swig_ptr(uncentered_keys),
            faiss.swig_ptr(self.keys),
            faiss.swig_ptr(valid_rows),
            keys[0].size,
            query_count,
            candidate_count,
        )
        return scores

    def score_all_rows(self, keys: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return the scores [B, N] of the query `keys` against every entry."""
        return -to_query_vectors(keys, self.is_masked, costs) @ self.vectors.T


class InvertedFileIndex:
    """Search only the Voronoi cells near each query, which is faster for low-dimensional keys.

    A cell's entries lie within its radius of its centroid, and on its side of the hyperplane that
    bisects the segment to any other centroid. Both facts bound their distance to a query from
    below. The nearest unprobed cell gives `Neighbors.lower_bound`, so the search stays exact.

    Args:
        keys: Centered entry keys [N, G, D] with no unknown parts.
    """

    def __init__(self, keys: np.ndarray) -> None:
        vectors = keys.reshape(len(keys), -1)
        cell_count = int(3 * len(vectors) ** 0.5)
        index: Any = faiss.index_factory(vectors.shape[1], f"IVF{cell_count},Flat")
        self.index = index
        self.index.cp.niter = 4
        self.index.cp.max_points_per_centroid = 64
        self.index.train(vectors)
        self.index.add(vectors)
        self.tolerance = 64 * EPSILON * float(np.square(vectors).sum(axis=1).max())
        self.centroids = self.index.quantizer.reconstruct_n(0, cell_count)
        squared_radii = []
        for cell_index, centroid in enumerate(self.centroids):
            rows, _ = inspect_tools.get_invlist(self.index.invlists, cell_index)
            squared_radii.append(np.square(vectors[rows] - centroid).sum(axis=1).max(initial=0))
        self.radii = np.sqrt(np.array(squared_radii, np.float32) + self.tolerance)
        squared_separations = faiss.pairwise_distances(self.centroids, self.centroids).clip(0)
        # Converts a difference of squared centroid distances into a distance to the hyperplane.
        self.hyperplane_scales = 0.5 / np.sqrt(squared_separations + self.tolerance + EPSILON**2)

    def search_neighbors(self, keys: np.ndarray, costs: np.ndarray, k: int) -> Neighbors:
        """Return the `k` nearest entries to `keys`, probing a cell count that grows with `k`."""
        vectors = keys.reshape(len(keys), -1)
        probe_count = min(max(8, k // 7), len(self.centroids) - 1)
        self.index.nprobe = probe_count
        selections = (
            self._select_cells(chunk, probe_count)
            for chunk in split_rows(vectors, CHUNK_QUERY_COUNT)
        )
        cells, unprobed_bound = map(np.concatenate, zip(*selections, strict=True))
        scores, rows = self.index.search_preassigned(vectors, k, cells, None)
        scores[rows < 0] = np.inf
        return Neighbors(scores, rows, np.minimum(scores[:, -1], unprobed_bound))

    def _select_cells(self, vectors: np.ndarray, probe_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Select the `probe_count` cells with the lowest distance bounds for each of `vectors`.

        Returns:
            The cell indices [B, probe_count], and a lower bound [B] on scores in all other cells.
        """
        tolerance = self.tolerance + 64 * EPSILON * np.square(vectors).sum(axis=1, keepdims=True)
        squared_distances = faiss.pairwise_distances(vectors, self.centroids)
        squared_distances = np.maximum(squared_distances - tolerance, 0)
        min_squared_distance = squared_distances.min(axis=1, keepdims=True)
        hyperplane_bounds = squared_distances - (min_squared_distance + 3 * tolerance)
        hyperplane_bounds *= self.hyperplane_scales[squared_distances.argmin(axis=1)]
        bounds = np.maximum(hyperplane_bounds, np.sqrt(squared_distances) - self.radii)
        cells = np.argpartition(bounds, probe_count, axis=1)[:, : probe_count + 1]
        bounds = np.take_along_axis(bounds, cells, axis=1)
        order = np.argsort(bounds[:, :-1], axis=1)  # Nearest cells first, for fewer heap updates.
        unprobed_bound = bounds[:, -1].clip(0) ** 2 - tolerance[:, 0]
        return np.take_along_axis(cells, order, axis=1), unprobed_bound
