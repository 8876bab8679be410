"""Training of the disentangler.

A batch holds `pair`: uint8 [B, 2, H, W, C], two frames of one clip.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.config.networks import FeatureSettings
from vpeg_dist.config.training import OptimizerSettings
from vpeg_dist.families.video.networks.appearance import PatchDiscriminator, PerceptualDistance
from vpeg_dist.families.video.networks.disentangler import (
    build_disentangler,
    compute_concentration_loss,
    to_images,
)
from vpeg_dist.nn.losses import compute_discriminator_hinge_loss, compute_generator_hinge_loss
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.training.optimizers import create_optimizers
from vpeg_dist.training.task import Batch, StepContext, Task, call_with_frozen_parameters

CONCENTRATION_WEIGHT = 0.01  # The weight of the loss that is logged as "spread".
WEIGHT_DECAY = 0.1


class DisentanglingTask(Task):
    """Eq. 2: reconstruct a frame from its motion features and another frame's appearance.

    Args:
        frame_shape: [H, W, C].
        settings: The disentangler's architecture, loss weights and optimizer.
        vgg_weights: A VGG's weights in torchvision's layout, which enable the perceptual loss.
    """

    def __init__(
        self,
        frame_shape: list[int],
        settings: FeatureSettings,
        vgg_weights: dict[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.disentangler = build_disentangler(frame_shape, settings)
        self.critic = (
            PatchDiscriminator(frame_shape[-1], settings.width) if settings.adversarial else None
        )
        self.perceptual_distance = PerceptualDistance(vgg_weights) if vgg_weights else None
        loss_weights = {
            "reconstruction": 1.0,
            "spread": CONCENTRATION_WEIGHT * (settings.decoder == "warp"),
            "perceptual": settings.perceptual * bool(vgg_weights),
            "discriminator": float(settings.adversarial > 0),
            "generator": settings.adversarial,
        }
        self.loss_weights = {name: weight for name, weight in loss_weights.items() if weight}

    def forward(self, batch: Batch, context: StepContext | None = None) -> dict[str, Tensor]:
        """Return the losses of `batch`. Without `context`, the batch is not augmented."""
        pair = to_images(batch["pair"])
        if self.settings.augment and context is not None:
            pair = _augment_pair(pair, context.noise)
        reconstruction, keypoints = self.disentangler(pair)
        target = pair[:, 1]
        losses = {"reconstruction": (reconstruction - target).square().mean((1, 2, 3))}
        if "spread" in self.loss_weights:
            losses["spread"] = compute_concentration_loss(pair[:, 0], keypoints)
        if self.perceptual_distance is not None:
            losses["perceptual"] = self.perceptual_distance(reconstruction, target)
        if self.critic is not None:
            losses |= _compute_adversarial_losses(self.critic, reconstruction, target)
        return losses

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        momentum = 0.5 if self.critic else 0.9
        if self.settings.optimiser == "muon":
            optimizer_settings = OptimizerSettings(
                kind="muon", lr=self.settings.lr, momentum=momentum, weight_decay=WEIGHT_DECAY
            )
            return create_optimizers(self, self.disentangler, optimizer_settings)
        adam = torch.optim.Adam(
            self.parameters(), lr=self.settings.lr, betas=(momentum, 0.95), eps=1e-12, fused=True
        )
        return [adam]

    def get_compile_targets(self) -> list[nn.Module]:
        return [self.disentangler]


def _compute_adversarial_losses(
    critic: PatchDiscriminator, reconstruction: Tensor, target: Tensor
) -> dict[str, Tensor]:
    """Return the hinge losses [B] of `critic` and of the generator of `reconstruction`."""
    real_scores, fake_scores = critic(torch.cat([target, reconstruction.detach()])).chunk(2)
    patch_losses = compute_discriminator_hinge_loss(
        real_scores.flatten(), fake_scores.reshape(-1, 1)
    )
    return {
        "discriminator": patch_losses.view_as(real_scores).mean(1),
        "generator": compute_generator_hinge_loss(
            call_with_frozen_parameters(critic, reconstruction)
        ),
    }


def _augment_pair(pair: Tensor, noise: NoiseStream) -> Tensor:
    """Apply one random flip, zoom, shift and color change to both images of each `pair`.

    `pair` is [B, 2, C, H, W]. Augmentation reduces overfitting on data with few subjects.
    """
    channel_count = pair.shape[2]
    with torch.autocast(pair.device.type, enabled=False):
        flip, zoom, x_shift, y_shift = (2 * noise.draw_uniform(4) - 1).unbind(1)
        scale = 1 + 0.1 * zoom
        zero = torch.zeros_like(zoom)
        matrix_entries = [scale * flip.sign(), zero, 0.1 * x_shift, zero, scale, 0.06 * y_shift]
        affine_matrices = torch.stack(matrix_entries, dim=1).view(-1, 2, 3)
        planes = pair.flatten(1, 2)
        grid = functional.affine_grid(affine_matrices, [*planes.shape], align_corners=False)
        warped = functional.grid_sample(
            planes, grid, padding_mode="reflection", align_corners=False
        )
        gain = 1 + 0.15 * (2 * noise.draw_uniform(1, channel_count, 1, 1) - 1)
        channel_order = noise.draw_uniform(1, channel_count, 1, 1).argsort(2)
        return (warped.view_as(pair) * gain).clamp(max=1).take_along_dim(channel_order, 2)
