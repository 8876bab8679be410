"""The interface between a model and the trainer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vpeg_dist.config.training import OptimizerSettings
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.training.optimizers import create_optimizers

Batch = dict[str, Tensor]


class StepContext(NamedTuple):
    """The state of one training step, on the device.

    Attributes:
        step: The zero-based step index, as a scalar.
        progress: `step` divided by the step count, as a scalar from 0 to 1.
        noise: One random stream for each row of the batch.
    """

    step: Tensor
    progress: Tensor
    noise: NoiseStream


class Task(nn.Module):
    """Networks, their optimizers and their named losses.

    The trainer minimizes the weighted sum of the losses with one backward pass, so a loss must not
    propagate gradients to parameters that it should not update.

    Attributes:
        loss_weights: The weight of each loss that `forward` returns, by name.
        max_gradient_norm: The clipping threshold, applied to each child network separately.
        supports_cuda_graphs: Whether every step launches the same kernels and reads nothing back
            from the device.
    """

    loss_weights: dict[str, float]
    max_gradient_norm: float = 1.0
    supports_cuda_graphs = True

    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        """Return each named loss as [B], one value for each row of `batch`."""
        raise NotImplementedError

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return new optimizers, set to their peak learning rates."""
        raise NotImplementedError

    def get_compile_targets(self) -> list[nn.Module]:
        """Return the networks that benefit from `torch.compile`. Each must trace as one graph."""
        return []


class SingleNetworkTask(Task):
    """A task whose stored model is the single module `network`."""

    def __init__(self, network: nn.Module, optimizer_settings: OptimizerSettings) -> None:
        super().__init__()
        self.network: Any = network
        self.optimizer_settings = optimizer_settings
        self.max_gradient_norm = optimizer_settings.clip

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        return create_optimizers(self, self.network, self.optimizer_settings)


def call_with_frozen_parameters(network: nn.Module, *inputs: Tensor) -> Tensor:
    """Call `network` so that gradients flow to `inputs` but not to its parameters."""
    detached = {name: parameter.detach() for name, parameter in network.named_parameters()}
    output: Tensor = torch.func.functional_call(network, detached, inputs)
    return output
