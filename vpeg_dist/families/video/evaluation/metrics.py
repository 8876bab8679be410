"""Per-window scores of P samples against the ground truth.

Shapes: B windows, P samples, H predicted frames and J joints.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vpeg_dist.retrieval.geometry import compute_box_size

MAX_PSNR = 40.0
MIN_JOINT_COUNT = 6
SSIM_WINDOW_RADIUS = 5
SSIM_WINDOW_SIGMA = 1.5
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2


class WindowScores(NamedTuple):
    """Score arrays with one row per window. The field names are stored in results."""

    best: np.ndarray
    mean: np.ndarray  # Over the samples.
    energy: np.ndarray
    by_step: np.ndarray  # [B, H], of the best sample.
    by_samples: np.ndarray  # [B, P]: the best of the first 1, 2, ... samples.
    winner: np.ndarray  # The index of the best sample.
    ssim_best: np.ndarray  # Of the sample with the best SSIM. NaN if the protocol has no SSIM.
    ssim_mean: np.ndarray
    ssim_by_step: np.ndarray
    ssim_by_samples: np.ndarray


def compute_energy_score(target_distances: Tensor, pairwise_distances: Tensor) -> Tensor:
    """Return the energy score [B] of `target_distances` [B, P], `pairwise_distances` [B, P, P]."""
    sample_count = target_distances.shape[1]
    denominator = max(1, 2 * sample_count * (sample_count - 1))
    return target_distances.mean(1) - pairwise_distances.sum((1, 2)) / denominator


def compute_psnr(mean_squared_error: Tensor) -> Tensor:
    """Convert `mean_squared_error`, for a data range of 1, to decibels, up to `MAX_PSNR`."""
    return (-10 * mean_squared_error.log10()).clamp(max=MAX_PSNR)


def compute_ssim(samples: Tensor, target: Tensor) -> Tensor:
    """Return the SSIM [P, T] of `samples` [P, T, H, W, C] against `target` [T, H, W, C].

    Follows Wang et al. (2004) for a data range of 1: an 11 x 11 Gaussian window with sigma 1.5,
    without padding.
    """
    vertical_filter = _build_gaussian_filter(target.shape[1], target.device)
    horizontal_filter = _build_gaussian_filter(target.shape[2], target.device)

    def blur_frames(frames: Tensor) -> Tensor:
        return vertical_filter @ frames @ horizontal_filter.T

    # Centering on the target's mean preserves small variances in single precision.
    offset = target.mean((1, 2), keepdim=True).movedim(-1, -3)
    y = target.movedim(-1, -3) - offset
    mean_y = blur_frames(y)
    stabilized_variance_y = blur_frames(y * y) - mean_y**2 + SSIM_C2
    scores = []
    for sample in samples:
        x = sample.movedim(-1, -3).contiguous() - offset
        mean_x = blur_frames(x)
        structure = 2 * (blur_frames(x * y) - mean_x * mean_y) + SSIM_C2
        structure /= blur_frames(x * x) - mean_x**2 + stabilized_variance_y
        sample_mean = mean_x + offset
        target_mean = mean_y + offset
        luminance = (2 * sample_mean * target_mean + SSIM_C1) / (
            sample_mean**2 + target_mean**2 + SSIM_C1
        )
        scores.append((structure * luminance).mean((1, 2, 3)))
    return torch.stack(scores)


def _build_gaussian_filter(size: int, device: torch.device) -> Tensor:
    """Return the SSIM filter along an axis of length `size`, as a matrix [size - 10, size]."""
    indices = torch.arange(size, device=device)
    offsets = indices - indices[SSIM_WINDOW_RADIUS:-SSIM_WINDOW_RADIUS, None]
    is_in_window = offsets.abs() <= SSIM_WINDOW_RADIUS
    weights = torch.exp(-(offsets**2) / (2 * SSIM_WINDOW_SIGMA**2)) * is_in_window
    return weights / weights.sum(1, keepdim=True)


def compute_pixel_scores(
    samples: Tensor, target: Tensor, scored_steps: slice, with_ssim: bool = False
) -> WindowScores:
    """Score `samples` [B, P, H, ...] against `target` [B, H, ...], both in [0, 1].

    A sample's score is its mean PSNR over `scored_steps`. The best sample is the one with the
    highest mean PSNR over all H frames. `with_ssim` also fills the SSIM fields.
    """
    residuals = (samples - target[:, None]).flatten(3)
    squared_norms = torch.linalg.vector_norm(residuals, dim=-1).double().square()
    psnr = compute_psnr(squared_norms / residuals.shape[-1])
    flat_residuals = residuals.flatten(2)
    gram = (flat_residuals @ flat_residuals.mT).double() / flat_residuals.shape[-1]
    squared_errors = gram.diagonal(dim1=1, dim2=2)
    squared_distances = squared_errors[:, None] + squared_errors[:, :, None] - 2 * gram
    energy = compute_energy_score(squared_errors.sqrt(), squared_distances.clamp_min(0).sqrt())
    scores = _aggregate_samples(
        sample_scores=psnr[..., scored_steps].mean(-1),
        step_scores=psnr,
        ranking_scores=psnr.mean(-1),
        energy=energy,
    )
    if not with_ssim:
        return scores
    pairs = zip(samples, target, strict=True)
    ssim = torch.stack([compute_ssim(predicted, actual) for predicted, actual in pairs]).double()
    mean_ssim = ssim.mean(-1)
    ssim_scores = _aggregate_samples(
        sample_scores=mean_ssim, step_scores=ssim, ranking_scores=mean_ssim, energy=energy
    )
    return scores._replace(
        ssim_best=ssim_scores.best,
        ssim_mean=ssim_scores.mean,
        ssim_by_step=ssim_scores.by_step,
        ssim_by_samples=ssim_scores.by_samples,
    )


def is_scorable(last_pose: np.ndarray, future_poses: np.ndarray) -> bool:
    """Return whether `last_pose` [J, 2] and `future_poses` [H, J, 2] have enough visible joints."""
    is_visible = ~np.isnan(last_pose[:, 0])
    return bool(
        is_visible.sum() >= min(MIN_JOINT_COUNT, len(last_pose))
        and compute_box_size(last_pose) > 0
        and (~np.isnan(future_poses[:, is_visible])).any()
    )


def compute_keypoint_scores(
    samples: np.ndarray, target: np.ndarray, last_pose: np.ndarray
) -> WindowScores:
    """Score `samples` [B, P, H, J, 2] on the joints visible in both `target` and `last_pose`.

    The error is the mean distance to `target` [B, H, J, 2], divided by the bounding box size of
    `last_pose` [B, J, 2], the last context pose.
    """
    coordinate_sums = target[..., 0] + last_pose[:, None, :, 0]  # NaN if either is missing.
    is_scored = torch.from_numpy(~np.isnan(coordinate_sums))
    box_size = torch.from_numpy(compute_box_size(last_pose)).double()[:, None, None, None, None]
    # Only unscored joints are zeroed, so that a predicted NaN propagates to the score.
    predicted, actual = (
        (torch.tensor(keypoints).double() / box_size).where(is_scored[:, None, ..., None], 0)
        for keypoints in (samples, target[:, None])
    )
    point_count = is_scored.sum((1, 2))[:, None]
    distances = (predicted - actual).norm(dim=-1)
    errors = distances.sum((2, 3)) / point_count
    x, y = (coordinate.flatten(2).contiguous() for coordinate in predicted.unbind(-1))
    pairwise_rows = [
        ((x - x[:, index, None]).square_() + (y - y[:, index, None]).square_()).sqrt_().sum(-1)
        / point_count
        for index in range(x.shape[1])
    ]
    return _aggregate_samples(
        sample_scores=errors,
        step_scores=distances.sum(3) / is_scored.sum(2)[:, None],
        ranking_scores=-errors,
        energy=compute_energy_score(errors, torch.stack(pairwise_rows, 1)),
    )


def _aggregate_samples(
    *, sample_scores: Tensor, step_scores: Tensor, ranking_scores: Tensor, energy: Tensor
) -> WindowScores:
    """Reduce `sample_scores` [B, P] and `step_scores` [B, P, H] over the samples.

    The best sample has the highest of `ranking_scores` [B, P]; a tie selects the first. `energy`
    [B] is passed through, and the SSIM fields are NaN.
    """
    rows = torch.arange(len(sample_scores), device=sample_scores.device)
    best_indices = ranking_scores.argmax(1)
    missing = np.full(len(rows), np.nan)
    return WindowScores(
        best=sample_scores[rows, best_indices].cpu().numpy(),
        mean=sample_scores.mean(1).cpu().numpy(),
        energy=energy.cpu().numpy(),
        by_step=step_scores[rows, best_indices].cpu().numpy(),
        by_samples=sample_scores.gather(1, ranking_scores.cummax(1).indices).cpu().numpy(),
        winner=best_indices.cpu().numpy(),
        ssim_best=missing,
        ssim_mean=missing,
        ssim_by_step=missing,
        ssim_by_samples=missing,
    )
