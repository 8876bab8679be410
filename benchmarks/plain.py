"""Reference training steps: a direct fp32 implementation of the paper's equations.

The networks have the same layers as the package's. Time steps and samples are processed in loops.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.families.video.networks.svg import Autoencoder
from vpeg_dist.families.video.predictors.critics import MotionDiscriminator
from vpeg_dist.families.video.tasks.prediction import PredictionConfig
from vpeg_dist.nn.strided import DownsampleConv, UpsampleConv


class PlainDisentangler:
    """Train `network` on Eq. 1-2, in the contiguous memory format."""

    def __init__(self, network: Autoencoder, device: torch.device) -> None:
        self.network = network.to(device, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.optimizer = torch.optim.Adam(self.network.parameters())
        for layer in network.modules():
            if isinstance(layer, DownsampleConv | UpsampleConv):  # Use torch's standard kernels.
                layer.__class__ = type(layer).__bases__[0]

    def encode_frames(self, frames: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the features [B, F] and the skip tensors of uint8 `frames` [B, S, S, C]."""
        feature_maps = (frames.permute(0, 3, 1, 2) / 255).contiguous()
        skips = []
        for block in self.network.encoder_blocks:
            skips.append(block(feature_maps))
            feature_maps = functional.max_pool2d(skips[-1], 2) if self.network.is_vgg else skips[-1]
        return self.network.encoder_projection(feature_maps.flatten(1)).tanh(), skips

    def decode_features(self, features: Tensor, skips: list[Tensor]) -> Tensor:
        """Decode `features` [B, F] with the appearance in `skips`: [B, C, S, S]."""
        hidden = functional.leaky_relu(self.network.decoder_projection(features), 0.2)
        feature_maps = hidden.view(len(features), -1, 4, 4)
        for block, skip in zip(self.network.decoder_blocks, reversed(skips), strict=True):
            if self.network.is_vgg:
                feature_maps = functional.interpolate(feature_maps, scale_factor=2)
            feature_maps = block(torch.cat([feature_maps, skip], dim=1))
        return feature_maps.sigmoid()

    def train_step(self, pair: Tensor) -> None:
        """Train on reconstructing `pair[:, 1]` with the appearance of `pair[:, 0]`."""
        features, _ = self.encode_frames(pair[:, 1])
        _, skips = self.encode_frames(pair[:, 0])
        reconstruction = self.decode_features(features, skips)
        self.optimizer.zero_grad()
        functional.mse_loss(reconstruction, pair[:, 1].permute(0, 3, 1, 2) / 255).backward()
        self.optimizer.step()


class PlainPredictor(nn.Module):
    """Train a predictor of the sizes in `config` on Eq. 7-14, from precomputed features."""

    def __init__(self, config: PredictionConfig, device: torch.device) -> None:
        super().__init__()
        self.dimensions = config.dimensions
        width = config.network.width
        noise_size = config.network.noise
        pose_size = config.dimensions.pose_size
        self.prior = nn.Sequential(
            nn.Linear(2 * pose_size, width), nn.SiLU(), nn.Linear(width, 2 * noise_size)
        )
        input_size = (2 + config.dimensions.example_count) * pose_size + noise_size
        self.input_projection = nn.Linear(input_size, width)
        self.cells = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(config.network.depth))
        self.output_projection = nn.Linear(2 * width, pose_size)
        self.critic = MotionDiscriminator(config.dimensions, width)
        self.optimizer = torch.optim.Adam(self.to(device).parameters())

    def sample_displacements(self, past: Tensor, example_velocities: Tensor) -> Tensor:
        """Return one future [B, H, J * D], relative to the last pose of `past` [B, M, J * D].

        `example_velocities` has shape [B, K, M + H - 1, J * D].
        """
        states: list[tuple[Tensor, Tensor] | None] = [None] * len(self.cells)
        pose = past[:, 0]
        velocity = torch.zeros_like(pose)
        future_poses = []
        for time_index, guidance in enumerate(example_velocities.unbind(2)):
            moments = torch.cat([guidance.mean(1), guidance.var(1)], dim=1)
            mean, raw_scale = self.prior(moments).chunk(2, 1)
            latent = mean + functional.softplus(raw_scale) * torch.randn_like(mean)
            inputs = torch.cat([pose, velocity, guidance.flatten(1), latent], dim=1)
            embedding = self.input_projection(inputs)
            hidden = embedding
            for layer_index, cell in enumerate(self.cells):
                hidden, cell_state = cell(hidden, states[layer_index])
                states[layer_index] = (hidden, cell_state)
            if time_index + 1 < past.shape[1]:
                velocity = past[:, time_index + 1] - pose
                pose = past[:, time_index + 1]
            else:
                velocity = self.output_projection(torch.cat([hidden, embedding], dim=1))
                pose = pose + velocity
                future_poses.append(pose)
        return torch.stack(future_poses, dim=1) - past[:, -1:]

    def train_step(self, window: Tensor, examples: Tensor) -> None:
        """Train on `window` [B, M + H, J, D], guided by `examples` [B, K, M + H, J, D]."""
        context_length = self.dimensions.context_length
        example_velocities = examples.flatten(3).diff(dim=2)
        past = window[:, :context_length]
        truth = window[:, context_length:] - past[:, -1:]
        futures = [
            self.sample_displacements(past.flatten(2), example_velocities).view_as(truth)
            for _ in range(self.dimensions.sample_count)
        ]
        samples = torch.stack(futures, dim=1)
        loss = (samples - truth[:, None]).square().mean((2, 3, 4)).amin(1).mean()
        loss = loss + (samples.var(1) - examples[:, :, context_length:].var(1)).square().mean()
        loss = loss + (1 - self.critic(past, truth[:, None], truth)).relu().mean()
        for sample in samples.split(1, dim=1):
            loss = loss + (1 + self.critic(past, sample.detach(), truth)).relu().mean()
            loss = loss - self.critic(past, sample, truth).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
