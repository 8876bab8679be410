"""The energy-based implicit function: a shape is a density over points, given its latent code."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from vpeg_dist.config.energy import ImplicitSettings
from vpeg_dist.families.shapes.importance import draw_stratified_indices, sample_proposal
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.recurrent import to_gaussian_parameters

OCTAVE_COUNT = 3
FOURIER_FEATURE_COUNT = 3 + 6 * OCTAVE_COUNT
PROPOSALS_PER_POINT = 8
# Log densities span tens of nats, whereas an untrained network's outputs span tenths.
OUTPUT_SCALE = 4.0


def _compute_fourier_features(points: Tensor) -> Tensor:
    """Map `points` [..., 3] to [..., FOURIER_FEATURE_COUNT]."""
    frequencies = torch.pi * 2 ** torch.arange(OCTAVE_COUNT, device=points.device)
    angles = points[..., None] * frequencies
    return torch.cat([2 * points, angles.sin().flatten(-2), angles.cos().flatten(-2)], dim=-1)


class ImplicitEnergy(nn.Module):
    """A PointNet encoder, and an energy network whose biases depend on the latent code."""

    stored_names: ClassVar[dict[str, str]] = {
        "point_encoder": "each",
        "posterior_head": "summarise",
        "bias_network": "shifts",
        "output_projection": "write",
    }
    adam_attributes: ClassVar[tuple[str, ...]] = ("output_projection",)

    def __init__(self, settings: ImplicitSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        self.point_encoder = nn.Sequential(
            nn.Linear(FOURIER_FEATURE_COUNT, width), nn.ReLU(), nn.Linear(width, 2 * width)
        )
        self.posterior_head = nn.Sequential(
            nn.LayerNorm(2 * width),
            nn.Linear(2 * width, 2 * width),
            nn.SiLU(),
            nn.Linear(2 * width, 2 * settings.latent),
        )
        self.bias_network = nn.Sequential(
            nn.Linear(settings.latent, 2 * width),
            nn.SiLU(),
            nn.Linear(2 * width, settings.depth * width),
        )
        self.layers = nn.ModuleList(
            nn.Linear(width if index else FOURIER_FEATURE_COUNT, width, bias=False)
            for index in range(settings.depth)
        )
        self.output_projection = nn.Linear(width, 1, bias=False)

    def encode_clouds(self, clouds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and standard deviation [B, Z] of `clouds` [B, N, 3]."""
        pooled = self.point_encoder(_compute_fourier_features(clouds)).max(1).values.float()
        mean, std = to_gaussian_parameters(self.posterior_head(pooled))
        # A small initial deviation prevents posterior collapse.
        return mean, std / 5

    def forward(self, codes: Tensor, points: Tensor) -> Tensor:
        """Return the unnormalized log density [B, M] at `points` [B, M, 3], given `codes`."""
        hidden = _compute_fourier_features(points)
        biases = self.bias_network(codes)[:, None].chunk(len(self.layers), dim=-1)
        for layer, bias in zip(self.layers, biases, strict=True):
            hidden = layer(hidden).add_(bias).relu_()
        return OUTPUT_SCALE * self.output_projection(hidden)[..., 0].float()

    @torch.no_grad()
    def sample_clouds(self, codes: Tensor, point_count: int, noise: NoiseStream) -> Tensor:
        """Draw a cloud [B, point_count, 3] for each of `codes` [B, Z], by importance resampling.

        The proposal's grid has twice the resolution that training uses.
        """
        log_density = partial(self, codes)
        samples = sample_proposal(
            log_density,
            resolution=2 * self.settings.grid,
            refinement_count=self.settings.refinements,
            sample_count=PROPOSALS_PER_POINT * point_count,
            noise=noise,
        )
        weights = (log_density(samples.points) - samples.log_proposal).softmax(1)
        indices = draw_stratified_indices(weights, point_count, noise)
        shuffled_indices = indices.gather(1, noise.draw_uniform(point_count).argsort(1))
        return samples.points.take_along_dim(shuffled_indices[..., None], dim=1)
