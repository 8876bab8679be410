"""Device selection."""

import torch


def get_default_device() -> torch.device:
    """Return the CUDA device if this process has one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
