"""A trained baseline that predicts pixels directly."""

from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from vpeg_dist.families.video.baselines.base import FramePredictor
from vpeg_dist.families.video.inference.frame_sampling import predict_uint8_frames
from vpeg_dist.families.video.inference.model import Prediction, PredictionRequest, VideoModel
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.utils.errors import VpegError


@dataclass
class PixelVideoModel(VideoModel):
    """A frame predictor without motion features or a bank. It ignores `labels` and `sources`."""

    def __post_init__(self) -> None:
        predictor_class = PREDICTORS.get_entry(self.settings.predictor).load_class()
        self.predictor: FramePredictor = predictor_class(
            self.card.input_shape, self.settings.network, self.settings.pixels
        )

    def get_networks(self) -> dict[str, nn.Module]:
        return {"predictor": self.predictor}

    def with_examples(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `VpegError`, since the model has no bank to replace."""
        raise VpegError(f"The predictor '{self.settings.predictor}' uses no examples.")

    def _predict_clips(self, request: PredictionRequest) -> Prediction:
        frames = predict_uint8_frames(
            self.predictor,
            request.clips,
            horizon=request.horizon,
            sample_count=request.sample_count,
            seed=request.seed,
        )
        return Prediction(frames=frames, keypoints=None, examples=None)
