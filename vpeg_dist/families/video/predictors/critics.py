"""The interface of motion critics, and the paper's motion discriminator."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from vpeg_dist.families.video.predictors.base import (
    DISPLACEMENT_SCALE,
    MotionPredictor,
    PredictorDimensions,
    PredictorInput,
    PredictorOutput,
)
from vpeg_dist.nn.losses import compute_discriminator_hinge_loss, compute_generator_hinge_loss
from vpeg_dist.nn.mlp import build_mlp
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.training.task import call_with_frozen_parameters


class MotionCritic(nn.Module):
    """Base class of networks that are trained jointly with a predictor to score its samples."""

    def compute_losses(
        self, *, inputs: PredictorInput, output: PredictorOutput, truth: Tensor, noise: NoiseStream
    ) -> dict[str, Tensor]:
        """Return the critic's loss "discriminator" and the predictor's loss "generator", each [B].

        Args:
            inputs: The predictor's input.
            output: The predictor's output.
            truth: [B, H, J, D], the true displacements, with NaN for missing joints.
            noise: The source of any random draws.
        """
        raise NotImplementedError

    def wrap_predictor(self, predictor: MotionPredictor) -> MotionPredictor:
        """Return the inference-time form of `predictor`. By default the critic is not used."""
        return predictor


class MotionDiscriminator(MotionCritic):
    """The paper's phi_dcm, which scores a future's motion given the context."""

    stored_names: ClassVar[dict[str, str]] = {
        "context_projection": "read_past",
        "future_projection": "read_future",
        "score_head": "score",
    }

    def __init__(self, dimensions: PredictorDimensions, width: int) -> None:
        super().__init__()
        self.context_projection = nn.Linear(dimensions.context_length * dimensions.pose_size, width)
        self.future_projection = nn.Linear(dimensions.segment_length * dimensions.pose_size, width)
        self.score_head = nn.Sequential(nn.SiLU(), build_mlp(width, width, 1))

    def forward(self, past: Tensor, displacements: Tensor, truth: Tensor) -> Tensor:
        """Return scores [B, N] for `displacements` [B, N, H, J, D], given `past`.

        Real and predicted futures are both masked where `truth` is missing. Otherwise the missing
        values alone would distinguish them.
        """
        origin = torch.zeros_like(displacements[:, :, :1])
        velocities = (displacements + 0 * truth[:, None]).diff(dim=2, prepend=origin).nan_to_num()
        past_velocities = past.diff(dim=1, prepend=past[:, :1]) / DISPLACEMENT_SCALE
        context = torch.cat([past[:, -1:], past_velocities[:, 1:]], dim=1).nan_to_num().flatten(1)
        context_features = self.context_projection(context)[:, None]
        future_features = self.future_projection(velocities.flatten(2) / DISPLACEMENT_SCALE)
        return self.score_head(context_features + future_features)[..., 0].float()

    def compute_losses(
        self, *, inputs: PredictorInput, output: PredictorOutput, truth: Tensor, noise: NoiseStream
    ) -> dict[str, Tensor]:
        """Return Eq. 12, which updates only this network, and Eq. 13, only the predictor."""
        futures = torch.cat([truth.nan_to_num()[:, None], output.displacements.detach()], dim=1)
        scores = self(inputs.past, futures, truth)
        fake_scores = call_with_frozen_parameters(self, inputs.past, output.displacements, truth)
        return {
            "discriminator": compute_discriminator_hinge_loss(scores[:, 0], scores[:, 1:]),
            "generator": compute_generator_hinge_loss(fake_scores),
        }
