"""Learned keypoints, and decoders that render an image at new keypoints (paper, section 3.1).

Images are [B, C, H, W] in [0, 1]. Keypoints are (x, y) in pixels. No layer mixes the rows of a
batch, and the locator processes one frame at a time, so no feature depends on a later frame.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.config.networks import FeatureSettings
from vpeg_dist.families.video.networks.svg import SvgDisentangler

HEATMAP_STD = 0.05  # Of a keypoint's Gaussian heatmap, as a fraction of the image width.


def to_images(frames: Tensor) -> Tensor:
    """Convert uint8 `frames` [..., H, W, C] to images [..., C, H, W] in [0, 1]."""
    return frames.movedim(-1, -3) / 255


def _build_conv_block(
    in_channels: int, out_channels: int, *, stride: int = 1, dilation: int = 1
) -> nn.Module:
    """Return a 3 x 3 convolution followed by group normalization and SiLU."""
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size=3, stride=stride, padding=dilation, dilation=dilation
    )
    return nn.Sequential(layer, nn.GroupNorm(1, out_channels), nn.SiLU())


def _resize_feature_maps(feature_maps: Tensor, reference: Tensor) -> Tensor:
    """Resize `feature_maps` bilinearly to the height and width of `reference`."""
    return functional.interpolate(feature_maps, reference.shape[-2:], mode="bilinear")


def _compute_cell_centers(cell_count: int, pixel_count: int, device: torch.device) -> Tensor:
    """Return the pixel coordinates of `cell_count` cells that cover `pixel_count` pixels."""
    return (torch.arange(cell_count, device=device) + 0.5) * (pixel_count / cell_count) - 0.5


def _render_log_heatmaps(keypoints: Tensor, map_size: torch.Size, image_size: torch.Size) -> Tensor:
    """Return the logarithm of a Gaussian at each of `keypoints` [B, J, 2]: [B, J, *map_size].

    The maps cover an image whose height and width are `image_size`.
    """
    x_centers = _compute_cell_centers(map_size[1], image_size[1], keypoints.device)
    y_centers = _compute_cell_centers(map_size[0], image_size[0], keypoints.device)
    squared_dx = (x_centers - keypoints[..., :1]).square()
    squared_dy = (y_centers - keypoints[..., 1:]).square()
    variance = (HEATMAP_STD * image_size[1]) ** 2
    return (squared_dy[..., None] + squared_dx[..., None, :]) / (-2 * variance)


class KeypointLocator(nn.Module):
    """Locate each keypoint as the soft argmax of a heatmap.

    The warp decoder needs sub-pixel accuracy, so its heatmaps have full resolution and are exactly
    translation-equivariant. Distinguishing several keypoints needs a large receptive field, which
    the coarse branch provides.
    """

    stored_names: ClassVar[dict[str, str]] = {"fine_branch": "fine", "coarse_branch": "coarse"}

    def __init__(self, channel_count: int, settings: FeatureSettings) -> None:
        super().__init__()
        width = settings.width
        keypoint_count = settings.points
        self.fine_branch = None
        self.coarse_branch = None
        if settings.decoder == "warp":
            self.fine_branch = nn.Sequential(
                nn.Conv2d(channel_count, width, 3, padding=1),
                nn.ReLU(inplace=True),
                nn.Conv2d(width, keypoint_count, 1, bias=False),
            )
        if settings.decoder != "warp" or keypoint_count > 1:
            self.coarse_branch = nn.Sequential(
                _build_conv_block(channel_count, width, stride=2),
                _build_conv_block(width, 2 * width, stride=2),
                _build_conv_block(2 * width, 2 * width, dilation=2),
                _build_conv_block(2 * width, 2 * width, dilation=3),
                nn.Conv2d(2 * width, keypoint_count, 1, bias=False),
            )

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        branches = (self.fine_branch, self.coarse_branch)
        branch_logits = [branch(images).float() for branch in branches if branch]
        logits = branch_logits[0]
        if len(branch_logits) > 1:
            logits = logits + _resize_feature_maps(branch_logits[1], logits)
        with torch.autocast(images.device.type, enabled=False):
            heatmaps = logits.flatten(2).softmax(-1).view(logits.shape)
            x_centers = _compute_cell_centers(heatmaps.shape[3], images.shape[3], images.device)
            y_centers = _compute_cell_centers(heatmaps.shape[2], images.shape[2], images.device)
            return torch.stack([heatmaps.sum(2) @ x_centers, heatmaps.sum(3) @ y_centers], dim=-1)


def compute_concentration_loss(image: Tensor, keypoints: Tensor) -> Tensor:
    """Return the brightness-weighted mean squared distance [B] of pixels to the nearest keypoint.

    Any location on an object would warp it equally well. This loss is minimal at the object's
    centroid, which is comparable between objects, so one object's track can guide another's.
    """
    image_size = image.shape[-2:]
    brightness = image.mean(1)
    squared_distances = -_render_log_heatmaps(keypoints, image_size, image_size).amax(1)
    return (squared_distances * brightness).sum((1, 2)) / (brightness.sum((1, 2)) + 1e-6)


class WarpDecoder(nn.Module):
    """Assign each pixel to its nearest keypoint's layer, and translate the layer with it."""

    def forward(self, image: Tensor, keypoints: Tensor, target_keypoints: Tensor) -> Tensor:
        batch_size, channel_count, height, width = image.shape
        image_size = image.shape[-2:]
        assignments = _render_log_heatmaps(keypoints, image_size, image_size).softmax(1)
        layers = assignments[:, :, None] * image[:, None]
        offsets = (keypoints[:, None] - target_keypoints).transpose(1, 2).flatten(0, 1)
        dx, dy = offsets[..., None].unbind(-2)
        grid_x = (2 * (torch.arange(width, device=dx.device) + dx) + 1) / width - 1
        grid_y = (2 * (torch.arange(height, device=dy.device) + dy) + 1) / height - 1
        # Adding a row term and a column term is much faster than stacking coordinate pairs.
        grid_row = torch.stack([grid_x, torch.zeros_like(grid_x)], dim=-1).flatten(-2)[:, :, None]
        y_mask = (torch.arange(2 * width, device=dy.device) % 2).float()
        grid = torch.addcmul(grid_row, grid_y[..., None], y_mask).view(len(dx), -1, width, 2)
        warped = functional.grid_sample(layers.flatten(0, 1), grid, align_corners=False)
        frame_count = target_keypoints.shape[1]
        warped = warped.view(batch_size, -1, channel_count, frame_count, height, width)
        composite = warped[:, 0] if warped.shape[1] == 1 else warped.sum(1).clamp(max=1)
        return composite.transpose(1, 2)


