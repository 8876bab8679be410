"""Decoding of video files at a constant frame rate."""

import bisect
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from vpeg_dist.config.importers import Framing
from vpeg_dist.data.media.containers import (
    open_video,
    read_packets,
    require_complete_file,
    scan_packets,
)
from vpeg_dist.data.media.resizing import resize_frame
from vpeg_dist.data.media.timing import VideoTiming, is_same_rate, measure_timing
from vpeg_dist.utils.errors import require

VIDEO_SUFFIXES = (".mp4", ".m4v", ".avi", ".mov", ".mkv", ".webm", ".gif", ".mpg", ".mpeg", ".wmv")
# The packets of a smaller file stay in memory between the scan and decoding, which saves an open.
MAX_BUFFERED_FILE_BYTES = 16 << 20
# FFmpeg's default decoders for these codecs ignore WebM's alpha plane.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def read_video(path: Path, framing: Framing) -> Iterator[np.ndarray]:
    """Yield the frames of the video at `path`, resampled and resized as `framing` specifies."""
    with open_video(path) as container:
        packets: Iterable[av.Packet]
        if path.stat().st_size <= MAX_BUFFERED_FILE_BYTES:
            packets = list(container.demux())
            scan = scan_packets(container, packets)
        else:
            scan = scan_packets(container, container.demux())
            packets = read_packets(path)
        timing = measure_timing(scan)
        decoder = _create_decoder(scan.stream)
        frames = _decode_frames(packets, scan.stream.index, decoder)
        if timing.fps is not None:
            target_fps = framing.fps or timing.fps
            is_matching = timing.is_constant and is_same_rate(timing.fps, target_fps)
            source_fps = target_fps if is_matching else timing.fps
            timed_frames = _assign_times(frames, timing, source_fps, decoder)
            frames = _resample_frames(timed_frames, source_fps, target_fps)
        pixel_aspect_ratio = float(scan.stream.sample_aspect_ratio or 1)
        reformatter = VideoReformatter()
        display_matrix = None
        for frame in frames:
            display_matrix = display_matrix or _read_display_matrix(frame)
            pixels = resize_frame(
                frame, framing, reformatter=reformatter, pixel_aspect_ratio=pixel_aspect_ratio
            )
            yield _apply_display_matrix(pixels, display_matrix)
        require_complete_file(container, scan, 1 / timing.fps if timing.fps else 0)


def _create_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return a decoder for `stream` that preserves its alpha plane."""
    decoder = stream.codec_context
    require(decoder is not None, "its codec is not supported")
    metadata = {key.lower(): value for key, value in stream.metadata.items()}
    if metadata.get("alpha_mode") == "1" and decoder.name in ALPHA_DECODERS:
        decoder = av.Codec(ALPHA_DECODERS[decoder.name], "r").create("video")
    # Decoder threads run ahead while earlier frames are resized and compressed.
    decoder.thread_type = "AUTO"
    return decoder


def _decode_frames(
    packets: Iterable[av.Packet], stream_index: int, decoder: av.VideoCodecContext
) -> Iterator[av.VideoFrame]:
    """Yield the frames in those of `packets` that belong to the stream `stream_index`."""
    frame_count = 0
    for packet in packets:
        if packet.size and packet.stream_index == stream_index:
            require(not packet.is_corrupt, "it is corrupt or truncated")
            frames = decoder.decode(packet)
            frame_count += len(frames)
            yield from frames
    buffered_frames = decoder.decode(None)
    require(frame_count or buffered_frames, "it has no frames")
    yield from buffered_frames


def _assign_times(
    frames: Iterator[av.VideoFrame],
    timing: VideoTiming,
    source_fps: float,
    decoder: av.VideoCodecContext,
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Yield each of `frames` with its time in seconds, without jitter if the rate is constant.

    The nth frame has the nth timestamp of `timing`. A frame's own timestamp reveals packets that
    gave no frame, but is reliable only if `decoder` does not reorder frames.
    """
    timestamps = timing.timestamps
    index = -1
    for frame in frames:
        index += 1
        timestamp = frame.dts if timing.is_decoding_time else frame.pts
        if timestamp is not None and not decoder.has_b_frames:
            index = max(index, bisect.bisect_left(timestamps, timestamp))
        if timing.is_constant:
            yield index / source_fps, frame
        else:
            known_index = min(index, len(timestamps) - 1)
            extrapolated_seconds = (index - known_index) / source_fps
            yield timestamps[known_index] * timing.tick_seconds + extrapolated_seconds, frame


def _resample_frames(
    timed_frames: Iterator[tuple[float, av.VideoFrame]], source_fps: float, target_fps: float
) -> Iterator[av.VideoFrame]:
    """Yield the frame that is displayed at each multiple of 1 / `target_fps` seconds."""
    tolerance_seconds = 0.499 / max(source_fps, target_fps)  # Containers round their timestamps.
    start_seconds, displayed_frame = next(timed_frames)
    elapsed_seconds = 0.0
    output_count = 0
    for seconds, frame in timed_frames:
        elapsed_seconds = seconds - start_seconds
        while output_count / target_fps < elapsed_seconds - tolerance_seconds:
            yield displayed_frame
            output_count += 1
        displayed_frame = frame
    while output_count / target_fps < elapsed_seconds + 1 / source_fps - tolerance_seconds:
        yield displayed_frame
        output_count += 1


def _read_display_matrix(frame: av.VideoFrame) -> tuple[int, ...]:
    """Return (a, b, c, d), with which the pixel (x, y) is displayed at (ax + cy, bx + dy)."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    return (1, 0, 0, 1) if side_data is None else struct.unpack_from("=ii4xii", bytes(side_data))


def _apply_display_matrix(pixels: np.ndarray, matrix: tuple[int, ...]) -> np.ndarray:
    """Rotate and reflect `pixels` [H, W, C] by `matrix`, to the nearest multiple of 90 degrees."""
    x_from_x, y_from_x, x_from_y, y_from_y = matrix
    if abs(y_from_x) > abs(x_from_x):
        return pixels.swapaxes(0, 1)[:: -1 if y_from_x < 0 else 1, :: -1 if x_from_y < 0 else 1]
    return pixels[:: -1 if y_from_y < 0 else 1, :: -1 if x_from_x < 0 else 1]
