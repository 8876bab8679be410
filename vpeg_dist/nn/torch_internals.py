"""Adapters for every private torch API that the package uses."""

import warnings
from typing import Any

import torch
from torch.jit import _serialization


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU computes in bfloat16 natively, without emulation."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def load_torchscript(path: str, device: torch.device) -> Any:
    """Load the TorchScript module at `path` onto `device`, without deprecation warnings."""
    with warnings.catch_warnings(action="ignore"):
        return _serialization.load(path, device)