class TranslatorDecoder(nn.Module):
    """Synthesize the changed pixels, and blend them into the image by a mask (Kim et al., 2019)."""

    stored_names: ClassVar[dict[str, str]] = {
        "half_resolution_encoder": "to_half",
        "quarter_resolution_encoder": "to_quarter",
        "bottleneck": "imagine",
        "output_head": "paint",
    }

    def __init__(self, channel_count: int, settings: FeatureSettings) -> None:
        super().__init__()
        width = settings.width
        self.half_resolution_encoder = _build_conv_block(channel_count, width, stride=2)
        self.quarter_resolution_encoder = _build_conv_block(width, 2 * width, stride=2)
        self.bottleneck = nn.Sequential(
            _build_conv_block(2 * width + 2 * settings.points, 2 * width),
            _build_conv_block(2 * width, 2 * width, dilation=2),
            _build_conv_block(2 * width, 2 * width, dilation=3),
            _build_conv_block(2 * width, width),
        )
        self.output_head = nn.Sequential(
            _build_conv_block(2 * width, width),
            nn.Conv2d(width, 4 * (channel_count + 1), 3, padding=1),
            nn.PixelShuffle(2),
        )

    def forward(self, image: Tensor, keypoints: Tensor, target_keypoints: Tensor) -> Tensor:
        image = image.contiguous(memory_format=torch.channels_last)
        frame_count = target_keypoints.shape[1]
        image_size = image.shape[-2:]
        half_maps = self.half_resolution_encoder(image)
        quarter_maps = self.quarter_resolution_encoder(half_maps)
        map_size = quarter_maps.shape[-2:]
        source_heatmaps = _render_log_heatmaps(keypoints, map_size, image_size).exp()
        source_maps = torch.cat([quarter_maps, source_heatmaps], dim=1)
        flat_targets = target_keypoints.flatten(0, 1)
        target_heatmaps = _render_log_heatmaps(flat_targets, map_size, image_size).exp()
        hidden = torch.cat([source_maps.repeat_interleave(frame_count, 0), target_heatmaps], dim=1)
        hidden = _resize_feature_maps(self.bottleneck(hidden), half_maps)
        hidden = torch.cat([hidden, half_maps.repeat_interleave(frame_count, 0)], dim=1)
        outputs = self.output_head(hidden)[..., : image_size[0], : image_size[1]].float().sigmoid()
        mask, synthesized = outputs.unflatten(0, (-1, frame_count)).tensor_split([1], dim=2)
        return torch.lerp(image[:, None], synthesized, mask)


class KeypointDisentangler(nn.Module):
    """A keypoint locator (the paper's phi_dse) and a frame decoder (its phi_dec)."""

    stored_names: ClassVar[dict[str, str]] = {"locator": "locate", "decoder": "decode"}

    def __init__(self, channel_count: int, settings: FeatureSettings) -> None:
        super().__init__()
        self.locator = KeypointLocator(channel_count, settings)
        uses_warp = settings.decoder == "warp"
        self.decoder = WarpDecoder() if uses_warp else TranslatorDecoder(channel_count, settings)

    def locate_keypoints(self, images: Tensor) -> Tensor:
        """Return the keypoints [B, J, 2] of `images` [B, C, H, W]."""
        return self.locator(images)

    def decode_frames(self, image: Tensor, keypoints: Tensor, target_keypoints: Tensor) -> Tensor:
        """Render `image` at each set of target keypoints: [B, T, C, H, W].

        Args:
            image: [B, C, H, W], the source of the appearance.
            keypoints: [B, J, 2], the keypoints of `image`.
            target_keypoints: [B, T, J, 2].
        """
        return self.decoder(image, keypoints, target_keypoints)

    def forward(self, pair: Tensor) -> tuple[Tensor, Tensor]:
        """Return a reconstruction of `pair[:, 1]`, and the keypoints of `pair[:, 0]`.

        `pair` is [B, 2, C, H, W].
        """
        keypoints = self.locate_keypoints(pair.flatten(0, 1)).unflatten(0, (-1, 2))
        reconstruction = self.decode_frames(pair[:, 0], keypoints[:, 0], keypoints[:, 1:])[:, 0]
        return reconstruction, keypoints[:, 0]


Disentangler = KeypointDisentangler | SvgDisentangler


def build_disentangler(frame_shape: list[int], settings: FeatureSettings) -> Disentangler:
    """Return an untrained disentangler for frames of `frame_shape` [H, W, C]."""
    if settings.is_vector:
        return SvgDisentangler(frame_shape, settings)
    return KeypointDisentangler(frame_shape[-1], settings)
