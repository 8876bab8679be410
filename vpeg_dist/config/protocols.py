"""Evaluation protocols: which windows of the test clips are scored, and by which metrics."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from vpeg_dist.utils.errors import require, require_choice
from vpeg_dist.utils.registry import Registry

DEFAULT_SAMPLE_COUNT = 20
MAX_FRAME_COUNT = 10_000  # Applies to the context and to the horizon separately.


class Objective(NamedTuple):
    """The metric that ranks the models of a protocol, and its direction."""

    protocol: str
    metric: str
    higher_is_better: bool

    def is_better(self, score: float, other_score: float) -> bool:
        """Return whether `score` is strictly better than `other_score`."""
        return score > other_score if self.higher_is_better else score < other_score


@dataclass(frozen=True, kw_only=True)
class ProtocolSpec:
    """The properties that all protocols of one family share.

    Attributes:
        scores_pixels: Whether frames are scored, by PSNR, instead of keypoints, by their error.
        window_stride: Frames between the starts of a clip's windows. None: one window per clip.
        reports_ssim: Whether SSIM is reported too.
        scored_step_stride: The interval between the predicted steps that a score averages.
        max_clip_window_count: The most windows that are scored in one clip.
        max_validation_window_count: The most windows in one validation, or one per clip if that
            is more.
    """

    scores_pixels: bool
    window_stride: int | None
    reports_ssim: bool = False
    scored_step_stride: int = 1
    max_clip_window_count: int = 1_000
    max_validation_window_count: int = 25_000


PROTOCOLS = Registry[ProtocolSpec](
    "protocol",
    {
        # The paper's Table 1 lists T = 1, 3, ..., 17, and the Moving MNIST score follows it.
        "mnist": ProtocolSpec(scores_pixels=True, window_stride=None, scored_step_stride=2),
        "penn": ProtocolSpec(scores_pixels=False, window_stride=4),
        "video": ProtocolSpec(
            scores_pixels=True,
            window_stride=8,
            reports_ssim=True,
            max_clip_window_count=200,
            max_validation_window_count=5_000,
        ),
    },
)


@dataclass(frozen=True)
class Protocol:
    """A family in `PROTOCOLS`, with the frame counts of its `context` and `horizon`."""

    family: str
    context: int
    horizon: int
    window_limit: int | None = None  # Replaces the family's `max_clip_window_count`.

    @classmethod
    def parse_name(cls, name: str) -> Self:
        """Parse a `name` of the form FAMILY-CONTEXT-HORIZON, such as `penn-5-16`."""
        require(
            re.fullmatch(r"\w+-[1-9][0-9]{0,3}-[1-9][0-9]{0,3}", name),
            f"protocol: '{name}' is not of the form FAMILY-CONTEXT-HORIZON, such as mnist-5-17, "
            "penn-5-16, penn-1-32 or video-5-10.",
        )
        family, context, horizon = name.split("-")
        require_choice("protocol", family, PROTOCOLS.names)
        return cls(family, int(context), int(horizon))

    @property
    def _spec(self) -> ProtocolSpec:
        return PROTOCOLS.get_entry(self.family)

    @property
    def name(self) -> str:
        """FAMILY-CONTEXT-HORIZON, so that a reported score always states its window's shape."""
        return f"{self.family}-{self.context}-{self.horizon}"

    @property
    def window_length(self) -> int:
        """The number of frames in a window."""
        return self.context + self.horizon

    @property
    def scores_pixels(self) -> bool:
        """Whether frames are scored instead of keypoints."""
        return self._spec.scores_pixels

    @property
    def metric(self) -> str:
        """The name of the metric that is computed for each sample and step."""
        return "psnr" if self.scores_pixels else "error"

    @property
    def reports_ssim(self) -> bool:
        """Whether SSIM is reported in addition to `metric`."""
        return self._spec.reports_ssim

    @property
    def score_columns(self) -> dict[str, str]:
        """The name of each reported metric, and the field of `WindowScores` that it averages."""
        columns = {self.primary_metric: "best", f"{self.metric}_mean": "mean", "energy": "energy"}
        if self.reports_ssim:
            columns |= {"ssim_best": "ssim_best", "ssim_mean": "ssim_mean"}
        return columns

    @property
    def primary_metric(self) -> str:
        """The name of the metric that ranks models."""
        return f"{self.metric}_best"

    @property
    def scored_steps(self) -> slice:
        """The predicted steps that a score averages."""
        return slice(None, None, self._spec.scored_step_stride)

    @property
    def objective(self) -> Objective:
        """`primary_metric` and its direction."""
        return Objective(self.name, self.primary_metric, higher_is_better=self.scores_pixels)

    @property
    def max_clip_window_count(self) -> int:
        """The most windows that are scored in one clip."""
        return self.window_limit or self._spec.max_clip_window_count

    def get_window_starts(self, clip_length: int) -> Sequence[int]:
        """Return the index of the first frame of each window in a clip of `clip_length` frames.

        Of more than `max_clip_window_count` windows, the middle one of each of that many equal
        parts of the clip is selected.
        """
        starts = self._get_all_window_starts(clip_length)
        limit = self.max_clip_window_count
        if len(starts) <= limit:
            return starts
        return [starts[(2 * index + 1) * len(starts) // (2 * limit)] for index in range(limit)]

    def count_capped_clips(self, clip_lengths: Sequence[int]) -> int:
        """Return how many of the clips have more windows than `max_clip_window_count`."""
        limit = self.max_clip_window_count
        return sum(len(self._get_all_window_starts(length)) > limit for length in clip_lengths)

    def describe_window_limit(self, clip_lengths: Sequence[int]) -> str | None:
        """Return a sentence that states the limit, or None if it affects none of the clips."""
        if not (capped_count := self.count_capped_clips(clip_lengths)):
            return None
        return (
            f"At most {self.max_clip_window_count:,} evenly spaced windows are scored in each "
            f"clip, which limits {capped_count:,} of {len(clip_lengths):,} clips."
        )

    def to_validation_protocol(self, clip_lengths: Sequence[int]) -> Self:
        """Return this protocol with the highest limit per clip that fits validation's total."""
        counts = [len(self._get_all_window_starts(length)) for length in clip_lengths]
        window_limit = bisect_right(
            range(1, self.max_clip_window_count + 1),
            self._spec.max_validation_window_count,
            key=lambda limit: sum(min(count, limit) for count in counts),
        )
        return replace(self, window_limit=max(1, window_limit))

    def _get_all_window_starts(self, clip_length: int) -> range:
        stride = self._spec.window_stride or clip_length
        return range(0, clip_length - self.window_length + 1, stride)
