"""Importance sampling of a density on the cube [-1, 1]^3, from a piecewise-uniform proposal."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vpeg_dist.nn.noise import NoiseStream

# The weight of the proposal's uniform component, which covers modes that the cell centers miss.
UNIFORM_MIXTURE_WEIGHT = 0.1


class ProposalSamples(NamedTuple):
    """Samples of the proposal distribution."""

    points: Tensor  # [B, M, 3]
    log_proposal: Tensor  # [B, M]: the proposal's log density at each point.


def build_grid(resolution: int, device: torch.device) -> Tensor:
    """Return the centers [resolution^3, 3] of equal cubic cells that tile [-1, 1]^3."""
    coordinates = (2 * torch.arange(resolution, device=device) + 1) / resolution - 1
    return torch.cartesian_prod(coordinates, coordinates, coordinates)


def draw_stratified_indices(probabilities: Tensor, sample_count: int, noise: NoiseStream) -> Tensor:
    """Draw `sample_count` indices by `probabilities` [B, n], one from each stratum of the CDF."""
    strata = torch.arange(sample_count, device=probabilities.device)
    quantiles = (strata + noise.draw_uniform(sample_count)) / sample_count
    indices = torch.searchsorted(probabilities.cumsum(1), quantiles)
    return indices.clamp(max=probabilities.shape[1] - 1)


@torch.no_grad()
def sample_proposal(
    log_density: Callable[[Tensor], Tensor],
    *,
    resolution: int,
    refinement_count: int,
    sample_count: int,
    noise: NoiseStream,
) -> ProposalSamples:
    """Draw points from cells that are weighted by the density at their centers.

    Args:
        log_density: Maps points [B, M, 3] to unnormalized log densities [B, M].
        resolution: The number of cells along a side of the initial grid.
        refinement_count: The number of times that the cells of greatest mass are subdivided.
        sample_count: The number of points to draw for each row.
        noise: One stream for each of the B rows.
    """
    device = noise.states.device
    centers = build_grid(resolution, device).expand(len(noise.states), -1, -1)
    child_offsets = build_grid(2, device)
    half_widths = torch.full(centers.shape[:2], 1 / resolution, device=device)
    log_volumes = 3 * (2 * half_widths).log()
    log_densities = log_density(centers)
    for _ in range(refinement_count):
        parents = (log_densities + log_volumes).topk(max(1, resolution**3 // 8), dim=1).indices
        parent_half_widths = half_widths.gather(1, parents)[..., None, None]
        parent_centers = centers.take_along_dim(parents[..., None], 1)[:, :, None]
        child_centers = (parent_centers + parent_half_widths * child_offsets).flatten(1, 2)
        child_half_widths = parent_half_widths.expand(-1, -1, 8, 1).flatten(1) / 2
        centers = torch.cat([centers, child_centers], 1)
        half_widths = torch.cat([half_widths, child_half_widths], 1)
        # A split cell stays in the arrays, with zero volume.
        log_volumes = torch.cat(
            [log_volumes.scatter(1, parents, -math.inf), 3 * (2 * child_half_widths).log()], 1
        )
        log_densities = torch.cat([log_densities, log_density(child_centers)], 1)
    probabilities = torch.lerp(
        (log_densities + log_volumes).softmax(1), log_volumes.softmax(1), UNIFORM_MIXTURE_WEIGHT
    )
    cells = draw_stratified_indices(probabilities, sample_count, noise)
    cell_half_widths = half_widths.gather(1, cells)
    offsets = cell_half_widths[..., None] * (2 * noise.draw_uniform(sample_count, 3) - 1)
    log_proposal = probabilities.gather(1, cells).log() - 3 * (2 * cell_half_widths).log()
    return ProposalSamples(centers.take_along_dim(cells[..., None], 1) + offsets, log_proposal)


def estimate_log_partition(log_weights: Tensor) -> Tensor:
    """Estimate log Z [B] from `log_weights` [B, M]: the log density minus the log proposal."""
    return log_weights.logsumexp(1) - math.log(log_weights.shape[1])


def compute_effective_sample_fraction(log_weights: Tensor) -> Tensor:
    """Return the effective sample size of `log_weights` [B, M], divided by M: [B]."""
    return 1 / (log_weights.softmax(1).square().sum(1) * log_weights.shape[1])
