"""Alignment of retrieved examples with their query, and their adjustment by ridge regression.

Nothing here has trainable parameters.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vpeg_dist.families.video.predictors.base import (
    PredictorInput,
    compute_context_displacements,
    get_last_visible_pose,
    to_joint_vectors,
)
from vpeg_dist.nn.masks import get_visibility_mask

MOTION_WEIGHT = 2.5  # Regression weight of a one-frame displacement, relative to the pose.
CORRECTION_DECAY = 0.7  # Fraction of a correction that propagates back by one missing frame.
RIDGE_PENALTY = 6.0  # In units of the mean weighted variance of the context differences.


class AlignedExamples(NamedTuple):
    """K examples relative to their query, with one vector per joint.

    Attributes:
        displacements: [B, J, K, H * D], with missing values imputed.
        context_differences: [B, J, K, M * D], example minus query: first the pose, then the
            context displacements. Missing differences are zero.
        difference_mask: [B, J, K, M], 1 where a context difference is known.
        visible_fraction: [B, J, K, 1], the fraction of future steps that were not imputed.
        weights: [B, K], inverse squared retrieval distances, normalized to sum to 1.
    """

    displacements: Tensor
    context_differences: Tensor
    difference_mask: Tensor
    visible_fraction: Tensor
    weights: Tensor


def align_examples(inputs: PredictorInput) -> AlignedExamples:
    """Express `inputs.examples` relative to the queries `inputs.past`."""
    assert inputs.examples is not None and inputs.distances is not None
    context_length = inputs.past.shape[1]
    inverse_distances = (inputs.distances.square() + 1e-4).reciprocal()
    weights = inverse_distances / inverse_distances.sum(1, keepdim=True)
    example_past = inputs.examples[:, :, :context_length]
    example_future = inputs.examples[:, :, context_length:]
    query_past = inputs.past[:, None]

    # A joint that is missing from an example's last context frame takes the query's position,
    # shifted by the mean offset between the two poses.
    start_pose = example_past[:, :, -1:]
    query_pose = get_last_visible_pose(query_past)[:, :, None]
    shifted_query_pose = query_pose + (start_pose - query_pose).nanmean(3, keepdim=True)
    start_pose = torch.where(start_pose.isnan(), shifted_query_pose, start_pose)
    displacements, visible_fraction = _impute_displacements(
        start_pose, example_future, weights.square()
    )

    differences = _compute_context_differences(example_past, query_past)
    return AlignedExamples(
        displacements=_to_joint_major(to_joint_vectors(displacements)),
        context_differences=_to_joint_major(to_joint_vectors(differences.nan_to_num())),
        difference_mask=_to_joint_major(to_joint_vectors(get_visibility_mask(differences))),
        visible_fraction=_to_joint_major(visible_fraction),
        weights=weights,
    )


def _to_joint_major(values: Tensor) -> Tensor:
    """Convert `values` [B, K, J, F] to a contiguous [B, J, K, F]."""
    return values.transpose(1, 2).contiguous()


def _compute_context_differences(example_past: Tensor, query_past: Tensor) -> Tensor:
    """Return `example_past` [B, K, M, J, D] minus `query_past` [B, 1, M, J, D] as features.

    Along axis 2 the result holds the difference in the last pose, then the M - 1 weighted
    differences in context displacement.
    """
    lags = torch.arange(query_past.shape[2] - 1, 0, -1, device=query_past.device)[:, None, None]
    motion = compute_context_displacements(example_past) - compute_context_displacements(query_past)
    motion = motion * (MOTION_WEIGHT * lags**-0.66)
    pose = (example_past - query_past)[:, :, -1:]
    if pose.shape[-2] > 2:  # Center both poses on the joints that are visible in both.
        pose = pose - pose.nanmean(-2, keepdim=True)
    return torch.cat([pose, motion], dim=2)


def _impute_displacements(
    start_pose: Tensor, future: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the displacements of `future` from `start_pose`, imputing missing joints.

    While a joint is missing from an example, it moves with the weighted mean velocity of the
    examples in which it is visible, and is corrected towards its next visible position.

    Args:
        start_pose: [B, K, 1, J, D].
        future: [B, K, H, J, D].
        weights: [B, K], the weight of each example in the mean velocity.

    Returns:
        The displacements [B, K, H, J, D], and the fraction of known velocities [B, K, J, 1].
    """
    velocities = future.diff(dim=2, prepend=start_pose)
    velocity_mask = 1 - velocities.isnan().float()
    velocities = velocities.nan_to_num()
    total_weight = torch.einsum("bk,bk...->b...", weights, velocity_mask).clamp_min(1e-30)
    mean_velocity = torch.einsum("bk,bk...->b...", weights, velocities) / total_weight
    estimates = torch.addcmul(velocities, 1 - velocity_mask, mean_velocity[:, None]).cumsum(dim=2)

    residuals = (future - start_pose - estimates).movedim(2, 0).contiguous()
    residual_mask = 1 - residuals.isnan().float()
    residuals = residuals.nan_to_num()
    for step in range(1, len(residuals)):
        residuals[step].addcmul_(1 - residual_mask[step], residuals[step - 1])
    for step in reversed(range(len(residuals) - 1)):
        residuals[step].lerp_(residuals[step + 1], CORRECTION_DECAY * (1 - residual_mask[step]))
    return estimates + residuals.movedim(0, 2), velocity_mask[..., :1].mean(2)


def apply_ridge_adjustment(
    *, differences: Tensor, displacements: Tensor, weights: Tensor, penalty: Tensor | float
) -> Tensor:
    """Estimate each example's displacements [..., K, Y] as if its context equaled the query's.

    A weighted ridge regression of `displacements` on `differences` gives the coefficients that
    extrapolate each example to a difference of zero. It is solved in the dual form, whose linear
    system is K by K.

    Args:
        differences: [..., K, F], each example's context minus the query's.
        displacements: [..., K, Y].
        weights: [..., K], which sum to 1.
        penalty: The ridge penalty, in units of the mean weighted variance of `differences`.
    """
    sqrt_weights = weights.sqrt()[..., None]
    centered = (differences - weights[..., None, :] @ differences) * sqrt_weights
    ridge = penalty * centered.square().sum((-2, -1), keepdim=True) / differences.shape[-1] + 1e-8
    identity = torch.eye(differences.shape[-2], device=differences.device)
    regularized_gram = centered @ centered.mT + ridge * identity
    influence = torch.linalg.solve_ex(regularized_gram, centered @ differences.mT).result
    centered_displacements = displacements - weights[..., None, :] @ displacements
    return displacements - (influence * sqrt_weights).mT @ centered_displacements


def compute_ridge_anchors(aligned: AlignedExamples) -> Tensor:
    """Adjust the examples in `aligned` by one regression over all joints: [B, J, K, H * D]."""
    joint_count = aligned.displacements.shape[1]
    adjusted = apply_ridge_adjustment(
        differences=aligned.context_differences.transpose(1, 2).flatten(2),
        displacements=aligned.displacements.transpose(1, 2).flatten(2),
        weights=aligned.weights,
        penalty=RIDGE_PENALTY,
    )
    return adjusted.unflatten(2, (joint_count, -1)).transpose(1, 2)
