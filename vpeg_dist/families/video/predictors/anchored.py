"""The default predictor: each sample is one retrieved example plus a learned correction."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from vpeg_dist.config.networks import NetworkSettings
from vpeg_dist.families.video.predictors.base import (
    DISPLACEMENT_SCALE,
    PredictorDimensions,
    PredictorInput,
    PredictorOutput,
)
from vpeg_dist.families.video.predictors.guidance import align_examples, compute_ridge_anchors
from vpeg_dist.families.video.predictors.tokens import TokenPredictor, compress_outliers
from vpeg_dist.nn.noise import NoiseStream


class AnchoredPredictor(TokenPredictor):
    """A token predictor whose sample n is anchored on example n modulo K.

    A sample's features are the differences of its example from the query and from the other
    examples, in units of the examples' RMS displacement. No weight depends on K. At initialization
    the predictor equals the ridge baseline.
    """

    supports_variable_example_count = True
    stored_names: ClassVar[dict[str, str]] = {
        "anchor_projection": "read_anchor",
        "mean_projection": "read_mean",
        "log_kernel_parameters": "kernel",
    }

    def __init__(self, dimensions: PredictorDimensions, network: NetworkSettings) -> None:
        super().__init__(dimensions, network, basis_count=7 if network.adjust else 3)
        self.example_count = dimensions.example_count
        self.uses_ridge = network.adjust
        offset_size = (1 + network.adjust) * dimensions.trajectory_size
        difference_size = dimensions.context_length * (dimensions.coordinate_count + 1)
        anchor_feature_size = offset_size + difference_size + 2
        self.anchor_projection = nn.Linear(anchor_feature_size, network.width, bias=False)
        self.mean_projection = nn.Linear(dimensions.trajectory_size, network.width, bias=False)
        self.log_kernel_parameters = nn.Parameter(torch.zeros(2)) if network.adjust else None

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        sample_indices = self.get_sample_indices(sample_count)
        with torch.autocast(inputs.past.device.type, enabled=False):
            aligned = align_examples(inputs)
            example_count = aligned.weights.shape[1]
            anchors = compute_ridge_anchors(aligned) if self.uses_ridge else aligned.displacements
            weights = aligned.weights[:, None, None]
            mean_anchor = weights @ anchors
            mean_square = (weights @ aligned.displacements.square()).mean((1, 3), keepdim=True)
            motion_scale = (mean_square + (DISPLACEMENT_SCALE / 10) ** 2).sqrt()
            log_weights = (weights.mT * example_count).log().expand_as(aligned.visible_fraction)

            example_indices = sample_indices % example_count
            sample_anchors = anchors.index_select(2, example_indices)
            differences = aligned.context_differences.index_select(2, example_indices)
            offsets = [sample_anchors - mean_anchor]
            if self.uses_ridge:
                unadjusted = aligned.displacements.index_select(2, example_indices)
                offsets.append(unadjusted - sample_anchors)
            anchor_features = torch.cat(
                [
                    *(offset / motion_scale for offset in offsets),
                    compress_outliers(differences / motion_scale),
                    aligned.difference_mask.index_select(2, example_indices),
                    aligned.visible_fraction.index_select(2, example_indices),
                    log_weights.index_select(2, example_indices),
                ],
                dim=-1,
            )

            bases = [motion_scale, mean_anchor, *offsets]
            if self.log_kernel_parameters is not None:
                similarity = _compute_similarity_weights(
                    (anchors - mean_anchor) / motion_scale,
                    aligned.weights,
                    self.log_kernel_parameters,
                )
                bases.append(similarity[:, None, example_indices] @ anchors - sample_anchors)
                bases += self._build_difference_bases(differences)

        joint_features = self.compute_joint_features(inputs.past, motion_scale[:, 0])
        joint_tokens = self.joint_projection(joint_features) + self.joint_embedding
        tokens = self.anchor_projection(anchor_features)
        query_tokens = self.mean_projection(mean_anchor / motion_scale) + joint_tokens[:, :, None]
        corrections, logits = self.decode_tokens(
            tokens + query_tokens.to(tokens.dtype),
            bases=bases,
            label=inputs.label,
            sample_indices=sample_indices,
            noise=noise,
        )
        return self.build_output(sample_anchors + corrections, logits, sample_count)

    def _build_difference_bases(self, differences: Tensor) -> list[Tensor]:
        """Repeat the pose and last-velocity parts of `differences` [B, J, N, M * D] H times."""
        coordinate_count = self.dimensions.coordinate_count
        parts = (differences[..., :coordinate_count], differences[..., -coordinate_count:])
        return [part.repeat(1, 1, 1, self.dimensions.segment_length) for part in parts]


def _compute_similarity_weights(
    futures: Tensor, example_weights: Tensor, log_kernel_parameters: Tensor
) -> Tensor:
    """Return weights [B, K, K] with which each example averages the others with similar futures.

    That average preserves the example's mode and removes its individual noise, which shrinkage
    towards the mean of all examples cannot do.

    Args:
        futures: [B, J, K, H * D].
        example_weights: [B, K], the weights from the retrieval distances.
        log_kernel_parameters: [2], the logarithms of the kernel's inverse temperature and of the
            exponent on `example_weights`.
    """
    vectors = futures.transpose(1, 2).flatten(2)
    gram = vectors @ vectors.mT
    squared_norms = gram.diagonal(dim1=1, dim2=2)
    squared_distances = (squared_norms[:, :, None] + squared_norms[:, None] - 2 * gram).clamp_min(0)
    inverse_temperature, weight_exponent = log_kernel_parameters.exp()
    log_prior = weight_exponent / 2 * example_weights.log()[:, None]
    bandwidth = squared_distances.mean(2, keepdim=True) + 1e-6
    logits = log_prior - 4 * inverse_temperature * squared_distances / bandwidth
    return (logits - 1e4 * torch.eye(gram.shape[1], device=gram.device)).softmax(2)
