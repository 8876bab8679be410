"""The base class and the output types of trained video models."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vpeg_dist.config.protocols import DEFAULT_SAMPLE_COUNT
from vpeg_dist.families.input_validation import validate_served_count
from vpeg_dist.families.model import ServingSignature, TrainedModel
from vpeg_dist.families.video.inference.examples import RetrievedExamples
from vpeg_dist.families.video.inference.request_validation import (
    ClipNames,
    validate_clips,
    validate_sampling_arguments,
)

MAX_SERVED_FRAME_COUNT = 1_000_000
MAX_SERVED_VALUE_COUNT = 250_000_000


@dataclass
class Prediction:
    """The output of `VideoModel.predict` for B clips.

    `keypoints` and `examples` are None for a baseline that predicts pixels directly.
    """

    frames: np.ndarray | None  # uint8 [B, samples, horizon, H, W, C]; None for keypoint input.
    keypoints: np.ndarray | None  # float32 [B, samples, horizon, J, 2], in source pixels.
    examples: RetrievedExamples | None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that are set, by name. Fields of `examples` get `example_` prefixed."""
        arrays = {"frames": self.frames, "keypoints": self.keypoints}
        if self.examples is not None:
            arrays |= {f"example_{name}": array for name, array in vars(self.examples).items()}
        return {name: array for name, array in arrays.items() if array is not None}


@dataclass(kw_only=True)
class PredictionRequest:
    """The arguments of `VideoModel.predict`. A model validates `labels` and `sources` itself."""

    inputs: np.ndarray  # The frames or poses as given [B, M or more, ...].
    clips: np.ndarray  # The context frames of `inputs` [B, M, ...].
    horizon: int
    sample_count: int
    seed: int
    labels: ClipNames
    sources: ClipNames


class VideoModel(TrainedModel):
    """A model that predicts future frames or keypoints, as returned by `vpeg_dist.load`."""

    def predict(
        self,
        frames: np.ndarray | None = None,
        keypoints: np.ndarray | None = None,
        *,
        horizon: int | None = None,
        samples: int = DEFAULT_SAMPLE_COUNT,
        seed: int = 0,
        labels: ClipNames = None,
        sources: ClipNames = None,
    ) -> Prediction:
        """Predict futures from either `frames` or `keypoints`, whichever the model was trained on.

        Frames that precede the model's context are ignored.

        Args:
            frames: uint8 [B, M, H, W, C].
            keypoints: [B, M, J, 2] in source pixels, with NaN for a missing joint. A placeholder
                such as (0, 0) counts as NaN, and is detected in all frames, as in an import.
            horizon: The number of frames to predict. The default is the training protocol's.
            samples: The number of futures per clip.
            seed: The seed of the sampling noise.
            labels: The bank class that retrieval is restricted to, for all clips or per clip.
            sources: The bank source that retrieval excludes, for all clips or per clip.
        """
        request = self._build_request(
            {"frames": frames, "keypoints": keypoints},
            horizon=horizon,
            samples=samples,
            seed=seed,
            labels=labels,
            sources=sources,
        )
        return self._predict_clips(request)

    def _build_request(
        self,
        arrays: dict[str, Any],
        *,
        horizon: int | None = None,
        samples: int = DEFAULT_SAMPLE_COUNT,
        seed: int = 0,
        labels: ClipNames = None,
        sources: ClipNames = None,
    ) -> PredictionRequest:
        """Validate the arguments of `predict`, whose input `arrays` are given by name."""
        protocol = self.settings.resolved_protocol
        clips = validate_clips(
            arrays,
            input_name=self.input_name,
            context_length=protocol.context,
            input_shape=self.card.input_shape,
        )
        horizon = protocol.horizon if horizon is None else horizon
        validate_sampling_arguments(clips, horizon=horizon, sample_count=samples, seed=seed)
        return PredictionRequest(
            inputs=clips,
            clips=clips[:, -protocol.context :],
            horizon=int(horizon),
            sample_count=int(samples),
            seed=seed,
            labels=labels,
            sources=sources,
        )

    def _validate_served_work(self, request: PredictionRequest) -> None:
        """Raise `VpegError` if `request` exceeds a limit of a served request."""
        frame_count = len(request.clips) * request.sample_count * request.horizon
        validate_served_count(
            "predicted frames (clips x samples x horizon)", frame_count, MAX_SERVED_FRAME_COUNT
        )
        value_count = request.clips.size + frame_count * request.clips[0, 0].size
        validate_served_count(
            "values in its context and predicted frames", value_count, MAX_SERVED_VALUE_COUNT
        )

    def _predict_clips(self, request: PredictionRequest) -> Prediction:
        """Compute the prediction for `request`."""
        raise NotImplementedError

    def get_signature(self) -> ServingSignature:
        shape = self.card.input_shape
        return ServingSignature(
            inputs={self.input_name: [-1, -1, *shape]},
            outputs={self.input_name: [-1, -1, -1, *shape]},
            parameters={
                "horizon": self.settings.resolved_protocol.horizon,
                "samples": DEFAULT_SAMPLE_COUNT,
                "seed": 0,
                "label": "",
            },
        )

    def serve_request(
        self, arrays: dict[str, np.ndarray], **parameters: Any
    ) -> dict[str, np.ndarray]:
        label = parameters.pop("label", None) or None
        inputs = {name: arrays.get(name) for name in ("frames", "keypoints")}
        request = self._build_request(inputs, labels=label, **parameters)
        self._validate_served_work(request)
        outputs = self._predict_clips(request).to_arrays()
        return {name: array for name, array in outputs.items() if not name.startswith("example_")}
