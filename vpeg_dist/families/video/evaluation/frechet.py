"""Fréchet video distance (Unterthiner et al., 2018)."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from vpeg_dist.nn.torch_internals import load_torchscript
from vpeg_dist.utils.errors import VpegError, require

I3D_FRAME_SIZE = 224
I3D_MIN_FRAME_COUNT = 10
I3D_LOGIT_COUNT = 400


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the squared distance between Gaussians fitted to the rows of `first` and `second`.

    The trace of the covariances' geometric mean is the nuclear norm of their roots' product.
    """
    first = np.asarray(first, np.float64)
    second = np.asarray(second, np.float64)
    first_root = _compute_covariance_root(first)
    second_root = _compute_covariance_root(second)
    cross_trace = np.linalg.norm(first_root.T @ second_root, "nuc")
    covariance_term = np.square(first_root).sum() + np.square(second_root).sum() - 2 * cross_trace
    mean_term = np.square(first.mean(0) - second.mean(0)).sum()
    return float(mean_term + max(covariance_term, 0))


def _compute_covariance_root(rows: np.ndarray) -> np.ndarray:
    """Return a square root of the covariance of the float64 `rows`.

    The eigendecomposition remains stable when the covariance is singular.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(rows, rowvar=False)))
    return eigenvectors * np.sqrt(eigenvalues.clip(0))


@cache
def _load_i3d(path: str, device: torch.device) -> Any:
    """Load I3D from `path`. Its reference weights are published only as TorchScript."""
    return load_torchscript(path, device).eval()


@torch.inference_mode()
def compute_i3d_logits(path: str, frames: np.ndarray, device: torch.device) -> np.ndarray:
    """Return the 400 logits of the I3D file `path` for the uint8 `frames` [T, H, W, C]."""
    images = torch.tensor(frames, device=device).movedim(-1, 1).expand(-1, 3, -1, -1) / 127.5 - 1
    resized = functional.interpolate(images, (I3D_FRAME_SIZE, I3D_FRAME_SIZE), mode="bilinear")
    video = resized.transpose(0, 1)[None].contiguous()
    try:
        logits = _load_i3d(path, device)(video, rescale=False, resize=False, return_features=True)
    except (RuntimeError, ValueError, torch.jit.Error) as error:
        cause = str(error).strip().splitlines()[0]
        raise VpegError(
            f"metrics.i3d_file: {path} is not a valid I3D TorchScript file: {cause}"
        ) from None
    require(
        logits.shape == (1, I3D_LOGIT_COUNT),
        f"metrics.i3d_file: {path} returned logits of shape {list(logits.shape)}; "
        f"expected [1, {I3D_LOGIT_COUNT}].",
    )
    return np.asarray(logits[0].cpu())
