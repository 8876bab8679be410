"""Masks for coordinate tensors in which NaN marks a missing point."""

from torch import Tensor


def get_visibility_mask(points: Tensor) -> Tensor:
    """Return a mask [..., 1] that is 0 where a point of `points` [..., D] is NaN, else 1."""
    return 1 - points[..., :1].isnan().float()
