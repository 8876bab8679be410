"""The control for `anchored`: the same token network without retrieved examples."""

from typing import ClassVar

import torch
from torch import nn

from vpeg_dist.config.networks import NetworkSettings
from vpeg_dist.families.video.predictors.base import (
    DISPLACEMENT_SCALE,
    PredictorDimensions,
    PredictorInput,
    PredictorOutput,
    compute_last_velocity,
)
from vpeg_dist.families.video.predictors.tokens import TokenPredictor
from vpeg_dist.nn.noise import NoiseStream


class UnguidedPredictor(TokenPredictor):
    """A token predictor in which an MLP over all joints replaces the examples' features."""

    stored_names: ClassVar[dict[str, str]] = {"body_encoder": "read_body"}

    def __init__(self, dimensions: PredictorDimensions, network: NetworkSettings) -> None:
        super().__init__(dimensions, network, basis_count=2)
        self.body_encoder = nn.Sequential(
            nn.Linear(dimensions.joint_count * self.joint_projection.in_features, network.width),
            nn.SiLU(),
            nn.Linear(network.width, dimensions.joint_count * network.width),
        )
        # Samples that are identical at initialization would stay tied under a best-of-N loss.
        nn.init.normal_(self.gate_weights, std=0.01)

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        past = inputs.past
        motion_scale = past.new_full((len(past), 1, 1), DISPLACEMENT_SCALE)
        joint_features = self.compute_joint_features(past, motion_scale)
        tokens = self.joint_projection(joint_features)
        body_features = self.body_encoder(joint_features.flatten(1)).view_as(tokens)
        tokens = tokens + body_features + self.joint_embedding.to(tokens.dtype)
        steps = torch.arange(1, self.dimensions.segment_length + 1, device=past.device)
        extrapolation = (compute_last_velocity(past)[:, :, None] * steps[:, None].sqrt()).flatten(2)
        displacements, logits = self.decode_tokens(
            tokens[:, :, None],
            bases=[motion_scale[:, None], extrapolation[:, :, None]],
            label=inputs.label,
            sample_indices=self.get_sample_indices(sample_count),
            noise=noise,
        )
        return self.build_output(displacements, logits, sample_count)
