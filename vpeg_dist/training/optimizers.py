"""Assignment of a task's parameters to AdamW and Muon.

A module class may declare `adam_attributes: ClassVar[tuple[str, ...]]`. It names attributes
(parameters, submodules or None) whose parameters are never assigned to Muon.
"""

from collections.abc import Iterator

import torch
from torch import nn

from vpeg_dist.config.training import OptimizerSettings
from vpeg_dist.training.muon import Muon

MIN_MUON_MATRIX_SIDE = 16
MIN_MUON_KERNEL_SIDE = 8  # For a convolution kernel, flattened to one row per output channel.
ADAM_LEARNING_RATE_DIVISOR = 3  # Applies only when Muon is in use.
ADAM_BETA2 = 0.98


def create_optimizers(
    task: nn.Module, main_network: nn.Module, settings: OptimizerSettings
) -> list[torch.optim.Optimizer]:
    """Return AdamW, followed by Muon if any parameter is assigned to it.

    Args:
        task: The module whose parameters are all to be optimized.
        main_network: The submodule of `task` whose hidden matrices go to Muon.
        settings: Hyperparameters. Muon is used only if `settings.kind` is "muon".
    """
    muon_parameters = _select_muon_parameters(main_network) if settings.kind == "muon" else []
    muon_ids = set(map(id, muon_parameters))
    adam = torch.optim.AdamW(
        [parameter for parameter in task.parameters() if id(parameter) not in muon_ids],
        lr=settings.lr / (ADAM_LEARNING_RATE_DIVISOR if muon_parameters else 1),
        betas=(settings.momentum, ADAM_BETA2),
        weight_decay=settings.weight_decay,
        fused=True,
    )
    if not muon_parameters:
        return [adam]
    return [adam, Muon(muon_parameters, settings.lr, settings.weight_decay)]


def _select_muon_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Return the large matrices of `network` that no `adam_attributes` declaration excludes."""
    excluded_ids = set(map(id, _iterate_adam_parameters(network)))
    return [
        parameter
        for parameter in network.parameters()
        if id(parameter) not in excluded_ids and _is_large_matrix(parameter)
    ]


def _iterate_adam_parameters(network: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the parameters named by `adam_attributes` in `network` and its submodules."""
    for module in network.modules():
        for attribute_name in getattr(module, "adam_attributes", ()):
            attribute = getattr(module, attribute_name)
            if isinstance(attribute, nn.Module):
                yield from attribute.parameters()
            elif attribute is not None:
                yield attribute


def _is_large_matrix(parameter: nn.Parameter) -> bool:
    if parameter.dim() < 2:
        return False
    min_side = MIN_MUON_MATRIX_SIDE if parameter.dim() == 2 else MIN_MUON_KERNEL_SIDE
    return min(parameter.flatten(1).shape) >= min_side
