"""Networks for appearance losses on reconstructions: a patch discriminator and a VGG distance."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_VGG_LAYER_COUNT = 64


class PatchDiscriminator(nn.Module):
    """Score overlapping patches of images [B, C, H, W]: [B, patch_count]."""

    def __init__(self, channel_count: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for in_channels, out_channels in pairwise([channel_count, width, 2 * width, 4 * width]):
            convolution = nn.Conv2d(in_channels, out_channels, kernel_size=4, stride=2, padding=1)
            self.layers.extend([convolution, nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(4 * width, 1, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        centered = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        return self.layers(centered).flatten(1).float()


def find_vgg_layers(weights: dict[str, Tensor]) -> list[int]:
    """Return the indices of the convolutions in `weights`, or [] if they are not a VGG's.

    In torchvision's layout a ReLU follows each convolution, so a difference above 2 between
    consecutive indices indicates a pooling layer.
    """
    layer_indices = []
    channel_count = 3
    for index in range(MAX_VGG_LAYER_COUNT):
        kernel = weights.get(f"features.{index}.weight")
        if kernel is not None:
            if kernel.shape[1:] != (channel_count, 3, 3) or f"features.{index}.bias" not in weights:
                return []
            layer_indices.append(index)
            channel_count = len(kernel)
    return layer_indices


class PerceptualDistance(nn.Module):
    """The mean absolute difference of a frozen VGG's activations, at layer 2 of each block."""

    channel_mean: Tensor
    channel_std: Tensor

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.layer_indices = find_vgg_layers(weights)
        buffers = {
            "channel_mean": torch.tensor(IMAGENET_MEAN)[:, None, None],
            "channel_std": torch.tensor(IMAGENET_STD)[:, None, None],
        }
        for index in self.layer_indices:
            buffers[f"weight{index}"] = weights[f"features.{index}.weight"].float()
            buffers[f"bias{index}"] = weights[f"features.{index}.bias"].float()
        # Non-persistent buffers are excluded from optimizers, checkpoints and stored models.
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def _compute_activations(self, images: Tensor) -> list[Tensor]:
        """Return each block's second activation for `images`, or the last if no block has two."""
        normalized = (images - self.channel_mean) / self.channel_std
        feature_maps = normalized.contiguous(memory_format=torch.channels_last)
        activations = []
        block_depth = 0
        for previous_index, index in pairwise([-2, *self.layer_indices]):
            if index - previous_index > 2:
                feature_maps = functional.max_pool2d(feature_maps, 2, ceil_mode=True)
                block_depth = 0
            kernel = self.get_buffer(f"weight{index}")
            bias = self.get_buffer(f"bias{index}")
            feature_maps = functional.conv2d(feature_maps, kernel, bias, padding=1).relu()
            block_depth += 1
            if block_depth == 2:
                activations.append(feature_maps)
        return activations or [feature_maps]

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        image_activations = self._compute_activations(images)
        target_activations = self._compute_activations(targets)
        distances = [
            (image_maps - target_maps).abs().float().mean((1, 2, 3))
            for image_maps, target_maps in zip(image_activations, target_activations, strict=True)
        ]
        return torch.stack(distances).mean(0)
