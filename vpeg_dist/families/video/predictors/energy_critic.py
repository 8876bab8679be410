"""An energy-based critic, conditioned on the context, the examples and the predictor's samples."""

from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from vpeg_dist.families.video.predictors.base import (
    DISPLACEMENT_SCALE,
    MotionPredictor,
    PredictorDimensions,
    PredictorInput,
    PredictorOutput,
    compute_context_displacements,
    to_joint_vectors,
)
from vpeg_dist.families.video.predictors.critics import MotionCritic
from vpeg_dist.families.video.predictors.tokens import compress_outliers
from vpeg_dist.nn.masks import get_visibility_mask
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.sampling import compute_initializer_loss, compute_likelihood_loss, run_langevin

CHAIN_COUNT = 2
CHAIN_STEP_COUNT = 12
CHAIN_STEP_SIZE = 0.9
MAX_START_DISTANCE = 2  # From the center, in units of `EnergyParameters.scale`.
REFINEMENT_STEP_COUNT = 1  # For every sample. More steps would collapse them onto the mode.
REFINEMENT_STEP_SIZE = 0.4
MODE_SEARCH_STEP_COUNT = 48  # For the top-ranked sample, which ascends to the mode.


class EnergyParameters(NamedTuple):
    """The parameters of a heavy-tailed unimodal density for each joint at each step."""

    center: Tensor  # [B, 1, H, J, D]
    scale: Tensor  # [B, 1, H, J, 1]

    def compute_log_density(self, displacements: Tensor, mask: Tensor) -> Tensor:
        """Return f [B, P] of `displacements` [B, P, H, J, D], over the points where `mask` is 1."""
        squared_offsets = ((displacements - self.center) / self.scale).square()
        point_energies = sum(squared_offsets.unbind(-1), torch.tensor(1.0)).sqrt()
        return -(point_energies * mask[..., 0]).sum((2, 3))

    def run_chain(
        self, start: Tensor, *, step_count: int, step_size: float, noise: NoiseStream | None = None
    ) -> Tensor:
        """Run `step_count` Langevin steps from `start`, with `step_size` in units of `scale`.

        Without `noise` this is gradient ascent.
        """
        detached = EnergyParameters(self.center.detach(), self.scale.detach())
        return run_langevin(
            partial(detached.compute_log_density, mask=start.new_ones(1, 1)),
            start.detach(),
            step_count=step_count,
            step_size=step_size * detached.scale,
            noise=noise,
        )


class MotionEnergy(MotionCritic):
    """Predict each joint's density: a center that is a weighted mean of samples, and a scale."""

    stored_names: ClassVar[dict[str, str]] = {
        "sample_projection": "read",
        "joint_projection": "read_joint",
        "slot_embedding": "slot",
        "mlp": "mix",
        "logit_head": "weigh",
        "log_scale_head": "widen",
    }

    def __init__(self, dimensions: PredictorDimensions, width: int) -> None:
        super().__init__()
        self.dimensions = dimensions
        context_size = (dimensions.context_length - 1) * dimensions.coordinate_count
        self.sample_projection = nn.Linear(dimensions.trajectory_size + 3, width)
        self.joint_projection = nn.Linear(2 * dimensions.trajectory_size + context_size + 2, width)
        self.slot_embedding = nn.Parameter(torch.zeros(dimensions.sample_count, width))
        self.mlp = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.logit_head = nn.Linear(width, 1)
        self.log_scale_head = nn.Linear(width, dimensions.segment_length)
        nn.init.zeros_(self.logit_head.weight)
        nn.init.zeros_(self.log_scale_head.weight)

    def forward(self, inputs: PredictorInput, output: PredictorOutput) -> EnergyParameters:
        samples = output.displacements.detach()[:, : self.dimensions.sample_count]
        sample_count = samples.shape[1]
        mean = samples.mean(1, keepdim=True)
        variance = (samples - mean).square().mean((1, 4), keepdim=True)
        std = (variance + (DISPLACEMENT_SCALE / 30) ** 2).sqrt()
        joint_scale = std.mean(2, keepdim=True)

        past_motion = compute_context_displacements(inputs.past).nan_to_num()[:, None]
        joint_features = [
            compress_outliers(to_joint_vectors(values / joint_scale))
            for values in (mean, std.expand_as(mean), past_motion)
        ]
        joint_features.append((joint_scale[:, 0] / DISPLACEMENT_SCALE).log())
        joint_features.append(get_visibility_mask(inputs.past[:, -1:]))
        offsets = to_joint_vectors((samples - mean) / joint_scale)
        sample_features = _compute_sample_features(offsets, inputs.distances)

        joint_tokens = self.joint_projection(torch.cat(joint_features, dim=-1))
        hidden = self.sample_projection(sample_features) + joint_tokens
        hidden = self.mlp(hidden + self.slot_embedding[:sample_count, None])
        weights = self.logit_head(hidden).float().softmax(1)[:, :, None]
        log_scale = self.log_scale_head(hidden.mean(1, keepdim=True)).float().mT[..., None]
        return EnergyParameters(
            center=(weights * samples).sum(1, keepdim=True), scale=std / 2 * log_scale.exp()
        )

    def compute_losses(
        self, *, inputs: PredictorInput, output: PredictorOutput, truth: Tensor, noise: NoiseStream
    ) -> dict[str, Tensor]:
        """Return the likelihood loss as "discriminator" and the initializer's as "generator"."""
        energy = self(inputs, output)
        mask = get_visibility_mask(truth)[:, None]
        sample_count = output.displacements.shape[1]
        start_indices = (noise.draw_uniform(CHAIN_COUNT, 1, 1, 1) * sample_count).long()
        initial = output.displacements.take_along_dim(start_indices, dim=1)
        # A chain that starts too far from the center does not converge, and the critic could then
        # lower its loss without bound by shrinking the scale.
        max_offset = MAX_START_DISTANCE * energy.scale
        start = initial.clamp(energy.center - max_offset, energy.center + max_offset)
        refined = energy.run_chain(
            start, step_count=CHAIN_STEP_COUNT, step_size=CHAIN_STEP_SIZE, noise=noise
        )
        futures = torch.cat([truth.nan_to_num()[:, None], refined], dim=1)
        log_densities = energy.compute_log_density(futures, mask)
        log_densities = log_densities / mask.sum((2, 3, 4)).clamp_min(1)
        return {
            "discriminator": compute_likelihood_loss(log_densities[:, 0], log_densities[:, 1:]),
            "generator": compute_initializer_loss(
                initial / DISPLACEMENT_SCALE, refined / DISPLACEMENT_SCALE
            ),
        }

    def wrap_predictor(self, predictor: MotionPredictor) -> MotionPredictor:
        """Return `predictor` with its samples refined and ranked by this critic."""
        return RankedPredictor(predictor, self)


