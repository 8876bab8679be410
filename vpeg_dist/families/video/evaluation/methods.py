"""The prediction methods that an evaluation compares, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.data.dataset import ClipRecord
from vpeg_dist.families.video.baselines.base import FramePredictor
from vpeg_dist.families.video.evaluation.windows import EvaluationWindow, build_forecast_request
from vpeg_dist.families.video.inference.codec import FrameCodec
from vpeg_dist.families.video.inference.forecast import Forecaster
from vpeg_dist.families.video.inference.frame_sampling import sample_future_frames
from vpeg_dist.families.video.predictors.training_free import (
    ConstantVelocityPredictor,
    CopyPredictor,
)
from vpeg_dist.retrieval.catalog import BankCatalog

if TYPE_CHECKING:
    from vpeg_dist.training.executor import LocalExecutor


@dataclass(kw_only=True)
class PredictionOptions:
    """The options that all methods of one evaluation share."""

    protocol: Protocol
    codec: FrameCodec | None
    sample_count: int
    seed: int
    single_sample: bool = False  # Return one random sample per window instead of all of them.


class PredictionMethod(ABC):
    """A model or baseline under evaluation."""

    forecaster: Forecaster | None = None  # Set for methods that predict motion features.

    @abstractmethod
    def move_to_device(self, device: torch.device) -> None:
        """Move the method's networks to `device`."""

    @abstractmethod
    def predict_windows(
        self, windows: list[EvaluationWindow], options: PredictionOptions
    ) -> Iterator[Any]:
        """Yield the samples [P, H, ...] of each of `windows`.

        Samples are a keypoint array, or a tensor of frames in [0, 1] if `options.protocol` scores
        pixels. P is 1 for a deterministic method.
        """


class ForecastMethod(PredictionMethod):
    """Predict motion features with `forecaster`, and decode them if pixels are scored."""

    forecaster: Forecaster

    def __init__(self, forecaster: Forecaster, *, is_deterministic: bool = False) -> None:
        self.forecaster = forecaster
        self.is_deterministic = is_deterministic

    def move_to_device(self, device: torch.device) -> None:
        self.forecaster.predictor.to(device)

    def predict_windows(
        self, windows: list[EvaluationWindow], options: PredictionOptions
    ) -> Iterator[Any]:
        request = build_forecast_request(windows)
        sample_count = 1 if self.is_deterministic else options.sample_count
        forecast = self.forecaster.predict_motion(
            request, horizon=options.protocol.horizon, sample_count=sample_count, seed=options.seed
        )
        rows = zip(windows, request.noise_keys, forecast.keypoints, strict=True)
        for window, noise_key, samples in rows:
            selected = samples[noise_key % sample_count, None] if options.single_sample else samples
            yield window.decode_motion(selected, options.codec)


class FrameMethod(PredictionMethod):
    """Predict pixels directly with `predictor`."""

    def __init__(self, predictor: FramePredictor) -> None:
        self.predictor = predictor

    def move_to_device(self, device: torch.device) -> None:
        self.predictor.to(device)

    def predict_windows(
        self, windows: list[EvaluationWindow], options: PredictionOptions
    ) -> Iterator[Any]:
        request = build_forecast_request(windows)
        return sample_future_frames(
            self.predictor,
            request.past,
            noise_keys=request.noise_keys,
            horizon=options.protocol.horizon,
            sample_count=1 if options.single_sample else options.sample_count,
            seed=options.seed,
        )


class StaticMethod(PredictionMethod):
    """Repeat `transform_frame(last context frame or pose)` over the whole horizon."""

    def __init__(self, transform_frame: Callable[[np.ndarray], np.ndarray]) -> None:
        self.transform_frame = transform_frame

    def move_to_device(self, device: torch.device) -> None:
        """Do nothing: a static method has no network."""

    def predict_windows(
        self, windows: list[EvaluationWindow], options: PredictionOptions
    ) -> Iterator[Any]:
        for window in windows:
            frame = self.transform_frame(window.last_frame)
            samples = np.broadcast_to(frame, window.target.shape)[None]
            yield torch.tensor(samples) / 255 if options.protocol.scores_pixels else samples


def _keep_frame(frame: np.ndarray) -> np.ndarray:
    return frame


def _to_blank_frame(frame: np.ndarray) -> np.ndarray:
    """Return a black image for a uint8 `frame`, or a pose collapsed to its centroid."""
    if frame.dtype == np.uint8:
        return np.zeros_like(frame)
    return frame * 0 + np.nanmean(frame, axis=0)


STATIC_METHODS: dict[str, PredictionMethod] = {
    "frozen": StaticMethod(_keep_frame),
    "blank": StaticMethod(_to_blank_frame),
}


def get_baseline_segment_length(
    records: list[ClipRecord], protocol: Protocol, test_classes: Collection[str]
) -> int:
    """Return the longest future, up to the horizon, that `records` have in every test class.

    A longer one would leave a class without windows, and its clips would search other classes.
    """
    max_lengths: dict[str, int] = {}
    for record in records:
        max_lengths[record.label] = max(record.length, max_lengths.get(record.label, 0))
    window_length = min(
        (length for label, length in max_lengths.items() if label in test_classes),
        default=max(max_lengths.values(), default=0),
    )
    return max(1, min(protocol.horizon, window_length - protocol.context))


def build_baseline_methods(
    executor: LocalExecutor,
    catalog: BankCatalog,
    protocol: Protocol,
    sample_count: int,
    test_classes: Collection[str] = (),
) -> dict[str, PredictionMethod]:
    """Return the training-free methods, by name.

    Args:
        executor: Opens the baselines' bank.
        catalog: The model's bank. Its clips are split again into windows of `protocol`.
        protocol: The evaluation protocol.
        sample_count: The number of samples per window.
        test_classes: The classes that will be scored.
    """
    segment_length = get_baseline_segment_length(
        catalog.records, protocol, test_classes if catalog.examples.same_class else ()
    )
    bank = executor.open_bank(
        replace(catalog, context_length=protocol.context, segment_length=segment_length)
    )
    constant_velocity = Forecaster(
        predictor=ConstantVelocityPredictor(protocol.horizon),
        bank=None,
        context_length=protocol.context,
        motion=catalog.motion,
    )
    copy = Forecaster(
        predictor=CopyPredictor(sample_count),
        bank=bank,
        context_length=protocol.context,
        motion=catalog.motion,
        candidate_count=sample_count,
    )
    return {
        **STATIC_METHODS,
        "constant_velocity": ForecastMethod(constant_velocity, is_deterministic=True),
        "copy": ForecastMethod(copy),
        "ridge": ForecastMethod(replace(copy, predictor=CopyPredictor(sample_count, ridge=True))),
        "random": ForecastMethod(replace(copy, random_examples=True)),
    }
