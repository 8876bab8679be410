"""Autoregressive motion prediction: retrieve examples, predict a segment, repeat to the horizon.

Shapes: B windows, M context frames, P samples, H predicted frames, K examples, J joints and
D coordinates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vpeg_dist.config.retrieval import MotionSettings
from vpeg_dist.families.video.inference.codec import scale_chunk_size
from vpeg_dist.families.video.predictors.base import (
    MotionPredictor,
    PredictorInput,
    PredictorOutput,
)
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.retrieval.bank import ExampleBank
from vpeg_dist.retrieval.catalog import Queries, RetrievalResult
from vpeg_dist.retrieval.geometry import compute_coordinate_frame, get_last_known_pose

# Joints times samples in one predictor call: small enough to stay in the CPU cache.
CPU_TOKENS_PER_CHUNK = 8192
# A batch is the rows of one retrieval. These limits bound the memory of its search and examples.
MAX_VALUES_PER_BATCH = 1 << 23
MAX_ROWS_PER_BATCH = 1024


@dataclass(kw_only=True)
class ForecastRequest:
    """B windows to predict from."""

    past: np.ndarray  # [B, any number of frames, J, D], in source pixels.
    noise_keys: np.ndarray  # [B]: selects each window's noise stream.
    labels: Sequence[str | None]
    sources: Sequence[str | None]


class Forecast(NamedTuple):
    """Predicted motion, and the examples retrieved for its first segment."""

    keypoints: np.ndarray  # [B, P, H, J, D], in source pixels.
    examples: RetrievalResult | None


class _QueryIds(NamedTuple):
    """The integer identifiers [B] of each query. Only `class_ids` is used without a bank."""

    class_ids: np.ndarray  # 0 for a class that the predictor was not trained on.
    group_ids: np.ndarray
    source_ids: np.ndarray

    def select_rows(self, indices: np.ndarray) -> _QueryIds:
        """Return the identifiers of the rows at `indices`."""
        return _QueryIds._make(ids[indices] for ids in self)


class _SegmentNoise(NamedTuple):
    """The random values of one segment, drawn for all rows so that batching cannot change them."""

    keys: Tensor  # [rows]: selects each row's stream of predictor noise.
    quantiles: Tensor | None  # [rows, futures]: selects candidates. None keeps every proposal.

    def select_rows(self, rows: slice) -> _SegmentNoise:
        """Return the values of `rows`."""
        quantiles = None if self.quantiles is None else self.quantiles[rows]
        return _SegmentNoise(self.keys[rows], quantiles)


@dataclass(kw_only=True)
class Forecaster:
    """A motion predictor and its example bank. Each row's result is independent of other rows."""

    predictor: MotionPredictor
    bank: ExampleBank | None
    context_length: int
    motion: MotionSettings
    candidate_count: int = 1  # The number of proposals that a segment is sampled from.
    # Sample the first segment from the candidates too, instead of keeping every proposal.
    samples_first_segment: bool = False
    classes: list[str] = field(default_factory=list)  # The predictor's training classes.
    random_examples: bool = False  # Draw examples at random instead of searching.

    @property
    def device(self) -> torch.device:
        """The device of the predictor's parameters, or the CPU if it has none."""
        return next(self.predictor.parameters(), torch.empty(0)).device

    @torch.no_grad()
    def predict_motion(
        self,
        request: ForecastRequest,
        *,
        horizon: int,
        sample_count: int,
        seed: int,
        output: np.ndarray | None = None,
    ) -> Forecast:
        """Predict `sample_count` futures of `horizon` frames for each window of `request`.

        A context shorter than `context_length` is padded with NaN. `seed` determines the noise.
        `output`, if given, is a contiguous float32 array that receives the keypoints.
        """
        window_count, _, *pose_shape = request.past.shape
        context_length = self.context_length
        if output is None:
            output = np.empty((window_count, sample_count, horizon, *pose_shape), np.float32)
        noise = NoiseStream(seed, torch.tensor(request.noise_keys, device=self.device))
        padding = np.full((window_count, context_length, *pose_shape), np.nan, np.float32)
        padded_past = np.concatenate([padding, request.past], axis=1, dtype=np.float32)
        past = padded_past[:, -context_length:]
        query_ids = self._get_query_ids(request)

        keys = noise.split_streams(1).states
        quantiles = None
        if self.samples_first_segment:
            quantiles = self._draw_quantiles(noise, sample_count)
        segment_noise = _SegmentNoise(keys, quantiles)
        proposal_count = self.candidate_count if self.samples_first_segment else sample_count
        example_batches = []
        for rows in self._split_batches(past, window_count, proposal_count):
            segment = self._predict_segment(
                past=past[rows],
                query_ids=query_ids.select_rows(np.arange(rows.start, rows.stop)),
                sample_count=sample_count,
                seed=seed,
                noise=segment_noise.select_rows(rows),
            )
            segment_length = segment.keypoints.shape[2]
            output[rows, :, :segment_length] = segment.keypoints[:, :, :horizon]
            if segment.examples is not None:
                example_batches.append(segment.examples)

        # After the first segment, each sample is a separate query.
        tracks = output.reshape(-1, horizon, *pose_shape, copy=False)
        sample_noise = noise.split_streams(sample_count)
        for start in range(segment_length, horizon, segment_length):
            keys = sample_noise.split_streams(1).states
            quantiles = self._draw_quantiles(noise, sample_count).view(-1, 1)
            for rows in self._split_batches(past, len(tracks), self.candidate_count):
                window_indices = np.arange(rows.start, rows.stop) // sample_count
                predicted = tracks[rows, max(0, start - context_length) : start]
                segment = self._predict_segment(
                    past=np.concatenate([past[window_indices, start:], predicted], axis=1),
                    query_ids=query_ids.select_rows(window_indices),
                    sample_count=1,
                    seed=seed,
                    noise=_SegmentNoise(keys, quantiles).select_rows(rows),
                )
                keypoints = segment.keypoints[:, 0, : horizon - start]
                tracks[rows, start : start + segment_length] = keypoints
        if not example_batches:
            return Forecast(output, None)
        columns = zip(*example_batches, strict=True)
        return Forecast(output, RetrievalResult._make(map(np.concatenate, columns)))

    def _get_chunk_length(self, proposal_count: int, joint_count: int) -> int:
        """Return the number of rows in one predictor call."""
        token_count = scale_chunk_size(CPU_TOKENS_PER_CHUNK, self.device)
        return max(1, token_count // (proposal_count * joint_count))

    def _split_batches(
        self, past: np.ndarray, row_count: int, proposal_count: int
    ) -> Iterator[slice]:
        """Split `row_count` rows, whose poses have the shape of those in `past`, into batches.

        A batch is a whole number of chunks, since a predictor's rounding depends on its chunk.
        """
        batch_length = self._get_chunk_length(proposal_count, past.shape[2])
        if self.bank is not None:  # A search is faster with more queries than a chunk has.
            track_count = self.predictor.example_count + proposal_count
            row_size = track_count * self.bank.catalog.windows.window_length * past[0, 0].size
            max_row_count = min(MAX_ROWS_PER_BATCH, MAX_VALUES_PER_BATCH // row_size)
            batch_length *= max(1, max_row_count // batch_length)
        for start in range(0, row_count, batch_length):
            yield slice(start, min(start + batch_length, row_count))

    def _get_query_ids(self, request: ForecastRequest) -> _QueryIds:
        classes = self.classes
        class_ids = np.array(
            [classes.index(label) + 1 if label in classes else 0 for label in request.labels], int
        )
        if self.bank is None:
            return _QueryIds(class_ids, np.zeros_like(class_ids), np.zeros_like(class_ids))
        return _QueryIds(
            class_ids=class_ids,
            group_ids=self.bank.catalog.get_group_ids(request.labels),
            source_ids=self.bank.catalog.get_source_ids(request.sources),
        )

    def _predict_segment(
        self,
        *,
        past: np.ndarray,
        query_ids: _QueryIds,
        sample_count: int,
        seed: int,
        noise: _SegmentNoise,
    ) -> Forecast:
        """Retrieve examples once, and predict one segment from them.

        Args:
            past: The context frames [B, M, J, D], in source pixels.
            query_ids: The identifiers of each row of `past`.
            sample_count: The number of futures per row.
            seed: The seed of randomly drawn examples.
            noise: The random values of each row. With quantiles, the futures are sampled among
                `candidate_count` proposals; without, `sample_count` proposals are all kept.
        """
        coordinate_frame = compute_coordinate_frame(past, self.motion)
        canonical_past = coordinate_frame.to_canonical(past)
        pose = get_last_known_pose(canonical_past)
        inputs = {"past": canonical_past, "label": query_ids.class_ids}
        examples = self._retrieve_examples(canonical_past, query_ids, seed)
        if examples is not None:
            inputs |= {"examples": examples.windows, "distances": examples.distances}
            pose = _impute_missing_joints(pose, examples.windows[:, :, self.context_length - 1])
        tensors = {name: torch.tensor(array, device=self.device) for name, array in inputs.items()}
        if noise.quantiles is None:
            displacements = self._run_predictor(tensors, sample_count, noise.keys).displacements
        else:
            candidates = self._run_predictor(tensors, self.candidate_count, noise.keys)
            displacements = _select_candidates(candidates, noise.quantiles)
        keypoints = pose[:, None, None] + displacements.cpu().numpy()
        flat_keypoints = keypoints.reshape(len(past), -1, *keypoints.shape[3:])
        source_keypoints = coordinate_frame.to_source(flat_keypoints).reshape(keypoints.shape)
        return Forecast(source_keypoints, examples)

    def _retrieve_examples(
        self, canonical_past: np.ndarray, query_ids: _QueryIds, seed: int
    ) -> RetrievalResult | None:
        if self.bank is None:
            return None
        queries = Queries(canonical_past, query_ids.group_ids, query_ids.source_ids)
        if self.random_examples:
            return self.bank.draw_random_examples(queries, self.predictor.example_count, seed)
        return self.bank.search_examples(queries, self.predictor.example_count)

    def _run_predictor(
        self, tensors: dict[str, Tensor], proposal_count: int, noise_keys: Tensor
    ) -> PredictorOutput:
        """Run the predictor in chunks of rows on `tensors`, the fields of `PredictorInput`."""
        chunk_length = self._get_chunk_length(proposal_count, tensors["past"].shape[2])
        outputs = []
        for start in range(0, len(noise_keys), chunk_length):
            rows = slice(start, start + chunk_length)
            inputs = PredictorInput(**{name: tensor[rows] for name, tensor in tensors.items()})
            outputs.append(self.predictor(inputs, proposal_count, NoiseStream(0, noise_keys[rows])))
        return PredictorOutput(
            displacements=torch.cat([output.displacements for output in outputs]),
            logits=torch.cat([output.logits for output in outputs]),
        )

    def _draw_quantiles(self, window_noise: NoiseStream, sample_count: int) -> Tensor:
        """Draw [B, sample_count] uniform numbers: one from each of equal strata, shuffled."""
        strata = window_noise.draw_uniform(sample_count).argsort(dim=1)
        quantiles = (strata + window_noise.draw_uniform(sample_count)) / sample_count
        if self.predictor.ranks_samples:
            quantiles[:, 0] = 0  # A window's first sample takes the top-ranked candidate.
        return quantiles


def _select_candidates(candidates: PredictorOutput, quantiles: Tensor) -> Tensor:
    """Return the displacements at `quantiles` [B, P] of the softmax of `candidates.logits`."""
    row_count, candidate_count = candidates.logits.shape
    cumulative_probabilities = candidates.logits.softmax(1).cumsum(1)
    indices = torch.searchsorted(cumulative_probabilities, quantiles).clamp(max=candidate_count - 1)
    return candidates.displacements[torch.arange(row_count)[:, None], indices]


def _impute_missing_joints(pose: np.ndarray, example_poses: np.ndarray) -> np.ndarray:
    """Fill the NaN joints of `pose` [B, J, D] from `example_poses` [B, K, J, D].

    Each joint comes from the nearest example that has it, translated onto `pose`.
    """
    if not np.isnan(pose).any():
        return pose
    differences = pose[:, None] - example_poses
    shared_joint_counts = (~np.isnan(differences)).sum(2, keepdims=True).clip(1)
    offsets = np.nansum(differences, 2, keepdims=True) / shared_joint_counts
    imputed_pose = get_last_known_pose((example_poses + offsets)[:, ::-1]).astype(np.float32)
    return np.where(np.isnan(pose), imputed_pose, pose)
