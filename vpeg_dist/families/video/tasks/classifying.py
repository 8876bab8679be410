"""Training of the action classifier. A batch holds `clip` [B, T, ...] and `label` [B]."""

import torch
from torch import Tensor
from torch.nn import functional

from vpeg_dist.families.video.networks.action import ActionClassifier
from vpeg_dist.training.task import Batch, StepContext, Task


class ClassifyingTask(Task):
    """Minimize the cross-entropy of an `ActionClassifier` on real clips."""

    def __init__(self, input_shape: list[int], class_count: int) -> None:
        super().__init__()
        self.classifier = ActionClassifier(input_shape, class_count)
        self.loss_weights = {"cross_entropy": 1.0}

    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        logits = self.classifier(batch["clip"])
        return {"cross_entropy": functional.cross_entropy(logits, batch["label"], reduction="none")}

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.AdamW(self.parameters(), lr=0.003, weight_decay=0.05, fused=True)]
