"""Validation of the numbers and arrays that users pass to a trained model."""

from typing import Any

import numpy as np

from vpeg_dist.utils.errors import VpegError, require


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> None:
    """Raise `VpegError` unless `value` is an integer from `minimum` to `maximum`."""
    require(
        isinstance(value, int | np.integer) and minimum <= value <= maximum,
        f"{name}: must be an integer from {minimum} to {maximum}, not {value!r}.",
    )


def validate_array(
    name: str, value: Any, expected_shape: list[int | str], allow_nan: bool = False
) -> np.ndarray:
    """Return `value` as a finite, non-empty float32 array.

    Only the rank and the last length of `expected_shape` are enforced; its other entries name the
    axes in the error message.
    """
    expectation = f"{name}: must be numbers of shape [{', '.join(map(str, expected_shape))}]"
    try:
        array = np.asarray(value, np.float32)
    except ValueError, TypeError:
        raise VpegError(f"{expectation}.") from None
    require(
        array.ndim == len(expected_shape) and array.shape[-1] == expected_shape[-1] and array.size,
        f"{expectation}, not {list(array.shape)}.",
    )
    require(np.all(np.isfinite(array) | (allow_nan & np.isnan(array))), f"{name}: must be finite.")
    return array


def validate_served_count(quantity: str, count: int, limit: int) -> None:
    """Raise `VpegError` if a served request's `count` of `quantity` exceeds `limit`."""
    require(
        count <= limit,
        f"The request has {count:,} {quantity}, and the limit of a served request is {limit:,}. "
        "Send smaller requests, or call the model from Python with vpeg_dist.load.",
    )
