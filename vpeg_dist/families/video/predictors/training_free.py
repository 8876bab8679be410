"""Baseline predictors without weights. They use the same bank and retrieval key as the model."""

import torch

from vpeg_dist.families.video.predictors.base import (
    MotionPredictor,
    PredictorInput,
    PredictorOutput,
    compute_last_velocity,
    to_trajectories,
)
from vpeg_dist.families.video.predictors.guidance import align_examples, compute_ridge_anchors
from vpeg_dist.nn.masks import get_visibility_mask
from vpeg_dist.nn.noise import NoiseStream

MIN_COPY_EXAMPLE_COUNT = 40


class ConstantVelocityPredictor(MotionPredictor):
    """Extrapolate each joint's last velocity, or zero if it is missing, over `segment_length`."""

    def __init__(self, segment_length: int) -> None:
        super().__init__()
        self.segment_length = segment_length

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        past = inputs.past
        velocity = compute_last_velocity(past)
        steps = torch.arange(1, self.segment_length + 1, device=past.device)[:, None, None]
        displacements = (velocity[:, None] * steps)[:, None].expand(-1, sample_count, -1, -1, -1)
        return PredictorOutput(displacements, past.new_zeros(len(past), sample_count))


class PlainCopyPredictor(MotionPredictor):
    """Copy each example's displacements without imputation: a missing joint has zero velocity."""

    def __init__(self, sample_count: int) -> None:
        super().__init__()
        self.example_count = sample_count

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        assert inputs.examples is not None
        tracks = inputs.examples[:, :sample_count, inputs.past.shape[1] - 1 :]
        displacements = tracks.diff(dim=2).nan_to_num().cumsum(dim=2)
        return PredictorOutput(displacements, displacements.new_zeros(displacements.shape[:2]))


class CopyPredictor(MotionPredictor):
    """Copy each example's imputed displacements, adjusted by ridge regression if `ridge`."""

    def __init__(self, sample_count: int, ridge: bool = False) -> None:
        super().__init__()
        self.uses_ridge = ridge
        # Examples beyond `sample_count` contribute to the imputation and to the regression.
        self.example_count = max(sample_count, MIN_COPY_EXAMPLE_COUNT)

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        aligned = align_examples(inputs)
        anchors = compute_ridge_anchors(aligned) if self.uses_ridge else aligned.displacements
        displacements = to_trajectories(anchors[:, :, :sample_count], inputs.past.shape[-1])
        return PredictorOutput(displacements, displacements.new_zeros(displacements.shape[:2]))


class MedoidRankedPredictor(MotionPredictor):
    """Sort the samples of `predictor` by their mean distance to the others, without a critic."""

    ranks_samples = True

    def __init__(self, predictor: MotionPredictor) -> None:
        super().__init__()
        self.predictor = predictor
        self.example_count = predictor.example_count

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        displacements, logits, _ = self.predictor(inputs, sample_count, noise)
        mask = get_visibility_mask(inputs.past[:, None, -1:])
        points = (displacements * mask).flatten(2, 3).transpose(1, 2)
        order = torch.cdist(points, points).sum((1, 3)).argsort(dim=1)
        return PredictorOutput(
            displacements.take_along_dim(order[..., None, None, None], 1), logits.gather(1, order)
        )
