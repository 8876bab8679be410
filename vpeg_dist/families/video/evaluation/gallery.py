"""Images that compare the ground truth with a method's nearest examples and samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpeg_dist.data.dataset import ClipRecord, Dataset
from vpeg_dist.families.video.evaluation.images import (
    CaptionedClip,
    draw_skeletons,
    save_animation,
    save_filmstrip,
    save_trajectories,
)
from vpeg_dist.families.video.evaluation.methods import PredictionMethod
from vpeg_dist.families.video.evaluation.scoring import VideoEvaluator
from vpeg_dist.families.video.evaluation.windows import (
    EvaluationWindow,
    build_forecast_request,
    get_array_name,
)
from vpeg_dist.families.video.inference.codec import to_uint8_frames
from vpeg_dist.families.video.inference.forecast import Forecaster
from vpeg_dist.retrieval.geometry import compute_coordinate_frame

WINDOW_COUNT = 4
FILMSTRIP_EXAMPLE_COUNT = 2
FILMSTRIP_EXTRA_SAMPLE_COUNT = 2  # Shown in addition to the best sample.
TRAJECTORY_EXAMPLE_COUNT = 5


def save_gallery(
    directory: Path,
    evaluator: VideoEvaluator,
    method_name: str,
    dataset: Dataset,
    records: list[ClipRecord],
) -> None:
    """Save filmstrips, an animation and a trajectory plot of one method.

    Args:
        directory: The output directory.
        evaluator: Holds the method and the protocol.
        method_name: The key of the method in `evaluator.methods`.
        dataset: The dataset that holds `records`.
        records: The test clips to select windows from.
    """
    directory.mkdir(parents=True, exist_ok=True)
    method = evaluator.methods[method_name]
    context_length = evaluator.protocol.context
    renderer = _GalleryRenderer(evaluator, method, dataset)
    windows = _select_windows(evaluator, dataset, records)
    grid = [renderer.render_clips(window) for window in windows]
    for number, clips in enumerate(grid, 1):
        save_filmstrip(directory / f"filmstrip-{number}.png", clips, context_length)
    save_animation(directory / "predictions.gif", grid, context_length)
    if method.forecaster is not None:
        panels = [renderer.compute_trajectories(method.forecaster, window) for window in windows]
        save_trajectories(directory / "trajectories.png", panels)


def _select_windows(
    evaluator: VideoEvaluator, dataset: Dataset, records: list[ClipRecord]
) -> list[EvaluationWindow]:
    """Select the middle window of evenly spaced `records`, independently of any score."""
    selected_windows = []
    for record_indices in np.array_split(np.arange(len(records)), WINDOW_COUNT):
        for index in record_indices:
            if windows := list(evaluator.iterate_windows([dataset.read_clip(records[index])])):
                selected_windows.append(windows[len(windows) // 2])
                break
    return selected_windows


class _Example(NamedTuple):
    """A retrieved example, over the frames of one protocol window."""

    record: ClipRecord
    frame_indices: np.ndarray | None  # [T], in its clip. None if it is mirrored or resampled.
    keypoints: np.ndarray  # [T, J, 2], aligned to the query.


@dataclass
class _GalleryRenderer:
    """Compute the clips and trajectories that the gallery shows for `method`."""

    evaluator: VideoEvaluator
    method: PredictionMethod
    dataset: Dataset

    def render_clips(self, window: EvaluationWindow) -> list[CaptionedClip]:
        """Return the ground truth of `window`, its nearest examples and several samples."""
        protocol = self.evaluator.protocol
        [samples] = self.evaluator.predict_windows(self.method, [window])
        [scores] = self.evaluator.score_predictions([samples], [window])
        best_index = int(scores.winner[0])
        other_indices = [index for index in range(len(samples)) if index != best_index]
        sample_indices = [best_index, *other_indices[:FILMSTRIP_EXTRA_SAMPLE_COUNT]]
        examples = self._retrieve_examples(window, FILMSTRIP_EXAMPLE_COUNT)
        captions = [
            "truth",
            *(f"example {rank + 1}" for rank in range(len(examples))),
            f"best of {len(samples)}",
            *("another sample" for _ in sample_indices[1:]),
        ]
        array = window.clip.arrays[get_array_name(protocol)]
        ground_truth = array[window.start : window.start + protocol.window_length]
        futures = samples[sample_indices]
        if protocol.scores_pixels:
            futures = to_uint8_frames(futures)
        clips = np.stack(
            [
                ground_truth,
                *(self._render_example(example, window) for example in examples),
                *(np.concatenate([ground_truth[: protocol.context], future]) for future in futures),
            ]
        )
        if not protocol.scores_pixels:
            clips = draw_skeletons(clips, self.dataset.skeleton.bones)
        return [
            CaptionedClip(caption, frames) for caption, frames in zip(captions, clips, strict=True)
        ]

    def compute_trajectories(
        self, forecaster: Forecaster, window: EvaluationWindow
    ) -> dict[str, np.ndarray]:
        """Return the trajectories [N, T] of the samples, examples and ground truth of `window`.

        They follow the coordinate whose ground truth varies most, as in the paper's Fig. 3 and 9.
        """
        codec = self.evaluator.codec
        future = window.target if codec is None else codec.encode_frames(window.target)
        ground_truth = np.concatenate([window.past, future])
        forecast = forecaster.predict_motion(
            build_forecast_request([window]),
            horizon=len(future),
            sample_count=self.evaluator.sample_count,
            seed=self.evaluator.seed,
        )
        examples = self._retrieve_examples(window, TRAJECTORY_EXAMPLE_COUNT)
        tracks_by_name = {
            "samples": [np.concatenate([window.past, sample]) for sample in forecast.keypoints[0]],
            "examples": [example.keypoints for example in examples],
            "truth": [ground_truth],
        }
        coordinate_index = np.ma.masked_invalid(ground_truth).std(0).filled(0).argmax()
        return {
            name: np.reshape(tracks, (len(tracks), len(ground_truth), -1))[..., coordinate_index]
            for name, tracks in tracks_by_name.items()
            if tracks
        }

    def _retrieve_examples(self, window: EvaluationWindow, max_count: int) -> list[_Example]:
        """Return the first `max_count` examples of `window`, or none if the method has no bank."""
        forecaster = self.method.forecaster
        if forecaster is None or forecaster.bank is None:
            return []
        forecast = forecaster.predict_motion(
            build_forecast_request([window]), horizon=1, sample_count=1, seed=self.evaluator.seed
        )
        assert forecast.examples is not None
        entries = forecast.examples.entries[0, :max_count].tolist()
        return [self._read_example(forecaster, entry, window) for entry in entries]

    def _read_example(
        self, forecaster: Forecaster, entry: int, window: EvaluationWindow
    ) -> _Example:
        """Read `entry` from the bank of `forecaster`, and align its motion to `window`."""
        assert forecaster.bank is not None
        catalog = forecaster.bank.catalog
        protocol = self.evaluator.protocol
        location = catalog.windows.locate_windows(np.array(entry))
        clip_index = int(location.clip)
        variant = int(location.variant)
        record = catalog.records[clip_index]
        start = int(location.start) + catalog.context_length - protocol.context
        frame_indices = np.arange(start, start + protocol.window_length).clip(0, record.length - 1)
        track = catalog.read_tracks(clip_index)[variant][frame_indices]
        example_frame = compute_coordinate_frame(track[: len(window.past)], forecaster.motion)
        query_frame = compute_coordinate_frame(window.past, forecaster.motion)
        return _Example(
            record=record,
            frame_indices=None if variant else frame_indices,
            keypoints=query_frame.to_source(example_frame.to_canonical(track)),
        )

    def _render_example(self, example: _Example, window: EvaluationWindow) -> np.ndarray:
        """Return the frames of `example` if the dataset has them, or else its aligned motion."""
        if not self.evaluator.protocol.scores_pixels:
            return window.decode_motion(example.keypoints, self.evaluator.codec)
        if example.frame_indices is not None:
            for record in self.dataset.records:
                if record.identity == example.record.identity:
                    return self.dataset.read_clip(record).arrays["frames"][example.frame_indices]
        return to_uint8_frames(window.decode_motion(example.keypoints, self.evaluator.codec))
