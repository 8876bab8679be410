"""Validation of the arguments of `VideoModel.predict`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vpeg_dist.config.protocols import MAX_FRAME_COUNT
from vpeg_dist.config.schema import MAX_SEED
from vpeg_dist.families.input_validation import validate_integer
from vpeg_dist.utils.errors import VpegError, require

MAX_OUTPUT_BYTES = 8 << 30
MAX_SAMPLE_COUNT = 1024
MAX_COORDINATE = 1e12

# One name for all clips, one name per clip, or None.
ClipNames = str | Sequence[str | None] | None


def validate_clips(
    arrays: dict[str, Any], *, input_name: str, context_length: int, input_shape: list[int]
) -> np.ndarray:
    """Return the model's validated input array, whose last `context_length` frames are used.

    Args:
        arrays: The `frames` and `keypoints` arguments, of which only `input_name` may be set.
        input_name: The array that the model takes.
        context_length: The minimum number of frames per clip.
        input_shape: The shape of one frame or pose.
    """
    provided_names = [name for name, array in arrays.items() if array is not None]
    require(
        provided_names == [input_name],
        f"This model predicts from {input_name}, but received "
        f"{' and '.join(provided_names) or 'no array'}: call predict({input_name}=...).",
    )
    expected_shape = f"[B, {context_length} or more, {', '.join(map(str, input_shape))}]"
    try:
        clips = np.asarray(arrays[input_name])
    except ValueError:
        raise VpegError(f"{input_name}: must be one array of shape {expected_shape}.") from None
    require(
        list(clips.shape[2:]) == input_shape and len(clips) and clips.shape[1] >= context_length,
        f"{input_name}: must have shape {expected_shape}, not {list(clips.shape)}.",
    )
    if input_name == "frames":
        require(clips.dtype == np.uint8, f"frames: must be uint8 from 0 to 255, not {clips.dtype}.")
        return clips
    require(clips.dtype.kind in "fiu", f"keypoints: must have a numeric dtype, not {clips.dtype}.")
    require(
        not (np.abs(clips[:, -context_length:]) > MAX_COORDINATE).any(),
        f"keypoints: must be finite and at most {MAX_COORDINATE:g} in magnitude, or NaN for a "
        "missing joint.",
    )
    return clips


def validate_sampling_arguments(
    clips: np.ndarray, *, horizon: int, sample_count: int, seed: int
) -> None:
    """Raise `VpegError` for a value out of range, or if the output for `clips` is too large."""
    validate_integer("horizon", horizon, minimum=1, maximum=MAX_FRAME_COUNT)
    validate_integer("samples", sample_count, minimum=1, maximum=MAX_SAMPLE_COUNT)
    validate_integer("seed", seed, minimum=0, maximum=MAX_SEED)
    value_bytes = 1 if clips.ndim == 5 else 4  # Frames are uint8, and keypoints are float32.
    output_bytes = value_bytes * clips[:, 0].size * int(sample_count) * int(horizon)
    require(
        output_bytes <= MAX_OUTPUT_BYTES,
        f"{len(clips)} clips x {sample_count} samples x {horizon} frames need "
        f"{output_bytes / 2**30:.0f} GiB, and the limit is {MAX_OUTPUT_BYTES >> 30} GiB. "
        "Predict fewer clips per call.",
    )


def broadcast_names(argument_name: str, value: ClipNames, clip_count: int) -> list[str | None]:
    """Expand `value`, the argument `argument_name`, to a list of `clip_count` names."""
    names = [value] * clip_count if value is None or isinstance(value, str) else list(value)
    require(
        len(names) == clip_count,
        f"{argument_name}: has {len(names)} names; expected {clip_count}, one per clip.",
    )
    return names
