"""The training tasks of the shape models. A batch holds `clip` [B, 1, N, 3], in any units."""

from functools import partial

import torch
from torch import Tensor

from vpeg_dist.config.energy import ImplicitSettings, PointNetSettings
from vpeg_dist.config.training import OptimizerSettings
from vpeg_dist.families.shapes.clouds import normalize_clouds, sample_points
from vpeg_dist.families.shapes.implicit import ImplicitEnergy
from vpeg_dist.families.shapes.importance import (
    compute_effective_sample_fraction,
    estimate_log_partition,
    sample_proposal,
)
from vpeg_dist.families.shapes.pointnet import PointNetEnergy
from vpeg_dist.nn.losses import compute_gaussian_kl
from vpeg_dist.nn.sampling import compute_likelihood_loss
from vpeg_dist.training.task import Batch, SingleNetworkTask, StepContext


class PointNetTask(SingleNetworkTask):
    """Maximum likelihood, with negative samples from non-persistent short-run chains."""

    def __init__(self, settings: PointNetSettings, optimizer: OptimizerSettings) -> None:
        super().__init__(PointNetEnergy(settings), optimizer)
        self.settings = settings
        self.loss_weights = {"likelihood": 1.0}

    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        settings = self.settings
        noise = context.noise
        observed = sample_points(normalize_clouds(batch["clip"][:, 0]), settings.points, noise)
        # Add the noise of a chain's last step, or its absence would identify the observed clouds.
        observed = observed + settings.step_size * noise.draw_normal(settings.points, 3)
        generated = self.network.generate_clouds(settings.points, noise)
        observed_scores, generated_scores = self.network(torch.cat([observed, generated])).chunk(2)
        return {"likelihood": compute_likelihood_loss(observed_scores, generated_scores[:, None])}


class ImplicitTask(SingleNetworkTask):
    """Minimizes the negative evidence lower bound per point."""

    def __init__(self, settings: ImplicitSettings, optimizer: OptimizerSettings) -> None:
        super().__init__(ImplicitEnergy(settings), optimizer)
        self.settings = settings
        self.loss_weights = {
            "likelihood": 1.0,
            "divergence": 1 / settings.points,
            "effective_share": 0,  # Logged only.
        }

    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        settings = self.settings
        noise = context.noise
        clouds = sample_points(normalize_clouds(batch["clip"][:, 0]), 2 * settings.points, noise)
        encoder_points, observed = clouds.chunk(2, 1)
        observed = (observed + settings.jitter * noise.draw_normal(settings.points, 3)).clamp(-1, 1)
        mean, std = self.network.encode_clouds(encoder_points)
        log_density = partial(self.network, mean + std * noise.draw_normal(settings.latent))
        samples = sample_proposal(
            log_density,
            resolution=settings.grid,
            refinement_count=settings.refinements,
            sample_count=settings.draws,
            noise=noise,
        )
        log_densities = log_density(torch.cat([observed, samples.points], 1))
        observed_scores, sample_scores = log_densities.tensor_split([settings.points], 1)
        log_weights = sample_scores - samples.log_proposal
        prior_mean = torch.zeros_like(mean)
        prior_std = torch.ones_like(std)
        return {
            "likelihood": estimate_log_partition(log_weights) - observed_scores.mean(1),
            "divergence": compute_gaussian_kl(mean, std, prior_mean, prior_std),
            "effective_share": compute_effective_sample_fraction(log_weights.detach()),
        }
