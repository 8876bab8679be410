"""The windows and metrics of the protocol ngsim-1-4."""

from collections.abc import Iterable

import numpy as np

from vpeg_dist.data.clip import Clip
from vpeg_dist.families.driving.traffic import FUTURE_LENGTH, HISTORY_LENGTH

FRAMES_PER_SECOND = 10
WINDOW_LENGTH = HISTORY_LENGTH + FUTURE_LENGTH


def extract_windows(
    clips: Iterable[Clip], stride: int = FRAMES_PER_SECOND
) -> tuple[np.ndarray, np.ndarray]:
    """Return the windows [n, 50, 1 + O, 3] that start every `stride` frames, and their sources."""
    windows = []
    sources = []
    for clip in clips:
        for start in range(0, len(clip) - WINDOW_LENGTH + 1, stride):
            windows.append(clip.arrays["keypoints"][start : start + WINDOW_LENGTH])
            sources.append(clip.source)
    return np.stack(windows), np.array(sources)


def compute_squared_errors(positions: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return the squared errors [n, 4] of longitudinal `positions` [n, 40] at whole seconds."""
    errors = positions - windows[:, HISTORY_LENGTH:, 0, 0]
    squared_errors = np.square(errors, dtype=float)
    return squared_errors[:, FRAMES_PER_SECOND - 1 :: FRAMES_PER_SECOND]


def compute_rmse(squared_errors: np.ndarray) -> dict[str, float]:
    """Return the metrics `rmse_1s` to `rmse_4s` from `squared_errors` [n, 4]."""
    rmse_values = np.sqrt(squared_errors.mean(0))
    return {f"rmse_{seconds}s": float(value) for seconds, value in enumerate(rmse_values, 1)}
