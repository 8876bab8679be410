"""Scoring of several prediction methods on the same windows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import torch

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.data.clip import Clip
from vpeg_dist.families.video.evaluation.methods import PredictionMethod, PredictionOptions
from vpeg_dist.families.video.evaluation.metrics import (
    WindowScores,
    compute_keypoint_scores,
    compute_pixel_scores,
)
from vpeg_dist.families.video.evaluation.windows import EvaluationWindow, extract_windows
from vpeg_dist.families.video.inference.codec import FrameCodec
from vpeg_dist.utils.errors import require

WINDOWS_PER_BATCH = 64
# A validation metric, present only if the limit excludes windows of a validation clip.
WINDOW_LIMIT_METRIC = "max_clip_windows"


def iterate_batches(windows: Iterable[EvaluationWindow]) -> Iterator[list[EvaluationWindow]]:
    """Yield `windows` in batches of up to `WINDOWS_PER_BATCH`."""
    return map(list, batched(windows, WINDOWS_PER_BATCH, strict=False))


@dataclass
class ScoreTable:
    """The scores of every method on the same windows."""

    protocol: Protocol
    sources: list[str] = field(default_factory=list, kw_only=True)  # One per window.
    labels: list[str] = field(default_factory=list, kw_only=True)  # One per window.
    # Each method's scores, in consecutive batches of windows.
    method_scores: dict[str, list[WindowScores]] = field(default_factory=dict, kw_only=True)

    def append_table(self, other: ScoreTable) -> None:
        """Append the windows of `other`."""
        self.sources += other.sources
        self.labels += other.labels
        for method_name, batches in other.method_scores.items():
            self.method_scores.setdefault(method_name, []).extend(batches)

    def get_scores(self, method_name: str) -> WindowScores:
        """Return the scores of `method_name` on all windows."""
        columns = zip(*self.method_scores[method_name], strict=True)
        return WindowScores._make(map(np.concatenate, columns))

    def compute_metrics(self) -> dict[str, float]:
        """Return means over all windows, under keys such as `copy/psnr_best`."""
        metrics = {}
        for method_name in self.method_scores:
            scores = self.get_scores(method_name)
            require(
                np.isfinite(scores.mean).all(),
                f"The method '{method_name}' predicted non-finite values.",
            )
            for metric, column in self.protocol.score_columns.items():
                metrics[f"{method_name}/{metric}"] = float(getattr(scores, column).mean())
            first_sample_score = float(scores.by_samples[:, 0].mean())
            metrics[f"{method_name}/{self.protocol.metric}_first"] = first_sample_score
        return metrics

    def compute_curves(self, column: str) -> dict[str, list[float]]:
        """Return each method's mean of `column`, such as `by_step`, ignoring non-finite values."""
        curves = {}
        for method_name in self.method_scores:
            values = np.ma.masked_invalid(getattr(self.get_scores(method_name), column))
            curves[method_name] = values.mean(axis=0).tolist()
        return curves


@dataclass(kw_only=True)
class VideoEvaluator:
    """Evaluate `methods` under `protocol`."""

    protocol: Protocol
    methods: dict[str, PredictionMethod]
    codec: FrameCodec | None
    sample_count: int
    seed: int

    def move_to_device(self, device: torch.device) -> None:
        """Move the networks of all methods and of the codec to `device`."""
        for method in self.methods.values():
            method.move_to_device(device)
        if self.codec is not None:
            self.codec.disentangler.to(device)

    def iterate_windows(self, clips: Iterable[Clip]) -> Iterator[EvaluationWindow]:
        """Yield each window of `clips` that the protocol scores."""
        return extract_windows(clips, self.protocol, self.codec)

    def score_clips(self, clips: Iterable[Clip]) -> ScoreTable:
        """Score every method on `clips`. Scores do not depend on how the clips are partitioned."""
        return self.score_windows(self.iterate_windows(clips))

    def score_windows(self, all_windows: Iterable[EvaluationWindow]) -> ScoreTable:
        """Score every method on `all_windows`."""
        table = ScoreTable(self.protocol)
        for windows in iterate_batches(all_windows):
            batch_table = ScoreTable(
                self.protocol,
                sources=[window.clip.source for window in windows],
                labels=[window.clip.label for window in windows],
                method_scores={
                    name: self.score_predictions(self.predict_windows(method, windows), windows)
                    for name, method in self.methods.items()
                },
            )
            table.append_table(batch_table)
        return table

    def predict_windows(
        self, method: PredictionMethod, windows: list[EvaluationWindow], single_sample: bool = False
    ) -> Iterator[Any]:
        """Yield the samples of `method` for each of `windows`: one, if `single_sample` is set."""
        options = PredictionOptions(
            protocol=self.protocol,
            codec=self.codec,
            sample_count=self.sample_count,
            seed=self.seed,
            single_sample=single_sample,
        )
        return method.predict_windows(windows, options)

    def score_predictions(
        self, predictions: Iterable[Any], windows: list[EvaluationWindow]
    ) -> list[WindowScores]:
        """Score `predictions`, the output of `predict_windows`, against `windows`."""
        if not self.protocol.scores_pixels:
            targets = np.stack([window.target for window in windows])
            last_poses = np.stack([window.last_frame for window in windows])
            return [compute_keypoint_scores(np.stack(list(predictions)), targets, last_poses)]
        return [
            compute_pixel_scores(
                samples=samples[None],
                target=torch.tensor(window.target, device=samples.device)[None] / 255,
                scored_steps=self.protocol.scored_steps,
                with_ssim=self.protocol.reports_ssim,
            )
            for samples, window in zip(predictions, windows, strict=True)
        ]