def _compute_sample_features(offsets: Tensor, distances: Tensor | None) -> Tensor:
    """Return features [B, N, J, H * D + 3] for each joint of each sample.

    Args:
        offsets: [B, N, J, H * D], each sample's normalized offset from the mean sample.
        distances: [B, K], the retrieval distances, or None if there are no examples.
    """
    joint_deviation = offsets.square().mean(-1, keepdim=True).log1p()
    sample_deviation = joint_deviation.mean(2, keepdim=True).expand_as(joint_deviation)
    log_weights = torch.zeros_like(joint_deviation)
    if distances is not None:
        example_indices = torch.arange(offsets.shape[1], device=offsets.device) % distances.shape[1]
        logits = (distances[:, example_indices] + 0.01).log().neg()
        log_weights = log_weights + logits.log_softmax(1)[..., None, None]
    features = [compress_outliers(offsets), joint_deviation, sample_deviation, log_weights]
    return torch.cat(features, dim=-1)


class RankedPredictor(MotionPredictor):
    """Refine the samples of `initializer` with `critic`, and sort them by descending density."""

    ranks_samples = True
    stored_names: ClassVar[dict[str, str]] = {"initializer": "initialiser"}

    def __init__(self, initializer: MotionPredictor, critic: MotionEnergy) -> None:
        super().__init__()
        self.initializer = initializer
        self.critic = critic
        self.example_count = initializer.example_count

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        candidate_count = max(sample_count, self.critic.dimensions.sample_count)
        output = self.initializer(inputs, candidate_count, noise)
        energy = self.critic(inputs, output)
        samples = energy.run_chain(
            output.displacements, step_count=REFINEMENT_STEP_COUNT, step_size=REFINEMENT_STEP_SIZE
        )
        mask = get_visibility_mask(inputs.past[:, None, -1:])
        log_densities = energy.compute_log_density(samples, mask)
        order = log_densities.argsort(dim=1, descending=True, stable=True)
        # Select `sample_count` evenly spaced ranks, including rank 0, to preserve diversity.
        ranks = torch.arange(sample_count, device=order.device) * order.shape[1] // sample_count
        order = order[:, ranks]
        samples = samples.take_along_dim(order[..., None, None, None], dim=1)
        mode = energy.run_chain(
            samples[:, :1], step_count=MODE_SEARCH_STEP_COUNT, step_size=CHAIN_STEP_SIZE
        )
        return PredictorOutput(
            torch.cat([mode, samples[:, 1:]], dim=1), output.logits.gather(1, order)
        )
