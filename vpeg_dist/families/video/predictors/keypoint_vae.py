"""The motion generator of Kim et al. (2019): a conditional VAE over keypoint sequences."""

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
)
from vpeg_dist.nn.losses import compute_gaussian_kl
from vpeg_dist.nn.masks import get_visibility_mask
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.recurrent import ProjectedLstm, to_gaussian_parameters


class KeypointVae(MotionPredictor):
    """An LSTM encoder from the true future to z, used only in training, and an LSTM decoder.

    Both are conditioned on the context and, with `network.conditional`, on the class.
    """

    uses_posterior = True
    supports_compile = False  # torch.compile cannot trace nn.LSTM.
    stored_names: ClassVar[dict[str, str]] = {
        "context_projection": "read_past",
        "class_embedding": "read_class",
        "encoder": "encode",
        "decoder": "decode",
    }
    adam_attributes: ClassVar[tuple[str, ...]] = ("class_embedding",)

    def __init__(self, dimensions: PredictorDimensions, network: NetworkSettings) -> None:
        super().__init__()
        self.dimensions = dimensions
        self.latent_size = network.noise
        pose_size = dimensions.pose_size
        width = network.width
        context_size = dimensions.context_length * pose_size + dimensions.joint_count
        self.context_projection = nn.Linear(context_size, width)
        self.class_embedding = (
            nn.Embedding(dimensions.class_count + 1, width) if network.conditional else None
        )
        self.encoder = ProjectedLstm(
            input_size=width + pose_size,
            width=width,
            depth=network.depth,
            output_size=2 * self.latent_size,
        )
        self.decoder = ProjectedLstm(
            input_size=width + self.latent_size,
            width=width,
            depth=network.depth,
            output_size=pose_size,
        )

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        condition = self._encode_condition(inputs)
        if inputs.truth is None:
            prior_latents = noise.draw_normal(sample_count, self.latent_size)
            return self._decode_latents(condition, prior_latents)
        future = inputs.truth.nan_to_num().flatten(2) / DISPLACEMENT_SCALE
        encoded, _ = self.encoder(torch.cat([condition, future], dim=-1))
        mean, std = to_gaussian_parameters(encoded[:, -1])
        latents = mean[:, None] + std[:, None] * noise.draw_normal(sample_count, self.latent_size)
        divergence = compute_gaussian_kl(
            mean, std, reference_mean=torch.zeros_like(mean), reference_std=torch.ones_like(std)
        )
        return self._decode_latents(condition, latents)._replace(divergence=divergence)

    def _encode_condition(self, inputs: PredictorInput) -> Tensor:
        """Return the embedding of the context and class in `inputs`, at every step: [B, H, W]."""
        pose = get_last_visible_pose(inputs.past)
        velocities = inputs.past.diff(dim=1) / DISPLACEMENT_SCALE
        parts = (pose, velocities, get_visibility_mask(pose))
        features = torch.cat([part.nan_to_num().flatten(1) for part in parts], dim=1)
        condition = self.context_projection(features).float()
        if self.class_embedding is not None:
            condition = condition + self.class_embedding(inputs.label)
        return condition.relu()[:, None].expand(-1, self.dimensions.segment_length, -1)

    def _decode_latents(self, condition: Tensor, latents: Tensor) -> PredictorOutput:
        """Decode one future from each of `latents` [B, N, Z], given `condition` [B, H, W]."""
        batch_size, sample_count = latents.shape[:2]
        segment_length = self.dimensions.segment_length
        step_latents = latents.flatten(0, 1)[:, None].expand(-1, segment_length, -1)
        sample_conditions = condition.repeat_interleave(sample_count, 0)
        velocities, _ = self.decoder(torch.cat([sample_conditions, step_latents], dim=-1))
        displacements = velocities.cumsum(1).view(
            batch_size, sample_count, segment_length, self.dimensions.joint_count, -1
        )
        logits = displacements.new_zeros(batch_size, sample_count)
        return PredictorOutput(displacements * DISPLACEMENT_SCALE, logits)
