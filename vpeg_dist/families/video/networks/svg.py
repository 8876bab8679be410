"""SVG's encoder and decoder with skip connections (Denton and Fergus, 2018): Eq. 1-2 on BAIR.

Images are [B, C, S, S] in [0, 1], with S a power of two. Group normalization replaces SVG's batch
normalization, whose statistics would differ between workers.
"""

import math
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.config.networks import FeatureSettings
from vpeg_dist.nn.strided import DownsampleConv, UpsampleConv

FEATURE_HALF_RANGE = 32.0  # Features are stored in pairs, like the keypoints of a 64 px image.


def _build_conv_block(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    """Return `layer` followed by group normalization and a leaky ReLU."""
    norm = nn.GroupNorm(math.gcd(4, layer.out_channels), layer.out_channels)
    return nn.Sequential(layer, norm, nn.LeakyReLU(0.2, inplace=True))


def _build_conv_stack(channel_counts: list[int]) -> list[nn.Module]:
    """Return one 3 x 3 convolution block for each consecutive pair of `channel_counts`."""
    return [
        _build_conv_block(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False))
        for in_channels, out_channels in pairwise(channel_counts)
    ]


class Autoencoder(nn.Module):
    """A convolutional autoencoder with a skip connection at each resolution.

    Args:
        architecture: "dcgan" has one strided convolution per level. "vgg" has two or three
            convolutions and max pooling.
        frame_shape: [S, S, C].
        width: The number of channels at the first level.
        feature_size: F, the size of the bottleneck.
    """

    stored_names: ClassVar[dict[str, str]] = {
        "encoder_blocks": "down",
        "decoder_blocks": "up",
        "encoder_projection": "squeeze",
        "decoder_projection": "spread",
    }

    def __init__(
        self, *, architecture: str, frame_shape: list[int], width: int, feature_size: int
    ) -> None:
        super().__init__()
        self.is_vgg = architecture == "vgg"
        level_count = int(math.log2(frame_shape[0])) - 2
        widths = [width * min(8, 2**level) for level in range(level_count)]
        self.encoder_blocks = nn.ModuleList()
        self.decoder_blocks = nn.ModuleList()
        for level, (outer_width, inner_width) in enumerate(pairwise([frame_shape[-1], *widths])):
            self._add_level(level, outer_width, inner_width)
        self.encoder_projection = nn.Sequential(
            nn.Linear(16 * widths[-1], feature_size), nn.LayerNorm(feature_size)
        )
        self.decoder_projection = nn.Linear(feature_size, 16 * widths[-1])
        self.to(memory_format=torch.channels_last)

    def _add_level(self, level: int, outer_width: int, inner_width: int) -> None:
        """Add an encoder block from `outer_width` to `inner_width` channels, and its decoder.

        Level 0 is the outermost: its decoder block outputs the image's logits.
        """
        is_outermost = level == 0
        output_layer: nn.Conv2d | nn.ConvTranspose2d
        if self.is_vgg:
            inner_widths = [inner_width] * (2 if level < 2 else 3)
            encoder_layers = _build_conv_stack([outer_width, *inner_widths])
            self.encoder_blocks.append(nn.Sequential(*encoder_layers))
            output_layer = nn.Conv2d(inner_width, outer_width, 3, padding=1, bias=is_outermost)
            decoder_layers = _build_conv_stack([2 * inner_width, *inner_widths[1:]])
        else:
            self.encoder_blocks.append(_build_conv_block(DownsampleConv(outer_width, inner_width)))
            output_layer = UpsampleConv(2 * inner_width, outer_width, bias=is_outermost)
            decoder_layers = []
        if output_layer.bias is not None:
            # A mid-gray initial output on dark clips would drive every feature to one value.
            nn.init.constant_(output_layer.bias, -2.0)
        decoder_layers.append(output_layer if is_outermost else _build_conv_block(output_layer))
        self.decoder_blocks.insert(0, nn.Sequential(*decoder_layers))

    def encode_images(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the features [B, F] of `images`, in (-1, 1), and each level's skip tensor."""
        feature_maps = images.contiguous(memory_format=torch.channels_last)
        skips = []
        for block in self.encoder_blocks:
            skips.append(block(feature_maps))
            feature_maps = functional.max_pool2d(skips[-1], 2) if self.is_vgg else skips[-1]
        features = self.encoder_projection(feature_maps.permute(0, 2, 3, 1).flatten(1))
        return features.float().tanh(), skips

    def decode_features(self, features: Tensor, skips: list[Tensor]) -> Tensor:
        """Decode `features` [B, T, F] with the appearance in `skips`: [B, T, C, S, S]."""
        batch_size, frame_count = features.shape[:2]
        hidden = functional.leaky_relu(self.decoder_projection(features), 0.2)
        feature_maps = hidden.view(batch_size * frame_count, 4, 4, -1).permute(0, 3, 1, 2)
        for block, skip in zip(self.decoder_blocks, reversed(skips), strict=True):
            if self.is_vgg:
                feature_maps = functional.interpolate(feature_maps, scale_factor=2)
            repeated_skip = repeat_feature_maps(skip, frame_count)
            feature_maps = block(torch.cat([feature_maps, repeated_skip], dim=1))
        return feature_maps.float().sigmoid().unflatten(0, (batch_size, frame_count))


def repeat_feature_maps(feature_maps: Tensor, repeat_count: int) -> Tensor:
    """Repeat each row of `feature_maps` [B, C, H, W], preserving the channels-last layout."""
    rows = feature_maps.permute(0, 2, 3, 1)[:, None].expand(-1, repeat_count, -1, -1, -1)
    return rows.flatten(0, 1).permute(0, 3, 1, 2)


class SvgDisentangler(nn.Module):
    """The autoencoder with `KeypointDisentangler`'s interface, so that every predictor applies."""

    stored_names: ClassVar[dict[str, str]] = {"autoencoder": "network"}

    def __init__(self, frame_shape: list[int], settings: FeatureSettings) -> None:
        super().__init__()
        self.autoencoder = Autoencoder(
            architecture=settings.decoder,
            frame_shape=frame_shape,
            width=settings.width,
            feature_size=2 * settings.points,
        )

    def locate_keypoints(self, images: Tensor) -> Tensor:
        """Return the features of `images` in the form of keypoints: [B, J, 2]."""
        features, _ = self.autoencoder.encode_images(images)
        return _to_keypoints(features)

    def decode_frames(self, image: Tensor, keypoints: Tensor, target_keypoints: Tensor) -> Tensor:
        """Decode `target_keypoints` [B, T, J, 2] with the appearance of `image`: [B, T, C, S, S].

        `keypoints` is unused, because the skip tensors of `image` hold its appearance.
        """
        features = target_keypoints.flatten(2) / FEATURE_HALF_RANGE - 1
        _, skips = self.autoencoder.encode_images(image)
        return self.autoencoder.decode_features(features, skips)

    def forward(self, pair: Tensor) -> tuple[Tensor, Tensor]:
        """Return a reconstruction of `pair[:, 1]`, and the keypoints of `pair[:, 0]`."""
        features, skips = self.autoencoder.encode_images(pair.transpose(0, 1).flatten(0, 1))
        source_features, target_features = features.chunk(2)
        # Slice with the channels last, or the gradient would have the slower contiguous layout.
        skips = [skip.movedim(1, -1)[: len(pair)].movedim(-1, 1) for skip in skips]
        reconstruction = self.autoencoder.decode_features(target_features[:, None], skips)[:, 0]
        return reconstruction, _to_keypoints(source_features)


def _to_keypoints(features: Tensor) -> Tensor:
    """Convert `features` [B, 2 J] in (-1, 1) to pixel coordinates [B, J, 2]."""
    return ((features + 1) * FEATURE_HALF_RANGE).unflatten(-1, (-1, 2))
