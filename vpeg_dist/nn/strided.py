"""DCGAN's 4 x 4 convolutions of stride 2, which a CPU computes much faster as matrix products.

In channels-last layout each weight is already the required matrix. `_UnfoldPatches` and
`_FoldPatches` are adjoint, so each is the other's backward pass.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _UnfoldPatches(torch.autograd.Function):
    """Convert feature maps [B, 2 H, 2 W, C] to their overlapping patches [B, H, W, 16 C]."""

    @staticmethod
    def forward(ctx: Any, feature_maps: Tensor) -> Tensor:
        padded = functional.pad(feature_maps, (0, 0, 1, 1, 1, 1))
        return padded.unfold(1, 4, 2).unfold(2, 4, 2).movedim(3, -1).flatten(3)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Tensor:
        return _FoldPatches.apply(output_gradient)


class _FoldPatches(torch.autograd.Function):
    """Sum patches [B, H, W, 16 C] into feature maps [B, 2 H, 2 W, C].

    One quadrant of every patch is added at a time, because those do not overlap.
    """

    @staticmethod
    def forward(ctx: Any, patches: Tensor) -> Tensor:
        batch_size, height, width, patch_size = patches.shape
        quadrants = patches.reshape(batch_size, height, width, 2, 2, 2, patch_size // 8)
        quadrants = quadrants.transpose(2, 4)
        padded = patches.new_zeros(batch_size, height + 1, 2, width + 1, patch_size // 8)
        for y, x in product(range(2), repeat=2):
            padded[:, y : y + height, :, x : x + width].add_(quadrants[:, :, :, y, :, x])
        padded = padded.view(batch_size, 2 * height + 2, 2 * width + 2, -1)
        return padded[:, 1:-1, 1:-1].contiguous()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Tensor:
        return _UnfoldPatches.apply(output_gradient)


class DownsampleConv(nn.Conv2d):
    """A convolution that halves the height and the width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size=4, stride=2, padding=1, bias=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        if not feature_maps.is_cpu:
            return super().forward(feature_maps)
        patches = _UnfoldPatches.apply(feature_maps.movedim(1, -1))
        return (patches @ self.weight.movedim(1, -1).flatten(1).T).movedim(-1, 1)


class UpsampleConv(nn.ConvTranspose2d):
    """A transposed convolution that doubles the height and the width."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool) -> None:
        super().__init__(in_channels, out_channels, kernel_size=4, stride=2, padding=1, bias=bias)

    def forward(self, feature_maps: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not feature_maps.is_cpu:
            return super().forward(feature_maps)
        patches = feature_maps.movedim(1, -1) @ self.weight.movedim(1, -1).flatten(1)
        upsampled = _FoldPatches.apply(patches)
        return (upsampled if self.bias is None else upsampled + self.bias).movedim(-1, 1)
