"""Dynamic filter networks (Jia et al., 2016)."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.config.networks import NetworkSettings, PixelSettings
from vpeg_dist.families.video.baselines.base import FrameLosses, FramePredictor
from vpeg_dist.nn.noise import NoiseStream


def _build_conv_block(
    in_channels: int, out_channels: int, *, kernel_size: int = 3, stride: int = 1
) -> nn.Module:
    """Return a Kaiming-initialized convolution followed by a leaky ReLU."""
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride=stride, padding=kernel_size // 2
    )
    nn.init.kaiming_uniform_(layer.weight)
    return nn.Sequential(layer, nn.LeakyReLU(inplace=True))


def apply_local_filters(frame: Tensor, filters: Tensor) -> Tensor:
    """Filter `frame` [B, C, H, W] with a separate k x k kernel per pixel: [B, H, W, k * k]."""
    kernel_size = round(filters.shape[-1] ** 0.5)
    padded = functional.pad(frame, [kernel_size // 2] * 4)
    patches = padded.unfold(2, kernel_size, 1).unfold(3, kernel_size, 1)
    return (patches.flatten(-2) * filters[:, None]).sum(-1)


class Dfn(FramePredictor):
    """A recurrent encoder-decoder that emits a softmax filter for each pixel of the last frame.

    It is trained autoregressively, with a cross-entropy loss.
    """

    stored_names: ClassVar[dict[str, str]] = {
        "encoder": "encode",
        "transition": "remember",
        "decoder": "decode",
    }

    def __init__(
        self, frame_shape: list[int], network: NetworkSettings, pixels: PixelSettings
    ) -> None:
        super().__init__(frame_shape, network, pixels)
        width = pixels.width
        self.encoder = nn.Sequential(
            _build_conv_block(frame_shape[-1], width, kernel_size=5, stride=2),
            _build_conv_block(width, 2 * width, kernel_size=5, stride=2),
            _build_conv_block(2 * width, 4 * width),
        )
        self.transition = nn.Sequential(
            _build_conv_block(4 * width, 4 * width), _build_conv_block(4 * width, 4 * width)
        )
        self.norm = nn.GroupNorm(1, 4 * width)
        self.decoder = nn.Sequential(
            _build_conv_block(4 * width, 2 * width),
            nn.Upsample(scale_factor=2),
            _build_conv_block(2 * width, 2 * width),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(2 * width, pixels.kernel**2, 1),
        )
        self.to(memory_format=torch.channels_last)

    def _update_state(self, frame: Tensor, hidden: Tensor | None) -> Tensor:
        """Return the recurrent state after `frame`. `hidden` is None for the first frame."""
        feature_maps = self.encoder(frame.contiguous(memory_format=torch.channels_last))
        return self.norm(feature_maps if hidden is None else feature_maps + self.transition(hidden))

    def forward(
        self, clips: Tensor, *, context_length: int, progress: Tensor, noise: NoiseStream
    ) -> FrameLosses:
        target = clips[:, context_length:]
        frames = self._predict_frames(clips[:, :context_length], target.shape[1])
        predicted = torch.stack(list(frames), dim=1).contiguous().clamp(0, 1)
        log_likelihood = (
            target * (predicted + 1e-3).log() + (1 - target) * (1.001 - predicted).log()
        )
        return FrameLosses(-log_likelihood.flatten(1).mean(1))

    def generate_frames(
        self, past: Tensor, *, horizon: int, sample_count: int, noise: NoiseStream
    ) -> Iterator[Tensor]:
        for frame in self._predict_frames(past, horizon):
            yield frame.repeat_interleave(sample_count, 0)

    def _predict_frames(self, past: Tensor, horizon: int) -> Iterator[Tensor]:
        """Yield `horizon` frames after `past`, predicted autoregressively."""
        hidden = None
        *earlier_frames, frame = past.unbind(1)
        for earlier_frame in earlier_frames:
            hidden = self._update_state(earlier_frame, hidden)
        for _ in range(horizon):
            hidden = self._update_state(frame, hidden)
            filters = self.decoder(hidden).permute(0, 2, 3, 1).float().softmax(-1)
            frame = apply_local_filters(frame, filters)
            yield frame
