"""Normalization and subsampling of point clouds [B, N, 3], and synthetic labeled clouds."""

import torch
from torch import Tensor

from vpeg_dist.nn.noise import NoiseStream

HALF_EXTENT = 0.9  # Of the cube that normalized clouds fit in.
CHAIR_PARTS = ("legs", "seat", "back")


def compute_center_and_scale(clouds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center [B, 1, 3] and scale [B, 1, 1] that `normalize_clouds` removes."""
    minimum = clouds.amin(1, keepdim=True)
    maximum = clouds.amax(1, keepdim=True)
    center = (minimum + maximum) / 2
    longest_side = (maximum - minimum).amax(2, keepdim=True).clamp_min(1e-30)
    return center, longest_side / (2 * HALF_EXTENT)


def normalize_clouds(clouds: Tensor) -> Tensor:
    """Center each cloud's bounding box, and scale its longest side to 2 * `HALF_EXTENT`."""
    center, scale = compute_center_and_scale(clouds)
    return (clouds - center) / scale


def sample_points(clouds: Tensor, point_count: int, noise: NoiseStream) -> Tensor:
    """Draw `point_count` points of each cloud, repeating points only if it has fewer."""
    permutation = noise.draw_uniform(clouds.shape[1]).argsort(1)
    columns = torch.arange(point_count, device=permutation.device) % permutation.shape[1]
    return clouds.take_along_dim(permutation[:, columns][..., None], dim=1)


def generate_toy_chairs(chair_count: int, point_count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return upright chairs of random proportions, and each point's index into `CHAIR_PARTS`."""
    noise = NoiseStream(seed, torch.arange(chair_count))
    proportions = 0.5 + 0.7 * noise.draw_uniform(5, 1)
    width, depth, leg_height, back_height, back_slant = proportions.unbind(1)
    part_labels = (3 * noise.draw_uniform(point_count)).long()
    x, y, z = (2 * noise.draw_uniform(3, point_count) - 1).unbind(1)
    corner_signs = noise.draw_uniform(2, point_count).round() * 2 - 1
    height_fraction = (z + 1) / 2
    legs = [
        corner_signs[:, 0] * width + 0.06 * x,
        corner_signs[:, 1] * depth + 0.06 * y,
        -1.5 * leg_height * height_fraction,
    ]
    seat = [width * x, depth * y, 0.06 * z]
    back = [
        width * x,
        depth + 0.05 * y + (back_slant - 0.5) * height_fraction,
        2 * back_height * height_fraction,
    ]
    candidates = torch.stack([torch.stack(part, dim=-1) for part in (legs, seat, back)], dim=2)
    chairs = candidates.take_along_dim(part_labels[..., None, None], dim=2)[:, :, 0]
    return normalize_clouds(chairs), part_labels
