"""Indexing of the fixed-length windows of a list of clips, at one or more playback speeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class WindowLocation(NamedTuple):
    """Locations of windows. Each field has the shape of the queried window indices."""

    clip: np.ndarray  # Index into the clips.
    variant: np.ndarray  # Index into the speeds.
    start: np.ndarray  # Index of the first frame in the resampled track.


class WindowIndex:
    """Map window indices to locations. Windows are ordered by clip, speed and start frame.

    Args:
        lengths: The frame count of each clip.
        window_length: The frame count of a window.
        speeds: The playback speeds. A track is one clip resampled at one speed.
    """

    def __init__(
        self, lengths: Sequence[int], window_length: int, speeds: Sequence[float] = (1.0,)
    ) -> None:
        self.window_length = window_length
        self.speeds = list(speeds)
        last_frames = np.floor((np.asarray(lengths)[:, None] - 1) / np.asarray(speeds))
        track_lengths = last_frames.astype(int) + 1
        # Each track's window count and first window index: [clips, speeds].
        self.counts = np.maximum(track_lengths - window_length + 1, 0)
        self.first_indices = self.counts.cumsum().reshape(self.counts.shape) - self.counts

    def __len__(self) -> int:
        return int(self.counts.sum())

    def locate_windows(self, window_indices: np.ndarray) -> WindowLocation:
        """Return the clip, speed and start frame of each of `window_indices`."""
        first_indices = self.first_indices.ravel()
        track_indices = np.searchsorted(first_indices, window_indices, side="right") - 1
        return WindowLocation(
            clip=track_indices // len(self.speeds),
            variant=track_indices % len(self.speeds),
            start=window_indices - first_indices[track_indices],
        )


def resample_track(track: np.ndarray, speed: float) -> np.ndarray:
    """Resample `track` [T, J, D] every `speed` frames, with linear interpolation."""
    if speed == 1:
        return track
    times = np.arange(int(np.floor((len(track) - 1) / speed)) + 1) * speed
    lower_indices = times.astype(int)
    upper_indices = np.minimum(np.ceil(times).astype(int), len(track) - 1)
    weights = (times - lower_indices).astype(np.float32)[:, None, None]
    return track[lower_indices] + weights * (track[upper_indices] - track[lower_indices])
