"""Muon (Jordan et al., 2024): momentum with an approximately orthogonalized update per matrix.

`torch.optim.Muon` processes one matrix at a time and always in bfloat16. These networks have many
small matrices, so it costs more than their forward pass, and its rounding makes runs on different
numbers of workers diverge.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_STEP_COUNT = 5
MIN_BFLOAT16_ELEMENT_COUNT = 1 << 15  # Under autocast, smaller matrices gain nothing from it.


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [n, rows, columns], rows <= columns, towards 1."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


class Muon(torch.optim.Optimizer):
    """Update `matrices` in batches of equal shape.

    A convolution kernel is treated as a matrix with one row per output channel.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        matrices_by_shape = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[_to_wide_matrix(matrix).shape].append(matrix)
        groups = [{"params": parameters} for parameters in matrices_by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([_to_wide_matrix(matrix.grad) for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - MOMENTUM)
            device_type = gradients.device.type
            uses_bfloat16 = (
                torch.is_autocast_enabled(device_type)
                and gradients[0].numel() >= MIN_BFLOAT16_ELEMENT_COUNT
            )
            with torch.autocast(device_type, torch.bfloat16, enabled=uses_bfloat16):
                updates = orthogonalize_matrices(gradients.lerp_(momentum, MOMENTUM))
            learning_rate = torch.as_tensor(group["lr"])
            decay_factor = 1 - learning_rate * group["weight_decay"]
            for matrix, wide_update in zip(matrices, updates, strict=True):
                aspect_ratio = len(matrix) / matrix[0].numel()
                update = (wide_update.T if aspect_ratio > 1 else wide_update).reshape(matrix.shape)
                scale = max(1, aspect_ratio) ** 0.5
                matrix.mul_(decay_factor).addcmul_(update, learning_rate, value=-scale)


def _to_wide_matrix(tensor: Tensor) -> Tensor:
    """Flatten `tensor` to two dimensions, transposed if it has more rows than columns."""
    matrix = tensor.flatten(1)
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
