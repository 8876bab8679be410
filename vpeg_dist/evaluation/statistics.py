"""95% confidence intervals for a mean over windows.

Windows of one video are not independent, so the sampling unit is the video. Training seeds are a
second source of variation, crossed with the videos.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 2000
# The coverage of an interval is verified from this number of videos up.
MIN_VIDEO_COUNT = 10
MAX_DRAWS_PER_CHUNK = 2_000_000  # Bounds the memory of the resampled indices.


class Interval(NamedTuple):
    """A mean over windows and its 95% confidence interval."""

    mean: float
    low: float
    high: float


def compute_bootstrap_interval(values: np.ndarray, video_ids: np.ndarray) -> Interval:
    """Return the mean of `values`, [windows] or [seeds, windows], with its interval.

    For a paired interval, pass the per-window differences. The margins for videos and for seeds
    each have their own critical value and add in quadrature (Banerjee's method), which keeps the
    coverage even with two seeds.
    """
    values = np.atleast_2d(np.asarray(values, np.float64))
    mean = float(values.mean())
    video_margin = _compute_video_margin(values.mean(0) - mean, video_ids)
    margin = float(np.hypot(video_margin, _compute_seed_margin(values.mean(1))))
    return Interval(mean, mean - margin, mean + margin)


def compute_rmse_difference_interval(
    model_errors: np.ndarray, baseline_errors: np.ndarray, video_ids: np.ndarray
) -> Interval:
    """Return the model's RMSE minus the baseline's, with a paired interval.

    That difference equals the difference of the mean squared errors over the sum of the RMSEs.

    Args:
        model_errors: The model's squared errors [windows].
        baseline_errors: The baseline's squared errors on the same windows.
        video_ids: The video of each window.
    """
    rmse_sum = model_errors.mean() ** 0.5 + baseline_errors.mean() ** 0.5
    return compute_bootstrap_interval((model_errors - baseline_errors) / (rmse_sum or 1), video_ids)


def _get_t_quantile(degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))


def _compute_seed_margin(seed_means: np.ndarray) -> float:
    """Return the half-width of Student's interval for `seed_means`, or 0 for a single seed."""
    seed_count = len(seed_means)
    if seed_count == 1:
        return 0.0
    return _get_t_quantile(seed_count - 1) * seed_means.std(ddof=1) / seed_count**0.5


def _compute_video_margin(residuals: np.ndarray, video_ids: np.ndarray) -> float:
    """Return the half-width of the interval for the mean of `residuals` [windows], which is 0.

    It is the jackknife standard error times the larger of two critical values: Student's, which
    allows for unequal video lengths, and the studentized bootstrap's, which allows for skew.
    """
    _, video_indices = np.unique(video_ids, return_inverse=True)
    video_sums = np.bincount(video_indices, residuals)
    window_counts = np.bincount(video_indices).astype(np.float64)
    if len(video_sums) == 1:
        return 0.0
    _, standard_error = _compute_jackknife(video_sums, window_counts)
    critical_value = _get_t_quantile(_compute_degrees_of_freedom(window_counts))
    # With fewer videos, too many resamples repeat one video and have no variance.
    if len(video_sums) >= MIN_VIDEO_COUNT:
        critical_value = max(critical_value, _compute_bootstrap_quantile(video_sums, window_counts))
    return float(standard_error) * critical_value


def _compute_jackknife(sums: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over windows, and its leave-one-video-out standard error.

    Args:
        sums: The sum of each video's values, [..., videos].
        counts: The number of windows of each video, [..., videos].
    """
    total_count = counts.sum(-1, keepdims=True)
    mean = sums.sum(-1, keepdims=True) / total_count
    shifts = (sums - mean * counts) / (total_count - counts)
    variance = np.square(shifts).sum(-1) * (1 - 1 / sums.shape[-1])
    return mean[..., 0], np.sqrt(variance)


def _compute_degrees_of_freedom(window_counts: np.ndarray) -> float:
    """Return Satterthwaite's degrees of freedom of the jackknife variance.

    That variance is the sum of `coefficients` times the squared residuals of the videos' means. If
    those means have unit variance, residuals i and j have the covariance [i = j] + offsets[i] +
    offsets[j]. The result is the number of videos less 1 for equal lengths, and lower otherwise.
    """
    weights = window_counts / window_counts.sum()
    coefficients = np.square(weights / (1 - weights))
    offsets = weights @ weights / 2 - weights
    trace = coefficients @ (1 + 2 * offsets)
    squared_trace = (
        np.square(coefficients) @ (1 + 4 * offsets)
        + 2 * coefficients.sum() * (coefficients @ np.square(offsets))
        + 2 * (coefficients @ offsets) ** 2
    )
    return float(max(1, trace**2 / squared_trace))


def _compute_bootstrap_quantile(video_sums: np.ndarray, window_counts: np.ndarray) -> float:
    """Return the 95th percentile of |t| over resamples of videos whose overall mean is 0."""
    video_count = len(video_sums)
    rng = np.random.default_rng(0)
    chunk_count = -(-RESAMPLE_COUNT * video_count // MAX_DRAWS_PER_CHUNK)
    statistics = []
    for _ in range(chunk_count):
        indices = rng.integers(video_count, size=(-(-RESAMPLE_COUNT // chunk_count), video_count))
        means, standard_errors = _compute_jackknife(video_sums[indices], window_counts[indices])
        # A resample of identical videos has no variance, apart from rounding, and no t statistic.
        has_variance = standard_errors > 1e-9 * np.abs(means)
        statistics.append(np.abs(means[has_variance]) / standard_errors[has_variance])
    values = np.concatenate(statistics)
    return float(np.quantile(values, CONFIDENCE_LEVEL)) if len(values) else 0.0


def classify_difference(
    difference: Interval, video_count: int, higher_is_better: bool
) -> str | None:
    """Classify `difference`, model minus baseline, as `better`, `worse` or `unclear`.

    Returns None if `video_count` is below `MIN_VIDEO_COUNT`.
    """
    if video_count < MIN_VIDEO_COUNT:
        return None
    if difference.low <= 0 <= difference.high:
        return "unclear"
    return "better" if (difference.low > 0) == higher_is_better else "worse"
