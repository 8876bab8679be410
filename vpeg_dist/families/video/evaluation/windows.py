"""Evaluation windows: their extraction from clips, and their conversion to predictor input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.data.clip import Clip
from vpeg_dist.families.video.evaluation.metrics import is_scorable
from vpeg_dist.families.video.inference.codec import FrameCodec
from vpeg_dist.families.video.inference.forecast import ForecastRequest
from vpeg_dist.storage.hashing import compute_digest


@dataclass(kw_only=True)
class EvaluationWindow:
    """One test window. Methods predict from `past` and `last_frame`, never from `target`."""

    clip: Clip
    start: int  # The index of the first context frame in `clip`.
    past: np.ndarray  # The context's motion features [M, J, 2], or its frames if there are none.
    last_frame: np.ndarray  # The last context frame or pose.
    target: np.ndarray  # The future frames or poses.

    def decode_motion(self, keypoints: np.ndarray, codec: FrameCodec | None) -> Any:
        """Decode `keypoints` [..., J, 2] to frames, or return them unchanged if `codec` is None."""
        if codec is None:
            return keypoints
        return codec.decode_frames(self.last_frame, self.past[-1], keypoints)


def get_array_name(protocol: Protocol) -> str:
    """Return the name of the clip array that `protocol` scores."""
    return "frames" if protocol.scores_pixels else "keypoints"


def extract_windows(
    clips: Iterable[Clip], protocol: Protocol, codec: FrameCodec | None
) -> Iterator[EvaluationWindow]:
    """Yield each window of `clips` that `protocol` scores, with its context encoded by `codec`."""
    for clip in clips:
        starts = protocol.get_window_starts(len(clip))
        yield from extract_clip_windows(clip, starts=starts, protocol=protocol, codec=codec)


def extract_clip_windows(
    clip: Clip, *, starts: Iterable[int], protocol: Protocol, codec: FrameCodec | None
) -> Iterator[EvaluationWindow]:
    """Yield the scorable windows of `clip` that begin at the frame indices `starts`."""
    array = clip.arrays[get_array_name(protocol)]
    for start in starts:
        frames = array[start : start + protocol.window_length]
        context, target = np.split(frames, [protocol.context])
        if codec is not None or protocol.scores_pixels or is_scorable(context[-1], target):
            yield EvaluationWindow(
                clip=clip,
                start=start,
                past=context if codec is None else codec.encode_frames(context),
                last_frame=context[-1],
                target=target,
            )


def build_forecast_request(windows: list[EvaluationWindow]) -> ForecastRequest:
    """Batch `windows`, keying each one's noise by its clip name and start frame."""
    noise_keys = [
        int(compute_digest(window.clip.name, window.start), 16) >> 1 for window in windows
    ]
    return ForecastRequest(
        past=np.stack([window.past for window in windows]),
        noise_keys=np.array(noise_keys),
        labels=[window.clip.label for window in windows],
        sources=[window.clip.source for window in windows],
    )
