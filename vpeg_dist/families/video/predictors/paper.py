"""The paper's recurrent predictor (Eq. 5-9)."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from vpeg_dist.config.networks import NetworkSettings
from vpeg_dist.families.video.predictors.base import (
    DISPLACEMENT_SCALE,
    MotionPredictor,
    PredictorDimensions,
    PredictorInput,
    PredictorOutput,
    get_last_visible_pose,
    to_trajectories,
)
from vpeg_dist.families.video.predictors.guidance import align_examples
from vpeg_dist.nn.losses import compute_gaussian_kl, compute_variance
from vpeg_dist.nn.masks import get_visibility_mask
from vpeg_dist.nn.mlp import build_mlp
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.recurrent import (
    LayerStates,
    LstmStack,
    UnrolledLinear,
    UnrolledLstm,
    to_gaussian_parameters,
)


class PaperPredictor(MotionPredictor):
    """An autoregressive LSTM whose noise distribution is computed from the examples.

    Examples enter as first differences, as in the authors' experiments. The N samples are folded
    into the batch, and every term that does not depend on the sample is computed once.
    """

    stored_names: ClassVar[dict[str, str]] = {
        "example_encoder": "from_examples",
        "state_projection": "read_state",
        "mask_projection": "read_mask",
        "example_projection": "read_examples",
        "class_embedding": "read_class",
        "lstm": "cells",
        "output_projection": "write",
    }
    adam_attributes: ClassVar[tuple[str, ...]] = ("class_embedding", "output_projection")

    def __init__(self, dimensions: PredictorDimensions, network: NetworkSettings) -> None:
        super().__init__()
        self.dimensions = dimensions
        self.settings = network
        self.example_count = dimensions.example_count
        self.velocity_scale = DISPLACEMENT_SCALE / dimensions.segment_length**0.5
        pose_size = dimensions.pose_size
        width = network.width
        # The paper's phi_qz.
        self.example_encoder = build_mlp(2 * pose_size, width, 2 * network.noise)
        self.prior = build_mlp(width, width, 2 * network.noise) if network.variational else None
        self.state_projection = nn.Linear(2 * pose_size + network.noise, width)
        self.mask_projection = nn.Linear(dimensions.joint_count, width, bias=False)
        self.example_projection = nn.Linear(dimensions.example_count * pose_size, width, bias=False)
        self.class_embedding = (
            nn.Embedding(dimensions.class_count + 1, width) if network.conditional else None
        )
        self.lstm = LstmStack(width, network.depth)
        self.output_projection = nn.Linear(2 * width, pose_size)

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        dimensions = self.dimensions
        batch_size = len(inputs.past)
        example_velocities = self._compute_example_velocities(inputs)
        moments = [example_velocities.mean(1), compute_variance(example_velocities).log1p()]
        # Eq. 7: [B, H, Z].
        means, stds = to_gaussian_parameters(self.example_encoder(torch.cat(moments, dim=-1)))
        class_features = (
            0 if self.class_embedding is None else self.class_embedding(inputs.label)[:, None]
        )
        pose = get_last_visible_pose(inputs.past)
        joint_mask = get_visibility_mask(pose)
        pose_mask = joint_mask.expand_as(pose).flatten(1)[:, None]
        conditioning = self.example_projection(example_velocities.transpose(1, 2).flatten(2))
        conditioning = conditioning + class_features
        conditioning = conditioning + self.mask_projection(joint_mask[:, None, :, 0])

        lstm = self.lstm.begin_pass()
        state_linear = UnrolledLinear(self.state_projection.weight)
        output_linear = UnrolledLinear(self.output_projection.weight)
        step_conditioning = (conditioning + self.state_projection.bias)[:, :, None].unbind(1)
        states, velocity = self._encode_context(inputs.past, class_features, lstm)
        states = [
            (hidden.repeat_interleave(sample_count, 0), cell.repeat_interleave(sample_count, 0))
            for hidden, cell in states
        ]
        top_hidden, _ = states[-1]
        pose = pose.nan_to_num().flatten(1)[:, None]
        velocity = velocity[:, None].expand(-1, sample_count, -1)
        displacement = torch.zeros_like(velocity)
        draw_count = 1 if self.settings.noise_once else dimensions.segment_length
        draws = noise.draw_normal(draw_count, sample_count, means.shape[-1])

        displacements = []
        divergences = []
        for step, (mean, std) in enumerate(zip(means.split(1, 1), stds.split(1, 1), strict=True)):
            if self.prior is not None:
                # Eq. 5-6: z comes from the prior, which the KL term fits to the examples.
                prior_output = self.prior(top_hidden).view(batch_size, sample_count, -1)
                prior_mean, prior_std = to_gaussian_parameters(prior_output)
                divergence = compute_gaussian_kl(
                    prior_mean, prior_std, reference_mean=mean, reference_std=std
                )
                divergences.append(divergence.mean(1))
                mean = prior_mean
                std = prior_std
            latent = mean + std * draws[:, step % draw_count]  # Eq. 8
            features = [(pose + displacement) * pose_mask, velocity * pose_mask, latent]
            projected = state_linear(torch.cat(features, dim=-1).flatten(0, 1))
            lstm_inputs = projected.view(batch_size, sample_count, -1) + step_conditioning[step]
            lstm_inputs = lstm_inputs.flatten(0, 1)
            states = lstm.run_step(lstm_inputs, states)  # Eq. 9
            top_hidden, _ = states[-1]
            velocity = output_linear(torch.cat([top_hidden, lstm_inputs], dim=-1))
            velocity = velocity.view_as(displacement) + self.output_projection.bias
            displacement = displacement + velocity * self.velocity_scale
            displacements.append(displacement)

        pose_shape = (dimensions.joint_count, dimensions.coordinate_count)
        return PredictorOutput(
            displacements=torch.stack(displacements, dim=2).unflatten(-1, pose_shape),
            logits=displacement.new_zeros(batch_size, sample_count),
            divergence=torch.stack(divergences).mean(0) if divergences else None,
        )

    def _compute_example_velocities(self, inputs: PredictorInput) -> Tensor:
        """Return the scaled first differences of the futures in `inputs`: [B, K, H, J * D]."""
        with torch.autocast(inputs.past.device.type, enabled=False):
            aligned = align_examples(inputs)
            futures = to_trajectories(aligned.displacements, self.dimensions.coordinate_count)
            futures = futures.flatten(3)
            origin = torch.zeros_like(futures[:, :, :1])
            return futures.diff(dim=2, prepend=origin) / self.velocity_scale

    def _encode_context(
        self, past: Tensor, class_features: Tensor | int, lstm: UnrolledLstm
    ) -> tuple[LayerStates, Tensor]:
        """Run `lstm` over every frame of `past` except the last.

        Returns:
            The LSTM's states, and the scaled velocity at the last frame [B, J * D].
        """
        velocities = past.diff(dim=1, prepend=past[:, :1]).nan_to_num().flatten(2)
        velocities = velocities / self.velocity_scale
        zero_latent = past.new_zeros(*past.shape[:2], self.settings.noise)
        features = torch.cat([past.nan_to_num().flatten(2), velocities, zero_latent], dim=-1)
        mask = get_visibility_mask(past)[..., 0]
        lstm_inputs = self.state_projection(features) + self.mask_projection(mask) + class_features
        zero_state = past.new_zeros(len(past), self.settings.width)
        states = [(zero_state, zero_state)] * self.settings.depth
        for step_inputs in lstm_inputs.unbind(1)[:-1]:
            states = lstm.run_step(step_inputs, states)
        return states, velocities[:, -1]
