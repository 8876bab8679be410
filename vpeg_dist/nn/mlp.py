"""Multilayer perceptrons."""

from torch import nn


def build_mlp(input_size: int, width: int, output_size: int) -> nn.Module:
    """Return an MLP with one hidden SiLU layer of `width` units."""
    return nn.Sequential(nn.Linear(input_size, width), nn.SiLU(), nn.Linear(width, output_size))
