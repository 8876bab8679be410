"""Confidence intervals, and the conclusions that a hold-out study draws from them."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import Scenario, compute_percentile_interval, simulate_intervals
from vpeg_dist.config.protocols import Protocol
from vpeg_dist.evaluation.statistics import (
    compute_bootstrap_interval,
    compute_rmse_difference_interval,
)
from vpeg_dist.studies.holdout_conclusions import format_overall_conclusions


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(10),
        Scenario(10, "heavy-tailed"),
        Scenario(10, "skewed"),
        Scenario(20, seed_count=3, seed_sd=0.5),
    ],
    ids=str,
)
def test_intervals_rarely_exclude_a_true_difference_of_zero(scenario):
    exclusion_rate, _ = simulate_intervals(scenario, 1000)
    assert 0.005 < exclusion_rate <= 0.065
    assert simulate_intervals(scenario, 400, compute_percentile_interval)[0] > 0.08


def test_interval_of_equally_long_videos_is_students():
    video_means = np.array([1.0, 4, 2, 8, 5])
    interval = compute_bootstrap_interval(video_means.repeat(3), np.arange(5).repeat(3))
    expected = stats.ttest_1samp(video_means, 0).confidence_interval()
    assert interval[1:] == pytest.approx(expected)


def test_interval_includes_the_variation_between_seeds():
    seed_means = np.array([1.0, 2, 6])
    interval = compute_bootstrap_interval(np.tile(seed_means[:, None], 12), np.arange(12))
    assert interval[1:] == pytest.approx(stats.ttest_1samp(seed_means, 0).confidence_interval())


def test_identical_methods_have_an_interval_of_zero_width():
    assert compute_bootstrap_interval(np.zeros((2, 30)), np.arange(30) // 2) == (0, 0, 0)


def test_rmse_difference_is_exact_and_paired():
    baseline_errors = np.random.default_rng(0).lognormal(size=60)
    interval = compute_rmse_difference_interval(
        0.81 * baseline_errors, baseline_errors, np.arange(60) // 2
    )
    assert interval.mean == pytest.approx(-0.1 * baseline_errors.mean() ** 0.5)
    assert interval.low < interval.mean < interval.high < 0


def build_class_result(verdicts):
    """Return a class's statistics from each arm's verdicts on its error and its energy score."""
    arms = {"anchored": {"error_best": {"mean": 0.04}}}
    for arm, (error_verdict, energy_verdict) in verdicts.items():
        arms[arm] = {
            "error_best": {"mean": 0.05, "verdict": error_verdict},
            "energy": {"verdict": energy_verdict},
        }
    return {"arms": arms}


def test_headline_needs_both_scores_and_covers_the_strongest_baselines():
    verdicts = {
        "unguided": ("better", "better"),
        "copy": ("better", "unclear"),
        "ridge": ("better", "worse"),
    }
    protocol = Protocol.parse_name("penn-5-16")
    lines = format_overall_conclusions([build_class_result(verdicts)] * 2, protocol)
    assert lines[0].endswith("on 0 of 2 classes with enough videos.")
    assert "better on 2 of 2" in lines[1] and lines[1].startswith("Against unguided")
    assert "better on 0 of 2" in lines[2] and lines[2].startswith("Against copy")
    assert "better on 0 of 2" in lines[3] and "worse in one or both on 2" in lines[3]

    verdicts["unguided_finetuned"] = (None, None)
    lines = format_overall_conclusions([build_class_result(verdicts)] * 2, protocol)
    assert lines[0].startswith("No overall verdict")
    assert "too few test videos" in lines[4] and "unguided_finetuned" in lines[4]
