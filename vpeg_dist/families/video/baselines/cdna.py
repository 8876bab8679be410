"""Convolutional dynamic neural advection (Finn et al., 2016) and SV2P (Babaeizadeh et al., 2018).

SV2P is CDNA with a latent variable.
"""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.config.networks import NetworkSettings, PixelSettings
from vpeg_dist.families.video.baselines.base import (
    FrameLosses,
    FramePredictor,
    compute_mean_squared_error,
)
from vpeg_dist.nn.losses import compute_gaussian_kl
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.recurrent import LstmState, to_gaussian_parameters

KERNEL_COUNT = 10
POSTERIOR_START_PROGRESS = 0.25  # Before this fraction of training, SV2P samples from its prior.
KL_START_PROGRESS = 0.5  # From this fraction on, the weight of SV2P's KL term rises linearly.


class ConvLstm(nn.Module):
    """A convolutional LSTM cell with a normalized output."""

    def __init__(self, in_channels: int, width: int, kernel_size: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(
            in_channels + width, 4 * width, kernel_size, padding=kernel_size // 2
        )
        self.norm = nn.GroupNorm(1, width)
        self.width = width

    def forward(self, feature_maps: Tensor, state: LstmState) -> tuple[Tensor, LstmState]:
        hidden, cell = state or (torch.zeros_like(feature_maps[:, : self.width]),) * 2
        preactivations = self.gates(torch.cat([feature_maps, hidden], dim=1)).chunk(4, dim=1)
        forget_gate, input_gate, output_gate, candidate = (
            part.contiguous(memory_format=torch.channels_last) for part in preactivations
        )
        cell = (forget_gate + 1).sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        return self.norm(hidden), (hidden, cell)


def apply_kernels(frame: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each row of `frame` [B, C, H, W] with its `kernels` [B, n, k, k].

    Returns:
        [B, n, C, H, W].
    """
    batch_size, _, kernel_size, _ = kernels.shape
    planes = frame.flatten(0, 1)[:, None]
    patches = functional.unfold(planes, kernel_size, padding=kernel_size // 2)
    transformed = kernels.flatten(2)[:, None] @ patches.unflatten(0, (batch_size, -1))
    return transformed.transpose(1, 2).unflatten(-1, frame.shape[-2:])


class Cdna(FramePredictor):
    """Transform the last frame by `KERNEL_COUNT` predicted kernels, and composite through masks.

    Training uses scheduled sampling: its inputs change from true frames to predicted frames.
    """

    stored_names: ClassVar[dict[str, str]] = {
        "downsampling_layers": "down",
        "bottleneck_projection": "join",
        "upsampling_layers": "up",
        "kernel_projection": "write_kernels",
        "output_projection": "paint",
    }
    adam_attributes: ClassVar[tuple[str, ...]] = ("kernel_projection",)

    def __init__(
        self, frame_shape: list[int], network: NetworkSettings, pixels: PixelSettings
    ) -> None:
        super().__init__(frame_shape, network, pixels)
        channel_count = frame_shape[-1]
        width = pixels.width
        self.kernel_size = pixels.kernel
        self.downsampling_layers = nn.ModuleList(
            [
                nn.Conv2d(channel_count, width, kernel_size=5, stride=2, padding=2),
                nn.Conv2d(width, 2 * width, kernel_size=3, stride=2, padding=1),
                nn.Conv2d(2 * width, 4 * width, kernel_size=3, stride=2, padding=1),
            ]
        )
        self.bottleneck_projection = nn.Conv2d(4 * width + self.is_stochastic, 4 * width, 1)
        self.upsampling_layers = nn.ModuleList(
            [
                nn.ConvTranspose2d(4 * width, 2 * width, kernel_size=4, stride=2, padding=1),
                nn.ConvTranspose2d(2 * width, width, kernel_size=4, stride=2, padding=1),
                nn.ConvTranspose2d(2 * width, width, kernel_size=4, stride=2, padding=1),
            ]
        )
        # With network.depth=2 these are the seven LSTMs of Finn et al.
        level_widths = [width, 2 * width, 4 * width, 2 * width, width]
        self.level_depths = [network.depth, network.depth, 1, 1, 1]
        self.cells = nn.ModuleList(
            ConvLstm(level_width, level_width, pixels.reach)
            for level_width, level_depth in zip(level_widths, self.level_depths, strict=True)
            for _ in range(level_depth)
        )
        bottleneck_size = 4 * width * (frame_shape[0] // 8) ** 2
        self.kernel_projection = nn.Linear(bottleneck_size, KERNEL_COUNT * self.kernel_size**2)
        self.output_projection = nn.Conv2d(width, channel_count + KERNEL_COUNT + 2, 1)
        self.to(memory_format=torch.channels_last)

    def _update_states(
        self, frame: Tensor, latent: Tensor | None, states: list[LstmState]
    ) -> tuple[list[Tensor], list[LstmState]]:
        """Advance every LSTM from `states` by `frame`, with `latent` joined at the bottleneck.

        Returns:
            The feature maps of the five levels, and the new states.
        """
        feature_maps = frame.contiguous(memory_format=torch.channels_last)
        level_maps: list[Tensor] = []
        next_states: list[LstmState] = []
        for level, layer in enumerate([*self.downsampling_layers, *self.upsampling_layers[:2]]):
            feature_maps = layer(feature_maps)
            if level == 2:
                if latent is not None:
                    feature_maps = torch.cat([feature_maps, latent.to(feature_maps.dtype)], dim=1)
                feature_maps = self.bottleneck_projection(feature_maps)
            for _ in range(self.level_depths[level]):
                cell_index = len(next_states)
                feature_maps, state = self.cells[cell_index](feature_maps, states[cell_index])
                next_states.append(state)
            if level == 3:
                feature_maps = feature_maps + level_maps[1]
            level_maps.append(feature_maps)
        return level_maps, next_states

    def _predict_next_frame(self, frame: Tensor, level_maps: list[Tensor]) -> Tensor:
        """Composite `frame`, its transformed copies and synthesized pixels, from `level_maps`."""
        hidden = self.upsampling_layers[2](torch.cat([level_maps[4], level_maps[0]], dim=1)).relu()
        outputs = self.output_projection(hidden).float()
        pixel_logits, mask_logits = outputs.tensor_split([frame.shape[1]], dim=1)
        kernel_logits = self.kernel_projection(level_maps[2].flatten(1)).float()
        kernels = kernel_logits.view(len(frame), KERNEL_COUNT, -1).softmax(-1)
        kernels = kernels.unflatten(-1, (self.kernel_size, self.kernel_size))
        transformed = apply_kernels(frame, kernels)
        layers = torch.cat([frame[:, None], pixel_logits.sigmoid()[:, None], transformed], dim=1)
        return (mask_logits.contiguous().softmax(1)[:, :, None] * layers).sum(1)

    def _predict_frames(
        self,
        past: Tensor,
        *,
        horizon: int,
        latent: Tensor | None,
        teacher_frames: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Yield `horizon` frames after `past`, predicted autoregressively.

        `teacher_frames` [B, horizon, C, H, W] replace predictions as inputs, except where NaN.
        """
        states: list[LstmState] = [None] * len(self.cells)
        for frame in past.unbind(1)[:-1]:
            _, states = self._update_states(frame, latent, states)
        frame = past[:, -1]
        for step in range(horizon):
            level_maps, states = self._update_states(frame, latent, states)
            frame = self._predict_next_frame(frame, level_maps)
            yield frame
            if teacher_frames is not None:
                frame = torch.where(teacher_frames[:, step].isnan(), frame, teacher_frames[:, step])

    def _infer_latent(
        self, clips: Tensor, progress: Tensor, noise: NoiseStream
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the training latent for `clips` and its KL term. CDNA has neither."""
        return None, None

    def _sample_prior(self, clips: Tensor, noise: NoiseStream) -> Tensor | None:
        """Draw a latent map at an eighth of the resolution of `clips`, if the model has one."""
        map_size = clips.shape[-1] // 8
        return noise.draw_normal(1, map_size, map_size) if self.is_stochastic else None

    def forward(
        self, clips: Tensor, *, context_length: int, progress: Tensor, noise: NoiseStream
    ) -> FrameLosses:
        past, target = clips.tensor_split([context_length], dim=1)
        horizon = target.shape[1]
        latent, divergence = self._infer_latent(clips, progress, noise)
        uses_prediction = noise.draw_uniform(horizon, 1, 1, 1) < 2 * progress
        teacher_frames = target.masked_fill(uses_prediction, torch.nan)
        frames = self._predict_frames(
            past, horizon=horizon, latent=latent, teacher_frames=teacher_frames
        )
        predicted = torch.stack(list(frames), dim=1)
        return FrameLosses(compute_mean_squared_error(predicted, target), divergence)

    def generate_frames(
        self, past: Tensor, *, horizon: int, sample_count: int, noise: NoiseStream
    ) -> Iterator[Tensor]:
        latent = self._sample_prior(past, noise)
        repeated_past = past.repeat_interleave(sample_count, 0)
        return self._predict_frames(repeated_past, horizon=horizon, latent=latent)


class Sv2p(Cdna):
    """CDNA with one latent map per clip, inferred from all its frames. Training has 3 phases."""

    is_stochastic = True
    stored_names: ClassVar[dict[str, str]] = {"posterior_encoder": "look"}

    def __init__(
        self, frame_shape: list[int], network: NetworkSettings, pixels: PixelSettings
    ) -> None:
        super().__init__(frame_shape, network, pixels)
        width = pixels.width
        self.posterior_encoder = nn.Sequential(
            nn.Conv2d(2 * frame_shape[-1], width, kernel_size=3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, kernel_size=3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.posterior = nn.Conv2d(2 * width, 2, kernel_size=3, stride=2, padding=1)

    def _infer_latent(
        self, clips: Tensor, progress: Tensor, noise: NoiseStream
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the latent for `clips` and its KL term, both scheduled by `progress`."""
        # Frame pairs are encoded and averaged over time, so no weight depends on the clip length.
        pairs = torch.cat([clips[:, :-1], clips[:, 1:]], dim=2)
        pair_features = self.posterior_encoder(pairs.flatten(0, 1)).unflatten(0, pairs.shape[:2])
        mean, std = to_gaussian_parameters(self.posterior(pair_features.mean(1)).movedim(1, -1))
        mean = mean.movedim(-1, 1)
        std = std.movedim(-1, 1)
        draws = noise.draw_normal(*mean.shape[1:])
        divergence = compute_gaussian_kl(
            mean, std, reference_mean=torch.zeros_like(mean), reference_std=torch.ones_like(std)
        ).sum((1, 2))
        kl_weight = ((progress - KL_START_PROGRESS) / (1 - KL_START_PROGRESS)).relu()
        latent = torch.where(progress < POSTERIOR_START_PROGRESS, draws, mean + std * draws)
        return latent, kl_weight * divergence
