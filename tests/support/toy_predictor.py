"""A complete predictor in one module: it scales the last velocity by learned gains."""

import torch
from torch import nn

from vpeg_dist.families.video.predictor_registry import PREDICTORS, PredictorSpec
from vpeg_dist.families.video.predictors.base import (
    MotionPredictor,
    PredictorOutput,
    compute_last_velocity,
)


class VelocityGainPredictor(MotionPredictor):
    def __init__(self, dimensions, network):
        super().__init__()
        self.gains = nn.Parameter(torch.zeros(dimensions.segment_length, 1, 1))

    def forward(self, inputs, sample_count, noise):
        gains = self.gains * (1 + 0.5 * noise.draw_normal(sample_count, 1, 1, 1))
        displacements = gains * compute_last_velocity(inputs.past)[:, None, None]
        return PredictorOutput(displacements, displacements.new_zeros(displacements.shape[:2]))


PREDICTORS.add_entry("velocity_gain", PredictorSpec(VelocityGainPredictor))
