"""Opening of video files, and scanning of their packets without decoding."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from vpeg_dist.utils.errors import VpegError, require

# The whitelist excludes playlist formats, with which FFmpeg would open other files or URLs.
CONTAINER_OPTIONS = {"format_whitelist": "mov,avi,matroska,gif,mpeg,mpegts,mpegvideo,asf"}
# These formats store no duration: FFmpeg estimates it from the data that is present.
FORMATS_WITHOUT_DURATION = ("gif", "mpeg", "mpegts", "mpegvideo")
THUMBNAIL_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails
# A GIF frame's graphic control extension. The group is its delay, in hundredths of a second.
GIF_DELAY_PATTERN = re.compile(rb"\x21\xf9\x04.(..).\x00", re.DOTALL)


@dataclass
class StreamScan:
    """The timestamps of a video stream's packets, in file order and in units of its time base."""

    stream: av.VideoStream
    presentation_timestamps: list[int | None] = field(default_factory=list)
    decoding_timestamps: list[int | None] = field(default_factory=list)
    gif_delays: list[int] = field(default_factory=list)  # Empty for other formats.
    has_partial_gif_frame: bool = False
    container_end_seconds: float = 0  # The end of the last packet of any stream.


@contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    """Open `path`, and convert any read error in the block to a `VpegError` that names it."""
    try:
        with path.open("rb") as file, av.open(file, "r", options=CONTAINER_OPTIONS) as container:
            yield container
    except (av.FFmpegError, OSError, VpegError) as error:
        cause = getattr(error, "strerror", None) or error
        raise VpegError(f"{path} cannot be read as a video: {cause}.") from None


def read_packets(path: Path) -> Iterator[av.Packet]:
    """Yield the packets of `path` from a new container: seeking to the start can skip packets."""
    with path.open("rb") as file, av.open(file, "r", options=CONTAINER_OPTIONS) as container:
        yield from container.demux()


def scan_packets(container: InputContainer, packets: Iterable[av.Packet]) -> StreamScan:
    """Return the scan of the first video stream of `container` that is not a cover image."""
    scans = {
        stream.index: StreamScan(stream)
        for stream in container.streams.video
        if not stream.disposition & THUMBNAIL_DISPOSITIONS
    }
    require(scans, "it has no video stream")
    is_gif = container.format.name == "gif"
    end_ticks: dict[int, int] = {}
    for packet in packets:
        if not packet.size or packet.is_discard:  # An edit list discards the packets outside it.
            continue
        index = packet.stream_index
        packet_end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
        end_ticks[index] = max(end_ticks.get(index, 0), packet_end)
        if scan := scans.get(index):
            scan.presentation_timestamps.append(packet.pts)
            scan.decoding_timestamps.append(packet.dts)
            if is_gif:  # `packet.duration` has a default in place of a zero delay.
                content = bytes(packet)
                match = GIF_DELAY_PATTERN.search(content)
                scan.gif_delays.append(int.from_bytes(match[1], "little") if match else 0)
                # A frame ends with an empty block. The trailer ";" and stray bytes may follow it.
                if match and not (content.endswith(b"\0") or b"\0;" in content[-1024:]):
                    scan.has_partial_gif_frame = True
    # A cover image may also be stored as an ordinary stream of one frame.
    selected = max(scans.values(), key=lambda scan: min(len(scan.presentation_timestamps), 2))
    selected.container_end_seconds = max(
        (
            ticks * float(container.streams[index].time_base or 0)
            for index, ticks in end_ticks.items()
        ),
        default=0,
    )
    return selected


def require_complete_file(container: InputContainer, scan: StreamScan, period: float) -> None:
    """Raise `VpegError` if the packets in `scan` end before the duration in the header.

    FFmpeg reports no error for a file that is truncated between packets. `period` is the duration
    of a frame in seconds.
    """
    require(not scan.has_partial_gif_frame, "it is truncated within a frame")
    stream = scan.stream
    has_every_frame = len(scan.presentation_timestamps) >= stream.frames > 0
    if has_every_frame or container.format.name in FORMATS_WITHOUT_DURATION:
        return
    header_seconds = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg scales a truncated AVI's duration by its size.
        header_seconds = stream.frames * float(stream.time_base or 0)
    end_seconds = scan.container_end_seconds
    # The last packet may lack a duration, and muxers differ in how they count codec delays.
    tolerance_seconds = max(period, 0.2) + min(0.1 * header_seconds, 1)
    require(
        end_seconds > header_seconds - tolerance_seconds,
        f"it is truncated at {end_seconds:.1f} s, and its header specifies {header_seconds:.1f} s",
    )
