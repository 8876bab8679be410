"""Training of a motion predictor.

A batch holds `window` [B, M + H, J, D] in canonical coordinates, `label` [B] and, for a guided
predictor, `examples` [B, K, M + H, J, D] and `distances` [B, K].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vpeg_dist.config.networks import NetworkSettings
from vpeg_dist.config.training import AugmentSettings, LossSettings, OptimizerSettings
from vpeg_dist.families.video.predictors.base import (
    DISPLACEMENT_SCALE,
    MotionPredictor,
    PredictorDimensions,
    PredictorInput,
    PredictorOutput,
    get_last_visible_pose,
    to_trajectories,
)
from vpeg_dist.families.video.predictors.critics import MotionCritic, MotionDiscriminator
from vpeg_dist.families.video.predictors.energy_critic import MotionEnergy
from vpeg_dist.families.video.predictors.guidance import align_examples
from vpeg_dist.nn.losses import (
    compute_best_of_n_loss,
    compute_energy_score,
    compute_mixture_nll,
    compute_step_errors,
    compute_variance_matching_loss,
)
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.stored_names import load_stored_state
from vpeg_dist.training.optimizers import create_optimizers
from vpeg_dist.training.task import Batch, StepContext, Task

# The scale of the mixture's components decays between these values, in `DISPLACEMENT_SCALE` units.
INITIAL_MIXTURE_SCALE = 0.45
FINAL_MIXTURE_SCALE = 0.045
LABEL_DROPOUT_RATE = 0.1  # Dropped labels become 0, which trains the unknown-class embedding.
STORED_CLASS_EMBEDDING_KEY = "read_class.weight"


@dataclass(kw_only=True)
class PredictionConfig:
    """The definition of a `PredictionTask`."""

    predictor_class: Callable[[PredictorDimensions, NetworkSettings], MotionPredictor]
    dimensions: PredictorDimensions
    network: NetworkSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    augment: AugmentSettings
    mirror_partners: list[int]  # The index of each joint's mirror image.
    uses_energy_critic: bool = False


class PredictionTask(Task):
    """Minimize Eq. 14, the energy score and the mixture's negative log-likelihood.

    Errors are measured in units of `DISPLACEMENT_SCALE`.

    Args:
        config: The networks, losses, optimizer and augmentation.
        initial_state: Weights under stored names, to initialize the predictor for fine-tuning.
    """

    mirror_partners: Tensor

    def __init__(
        self, config: PredictionConfig, initial_state: dict[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.max_gradient_norm = config.optimizer.clip
        mirror_partners = torch.tensor(config.mirror_partners).long()
        self.register_buffer("mirror_partners", mirror_partners, persistent=False)
        self.predictor = config.predictor_class(config.dimensions, config.network)
        if initial_state is not None:
            self._load_initial_state(initial_state)
        loss = config.loss
        critic_class = MotionEnergy if config.uses_energy_critic else MotionDiscriminator
        self.critic: MotionCritic | None = (
            critic_class(config.dimensions, config.network.width) if loss.discriminator else None
        )
        has_divergence = self.predictor.uses_posterior or config.network.variational
        loss_weights = {
            "reconstruction": loss.reconstruction,
            "variance": loss.variance * bool(self.predictor.example_count),
            "discriminator": loss.discriminator,
            "generator": loss.generator * bool(self.critic),
            "energy": loss.energy,
            "likelihood": loss.likelihood,
            "divergence": loss.divergence * has_divergence,
        }
        self.loss_weights = {name: weight for name, weight in loss_weights.items() if weight}

    def _load_initial_state(self, initial_state: dict[str, Tensor]) -> None:
        """Load `initial_state` into the predictor.

        Its classes are not this task's, so every class starts from the unknown-class embedding.
        """
        state = dict(initial_state)
        if STORED_CLASS_EMBEDDING_KEY in state:
            unknown_embedding = state[STORED_CLASS_EMBEDDING_KEY][:1]
            row_count = self.config.dimensions.class_count + 1
            state[STORED_CLASS_EMBEDDING_KEY] = unknown_embedding.repeat(row_count, 1)
        load_stored_state(self.predictor, state)

    def get_inference_predictor(self) -> MotionPredictor:
        """Return the predictor for inference. It includes an energy critic but no discriminator."""
        return self.predictor if self.critic is None else self.critic.wrap_predictor(self.predictor)

    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        with torch.autocast(batch["window"].device.type, enabled=False):
            inputs, truth = self._split_batch(self._augment_batch(batch, context.noise))
        if self.predictor.uses_posterior:
            inputs = inputs._replace(truth=truth)
        output = self.predictor(inputs, self.config.dimensions.sample_count, context.noise)
        with torch.autocast(truth.device.type, enabled=False):
            return self._compute_losses(inputs=inputs, output=output, truth=truth, context=context)

    def _compute_losses(
        self,
        *,
        inputs: PredictorInput,
        output: PredictorOutput,
        truth: Tensor,
        context: StepContext,
    ) -> dict[str, Tensor]:
        """Return each loss [B] of `output`, zeroed for queries whose `truth` is all missing."""
        loss_settings = self.config.loss
        dimensions = self.config.dimensions
        samples = output.displacements / DISPLACEMENT_SCALE
        target = truth / DISPLACEMENT_SCALE
        step_errors = compute_step_errors(samples, target)
        reconstruction_errors = step_errors
        if loss_settings.squared:
            reconstruction_errors = compute_step_errors(samples, target, squared=True)
        losses = {
            "reconstruction": compute_best_of_n_loss(reconstruction_errors, loss_settings.per_step)
        }
        if "variance" in self.loss_weights:
            aligned = align_examples(inputs)
            examples = to_trajectories(aligned.displacements, dimensions.coordinate_count)
            examples = examples / DISPLACEMENT_SCALE
            losses["variance"] = compute_variance_matching_loss(samples, examples)
        if "energy" in self.loss_weights:
            stride = 1 + context.step % max(1, dimensions.sample_count - 1)
            losses["energy"] = compute_energy_score(samples, target, step_errors, stride=stride)
        if "likelihood" in self.loss_weights:
            decay = (FINAL_MIXTURE_SCALE / INITIAL_MIXTURE_SCALE) ** context.progress
            scale = INITIAL_MIXTURE_SCALE * decay
            losses["likelihood"] = compute_mixture_nll(step_errors, output.logits, scale)
        if output.divergence is not None:
            losses["divergence"] = output.divergence
        if self.critic is not None:
            losses |= self.critic.compute_losses(
                inputs=inputs, output=output, truth=truth, noise=context.noise
            )
        has_target = ~truth.isnan().flatten(1).all(1)
        return {name: values * has_target for name, values in losses.items()}

    def _split_batch(self, batch: Batch) -> tuple[PredictorInput, Tensor]:
        """Split `batch` into the predictor's input and the true displacements [B, H, J, D]."""
        past, future = batch["window"].tensor_split([self.config.dimensions.context_length], dim=1)
        inputs = PredictorInput(
            past=past,
            label=batch["label"],
            examples=batch.get("examples"),
            distances=batch.get("distances"),
        )
        return inputs, future - get_last_visible_pose(past)[:, None]

    def _augment_batch(self, batch: Batch, noise: NoiseStream) -> Batch:
        """Return `batch` with label dropout, and one random rotation and reflection per query."""
        augment = self.config.augment
        augmented = dict(batch)
        rotation_draw, reflection_draw, dropout_draw = noise.draw_uniform(3).unbind(1)
        augmented["label"] = batch["label"] * (dropout_draw > LABEL_DROPOUT_RATE)
        if not (augment.rotate or augment.reflect):
            return augmented
        angle = (2 * rotation_draw - 1) * math.radians(augment.rotate)
        is_reflected = (reflection_draw < 0.5) & augment.reflect
        sign = 1 - 2 * is_reflected.float()
        cos = angle.cos()
        sin = angle.sin()
        transform = torch.stack([sign * cos, sign * sin, -sin, cos], dim=1).view(-1, 2, 2)
        for name in {"window", "examples"} & set(batch):
            points = batch[name]
            if augment.reflect and self.config.mirror_partners:
                swap_mask = is_reflected.view(-1, *[1] * (points.dim() - 1))
                swapped = points.index_select(-2, self.mirror_partners)
                points = torch.where(swap_mask, swapped, points)
            augmented[name] = (points.flatten(1, -2) @ transform).view_as(points)
        return augmented

    def get_compile_targets(self) -> list[nn.Module]:
        return [self.predictor] if self.predictor.supports_compile else []

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        return create_optimizers(self, self.predictor, self.config.optimizer)
