"""The approximate index, and the tuning of its search parameters to a target recall."""

from collections.abc import Callable
from typing import Any, NamedTuple

import faiss
import numpy as np

from vpeg_dist.retrieval.engines import FlatIndex, Neighbors, split_rows


class _TuningResult(NamedTuple):
    """A parameter setting and its recall. The field order makes `max` compare recall first."""

    recall: float
    probe_count: int
    rerank_factor: float


class ApproximateIndex:
    """Scan quantized codes in the `probe_count` cells nearest to each query.

    For k neighbors, the top `rerank_factor * k` entries are rescored from their full keys.

    Args:
        flat_index: Provides the keys, and rescores the candidates.
        uses_product_quantization: Selects product quantization, which suits keys of low intrinsic
            dimension, instead of RaBitQ (Gao and Long, 2024). RaBitQ stores each key's norm,
            which suits a bank in which the scale of motion varies widely between clips.
    """

    def __init__(self, flat_index: FlatIndex, uses_product_quantization: bool) -> None:
        self.flat_index = flat_index
        self.probe_count = 1
        self.rerank_factor = 1.5
        self.max_rerank_factor = 4 if uses_product_quantization else 16
        keys = flat_index.keys
        self.cell_count = int(len(keys) ** 0.5)
        part_count = keys.shape[1]
        dimension = keys[0].size
        encoding = f"PQ{part_count}x4fsr" if uses_product_quantization else "RaBitQfs"
        gaussian_matrix = np.random.default_rng(0).standard_normal((dimension, dimension))
        self.rotation = None if uses_product_quantization else np.linalg.qr(gaussian_matrix).Q
        index: Any = faiss.index_factory(dimension, f"IVF{self.cell_count},{encoding}")
        self.index = index
        self.index.cp.min_points_per_centroid = 1
        self.index.implem = 10  # One query at a time, so that results do not depend on batching.
        faiss.cvar.distance_compute_blas_threshold = 1
        training_keys = keys[:: max(1, len(keys) // (40 * self.cell_count))] - flat_index.center
        zero_filled = np.nan_to_num(training_keys).reshape(len(training_keys), -1).astype(float)
        eigenvectors = np.linalg.eigh(zero_filled.T @ zero_filled).eigenvectors
        self.principal_axes = eigenvectors[:, -max(1, part_count // 4) :]
        self.index.train(self._to_vectors(training_keys))
        for chunk in split_rows(keys):
            self.index.add(self._to_vectors(chunk - flat_index.center))

    def tune_parameters(self, measure_recall: Callable[[], float], target_recall: float) -> bool:
        """Raise the search parameters until `measure_recall()` is at least `target_recall`.

        Each iteration raises `probe_count` or `rerank_factor`, whichever gives the higher recall,
        or both if neither improves it.

        Returns:
            Whether `target_recall` was attained before either parameter reached its limit.
        """
        recall = measure_recall()
        while (
            recall < target_recall
            and self.probe_count < self.cell_count
            and self.rerank_factor < self.max_rerank_factor
        ):
            probe_count = self.probe_count
            rerank_factor = self.rerank_factor
            next_probe_count = min(self.cell_count, int(1.4 * probe_count) + 1)
            next_rerank_factor = 1.3 * rerank_factor
            best = max(
                self._evaluate_parameters(measure_recall, next_probe_count, rerank_factor),
                self._evaluate_parameters(measure_recall, probe_count, next_rerank_factor),
            )
            if best.recall <= recall:
                best = self._evaluate_parameters(
                    measure_recall, next_probe_count, next_rerank_factor
                )
            recall, self.probe_count, self.rerank_factor = best
        return recall >= target_recall

    def _evaluate_parameters(
        self, measure_recall: Callable[[], float], probe_count: int, rerank_factor: float
    ) -> _TuningResult:
        self.probe_count = probe_count
        self.rerank_factor = rerank_factor
        return _TuningResult(measure_recall(), probe_count, rerank_factor)

    def search_neighbors(self, keys: np.ndarray, costs: np.ndarray, k: int) -> Neighbors:
        """Return the `k` rescored candidates with the lowest scores for each of `keys`."""
        self.index.nprobe = self.probe_count
        faiss.cvar.distance_compute_blas_threshold = 1 << 30
        _, rows = self.index.search(self._to_vectors(keys), int(self.rerank_factor * k))
        scores = np.where(rows < 0, np.inf, self.flat_index.score_rows(keys, costs, rows))
        order = np.argsort(scores, axis=1)[:, :k]
        scores = np.take_along_axis(scores, order, axis=1)
        rows = np.take_along_axis(rows, order, axis=1)
        return Neighbors(scores, rows, scores[:, -1])

    def _to_vectors(self, centered_keys: np.ndarray) -> np.ndarray:
        """Flatten `centered_keys`, and impute unknown parts from the bank's principal axes."""
        observed = centered_keys.reshape(len(centered_keys), -1)
        vectors = np.nan_to_num(observed)
        for _ in range(3 if self.flat_index.is_masked else 0):
            projected = vectors @ self.principal_axes @ self.principal_axes.T
            vectors = np.where(np.isnan(observed), projected, observed)
        if self.rotation is not None:
            vectors = vectors @ self.rotation
        return vectors.astype(np.float32, copy=False)
