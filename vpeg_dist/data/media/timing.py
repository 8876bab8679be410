"""Frame rates of video files, measured from their timestamps.

A header's frame rate is often absent or wrong, and so is the order of a decoder's timestamps. The
sorted timestamps of the packets are reliable, and need no decoding.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from vpeg_dist.data.media.containers import StreamScan, open_video, scan_packets
from vpeg_dist.utils.errors import VpegError

RATE_TOLERANCE = 0.011  # The relative difference up to which two frame rates are one rate.
MIN_FPS = 0.01  # The limits of `Framing.fps`.
MAX_FPS = 1000
MIN_GIF_DELAY = 2  # In hundredths of a second. Players replace a shorter delay with a default.
FORMATS_WITHOUT_PRESENTATION_TIMESTAMPS = ("avi", "asf")  # FFmpeg guesses them.
MAX_PROBED_FILE_COUNT = 256
MAX_PROBED_PACKET_COUNT = 1000


@dataclass(frozen=True, kw_only=True)
class VideoTiming:
    """The frame rate of a video stream, and the timestamps of its frames."""

    fps: float | None  # None for a single frame, or a GIF with zero or irregular delays.
    is_constant: bool = True  # Whether the frames are evenly spaced, apart from jitter.
    timestamps: tuple[int, ...] = ()  # Ascending, in ticks. Empty if the file has none.
    is_decoding_time: bool = False  # Whether `timestamps` are of decoding, not presentation.
    tick_seconds: float = 0


def is_same_rate(first_fps: float, second_fps: float) -> bool:
    """Return whether two frame rates, such as 29.97 and 30, are equal within `RATE_TOLERANCE`."""
    return abs(first_fps - second_fps) <= RATE_TOLERANCE * max(first_fps, second_fps)


def measure_timing(scan: StreamScan) -> VideoTiming:
    """Return the timing of the stream in `scan`.

    The rate of a variable-rate stream is that of its typical interval between frames, so that a
    pause does not lower it.
    """
    delays = scan.gif_delays
    # A constant rate that is rounded to GIF's time base has delays that differ by one tick.
    is_untimed_gif = delays and (min(delays) < MIN_GIF_DELAY or max(delays) - min(delays) > 1)
    if is_untimed_gif or len(scan.presentation_timestamps) < 2:
        return VideoTiming(fps=None)
    format_name = scan.stream.container.format.name
    timestamps, is_decoding_time = _sort_timestamps(scan)
    intervals = np.diff(timestamps)
    if not intervals.any():
        return VideoTiming(fps=float(scan.stream.guessed_rate or 0) or None)
    period = intervals.mean()
    drift = np.cumsum(intervals - period)
    is_constant = bool(abs(intervals - period).max() < period / 2 and abs(drift).max() < period)
    if not is_constant:
        if delays:
            return VideoTiming(fps=None)
        median = np.quantile(intervals[intervals > 0], 0.5, method="lower")
        intervals = intervals[abs(intervals - median) <= median / 2]
    return VideoTiming(
        fps=_compute_rate(intervals, scan.stream),
        # An MPEG program stream has a constant rate, but timestamps for only some of its frames.
        is_constant=is_constant or format_name == "mpeg",
        is_decoding_time=is_decoding_time,
        timestamps=tuple(timestamps),
        tick_seconds=float(scan.stream.time_base or 0),
    )


def _sort_timestamps(scan: StreamScan) -> tuple[list[int], bool]:
    """Return the sorted timestamps in `scan`, and whether they are decoding timestamps.

    The list is empty if timestamps are missing or restart.
    """
    decoding = [timestamp for timestamp in scan.decoding_timestamps if timestamp is not None]
    presentation = [
        timestamp for timestamp in scan.presentation_timestamps if timestamp is not None
    ]
    if decoding != sorted(decoding):  # The timestamps of concatenated MPEG files restart.
        return [], False
    is_guessed = scan.stream.container.format.name in FORMATS_WITHOUT_PRESENTATION_TIMESTAMPS
    for timestamps in (decoding, presentation) if is_guessed else (presentation, decoding):
        if len(timestamps) == len(scan.presentation_timestamps):
            return sorted(timestamps), timestamps is decoding
    return [], False


def _compute_rate(intervals: np.ndarray, stream: av.VideoStream) -> float:
    """Return the rate of frames that are `intervals` ticks apart in `stream`.

    Timestamps are rounded to ticks, so the header's rate or an integer is preferred if it agrees
    with them to within that rounding.
    """
    tick_seconds = float(stream.time_base or 0)
    duration_seconds = float(intervals.sum()) * tick_seconds
    measured_fps = len(intervals) / duration_seconds
    tolerance_seconds = min(tick_seconds, 0.05 * duration_seconds)
    for fps in (float(stream.average_rate or 0), float(round(measured_fps))):
        if fps and abs(len(intervals) / fps - duration_seconds) < tolerance_seconds:
            return fps
    return float(f"{measured_fps:.5g}")


def probe_frame_rate(path: Path) -> float | None:
    """Return the frame rate at the start of the video at `path`.

    The result is None for a directory of frames, a file without a rate, or an unreadable file.
    """
    try:
        with open_video(path) as container:
            packets = itertools.islice(container.demux(), MAX_PROBED_PACKET_COUNT)
            return measure_timing(scan_packets(container, packets)).fps
    except VpegError:
        return None


def find_common_frame_rate(paths: Iterable[Path]) -> float | None:
    """Return the most common frame rate of the videos at `paths`, or None if none has a rate.

    Probing is serial, so it covers at most `MAX_PROBED_FILE_COUNT` videos. They are selected by a
    hash of the file and directory names, which is independent of the location of the source.
    """
    shuffled_paths = sorted(
        set(paths), key=lambda path: (zlib.crc32(ascii(path.parts[-2:]).encode()), path)
    )
    rates = (fps for fps in map(probe_frame_rate, shuffled_paths) if fps)
    return select_common_rate(
        min(max(fps, MIN_FPS), MAX_FPS) for fps in itertools.islice(rates, MAX_PROBED_FILE_COUNT)
    )


def select_common_rate(rates: Iterable[float]) -> float | None:
    """Return the one of `rates` that the most others match by `is_same_rate`; the lower in a tie.

    Among rates that match each other, the result is the most frequent exact value.
    """
    exact_counts = Counter(rates)
    if not exact_counts:
        return None
    match_counts = {
        fps: sum(count for other, count in exact_counts.items() if is_same_rate(fps, other))
        for fps in exact_counts
    }
    max_count = max(match_counts.values())
    candidates = sorted(fps for fps, count in match_counts.items() if count == max_count)
    lowest_candidates = [fps for fps in candidates if is_same_rate(fps, candidates[0])]
    return max(lowest_candidates, key=exact_counts.__getitem__)
