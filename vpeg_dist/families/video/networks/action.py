"""An action classifier, which measures whether predictions preserve their clip's class."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from vpeg_dist.nn.masks import get_visibility_mask

BASE_WIDTH = 32
FRAME_LAYER_WIDTHS = (BASE_WIDTH // 2, BASE_WIDTH, 2 * BASE_WIDTH, 2 * BASE_WIDTH)
KEYPOINT_LAYER_WIDTHS = (4 * BASE_WIDTH,) * 3


class ActionClassifier(nn.Module):
    """Map uint8 frames [B, T, H, W, C], or keypoints [B, T, J, 2] in pixels, to class logits.

    `input_shape` is the shape of one time step: [H, W, C] or [J, 2].
    """

    stored_names: ClassVar[dict[str, str]] = {"output_projection": "decide"}

    def __init__(self, input_shape: list[int], class_count: int) -> None:
        super().__init__()
        self.uses_frames = len(input_shape) == 3
        in_channels = 2 * input_shape[-1] if self.uses_frames else 5 * input_shape[0]
        self.layers = nn.Sequential()
        for out_channels in FRAME_LAYER_WIDTHS if self.uses_frames else KEYPOINT_LAYER_WIDTHS:
            self.layers.append(self._build_convolution(in_channels, out_channels))
            self.layers.extend([nn.GroupNorm(1, out_channels), nn.ReLU()])
            in_channels = out_channels
        self.output_projection = nn.Linear(in_channels, class_count)

    def _build_convolution(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a spatiotemporal convolution for frames, or a temporal one for keypoints."""
        if not self.uses_frames:
            return nn.Conv1d(in_channels, out_channels, kernel_size=5, padding=2)
        stride = (2 if in_channels == BASE_WIDTH else 1, 2, 2)
        return nn.Conv3d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1)

    def forward(self, clips: Tensor) -> Tensor:
        if self.uses_frames:
            values = clips / 255 - 0.5
            masks = []
        else:
            centered = clips - clips.nanmean((1, 2), keepdim=True)
            values = centered / (centered.square().nanmean((1, 2, 3), keepdim=True).sqrt() + 1e-6)
            masks = [get_visibility_mask(clips)]
        differences = 4 * values.diff(dim=1, prepend=values[:, :1])
        features = torch.cat([values, differences, *masks], dim=-1)
        if not self.uses_frames:
            features = features.flatten(2)
        feature_maps = self.layers(features.nan_to_num().movedim(-1, 1))
        return self.output_projection(feature_maps.flatten(2).mean(2)).float()
