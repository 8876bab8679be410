"""Training of a pixel-space baseline. A batch holds `clip`: uint8 [B, M + H, S, S, C]."""

import torch
from torch import Tensor

from vpeg_dist.config.networks import NetworkSettings, PixelSettings
from vpeg_dist.config.training import LossSettings, OptimizerSettings
from vpeg_dist.families.video.baselines.base import FramePredictor
from vpeg_dist.families.video.networks.disentangler import to_images
from vpeg_dist.training.optimizers import create_optimizers
from vpeg_dist.training.task import Batch, StepContext, Task


class PixelPredictionTask(Task):
    """Minimize a frame predictor's reconstruction loss and, if it is stochastic, its KL term."""

    def __init__(
        self,
        *,
        predictor_class: type[FramePredictor],
        frame_shape: list[int],
        network: NetworkSettings,
        pixels: PixelSettings,
        context_length: int,
        loss: LossSettings,
        optimizer: OptimizerSettings,
    ) -> None:
        super().__init__()
        self.predictor = predictor_class(frame_shape, network, pixels)
        self.context_length = context_length
        self.optimizer_settings = optimizer
        self.max_gradient_norm = optimizer.clip
        self.loss_weights = {"reconstruction": loss.reconstruction}
        if self.predictor.is_stochastic:
            self.loss_weights["divergence"] = loss.divergence

    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        losses = self.predictor(
            to_images(batch["clip"]),
            context_length=self.context_length,
            progress=context.progress,
            noise=context.noise,
        )
        return {"reconstruction": losses.reconstruction, "divergence": losses.divergence}

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        return create_optimizers(self, self.predictor, self.optimizer_settings)
