"""The interface of baselines that predict pixels directly. Clips are [B, T, C, H, W]."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from vpeg_dist.config.networks import NetworkSettings, PixelSettings
from vpeg_dist.nn.noise import NoiseStream


class FrameLosses(NamedTuple):
    """The losses of one training pass, each [B]."""

    reconstruction: Tensor
    divergence: Tensor | None = None


class FramePredictor(nn.Module):
    """Base class of models that predict frames from frames, without motion features or examples.

    Every subclass is constructed from `frame_shape` [S, S, C] and the two settings groups.

    Attributes:
        is_stochastic: Whether the model has a latent variable, and therefore a KL term.
    """

    is_stochastic: ClassVar[bool] = False

    def __init__(
        self, frame_shape: list[int], network: NetworkSettings, pixels: PixelSettings
    ) -> None:
        super().__init__()

    def forward(
        self, clips: Tensor, *, context_length: int, progress: Tensor, noise: NoiseStream
    ) -> FrameLosses:
        """Return the training losses.

        Args:
            clips: [B, M + H, C, S, S], the context frames followed by the target frames.
            context_length: M.
            progress: The completed fraction of the schedule, from 0 to 1.
            noise: The source of any random draws.
        """
        raise NotImplementedError

    def sample_frames(
        self, past: Tensor, horizon: int, sample_count: int, noise: NoiseStream
    ) -> Tensor:
        """Predict from the context `past` alone: [B * sample_count, horizon, C, H, W]."""
        frames = self.generate_frames(
            past,
            horizon=horizon,
            sample_count=sample_count,
            noise=noise.split_streams(sample_count),
        )
        return torch.stack(list(frames), dim=1)

    def generate_frames(
        self, past: Tensor, *, horizon: int, sample_count: int, noise: NoiseStream
    ) -> Iterator[Tensor]:
        """Yield each of `horizon` frames [B * sample_count, C, H, W], without retaining it.

        `noise` has one stream for each of the B * sample_count rows.
        """
        raise NotImplementedError


def compute_mean_squared_error(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the squared error [B] of `predicted`, averaged over every axis but the first."""
    return (predicted - target).square().flatten(1).mean(1)
