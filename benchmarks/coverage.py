"""How often 95% intervals exclude zero when there is no true difference.

Usage: python -m benchmarks.coverage

The reference is the percentile bootstrap over videos, of differences averaged over seeds.
"""

from dataclasses import dataclass

import numpy as np

from vpeg_dist.evaluation.statistics import Interval, compute_bootstrap_interval

TRIAL_COUNT = 2000
# Each draws video effects of mean 0 and variance 1.
DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "heavy-tailed": lambda rng, size: rng.standard_t(3, size) / 3**0.5,
    "skewed": lambda rng, size: rng.exponential(size=size) - 1,
}


@dataclass(frozen=True)
class Scenario:
    """Videos of log-normal length, whose differences have a video, a seed and a window term."""

    video_count: int
    distribution: str = "normal"
    seed_count: int = 1
    seed_sd: float = 0.0
    length_sigma: float = 0.7

    def draw_differences(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return per-window differences [seeds, windows] with expectation 0, and their videos."""
        lengths = np.ceil(rng.lognormal(2.3, self.length_sigma, self.video_count)).astype(int)
        video_ids = np.arange(self.video_count).repeat(lengths)
        video_effects = DISTRIBUTIONS[self.distribution](rng, self.video_count)[video_ids]
        seed_effects = self.seed_sd * rng.normal(size=(self.seed_count, 1))
        noise = 0.5 * rng.normal(size=(self.seed_count, len(video_ids)))
        return video_effects + seed_effects + noise, video_ids


SCENARIOS = [
    *(Scenario(count, name) for name in DISTRIBUTIONS for count in (10, 20, 60)),
    Scenario(10, length_sigma=0),
    Scenario(10, length_sigma=1.2),
    *(Scenario(10, seed_count=count, seed_sd=0.5) for count in (2, 3, 5)),
    *(Scenario(60, seed_count=count, seed_sd=0.5) for count in (2, 3, 5)),
]


def compute_percentile_interval(differences: np.ndarray, video_ids: np.ndarray) -> Interval:
    sums = np.bincount(video_ids, differences.mean(0))
    counts = np.bincount(video_ids)
    indices = np.random.default_rng(0).integers(len(sums), size=(1000, len(sums)))
    low, high = np.percentile(sums[indices].sum(1) / counts[indices].sum(1), [2.5, 97.5])
    return Interval(differences.mean(), low, high)


def simulate_intervals(
    scenario: Scenario, trial_count: int, compute_interval=compute_bootstrap_interval
) -> tuple[float, float]:
    """Return the share of `trial_count` intervals that exclude zero, and their median width."""
    rng = np.random.default_rng(0)
    intervals = [compute_interval(*scenario.draw_differences(rng)) for _ in range(trial_count)]
    exclusion_rate = np.mean([not interval.low <= 0 <= interval.high for interval in intervals])
    return float(exclusion_rate), float(np.median([item.high - item.low for item in intervals]))


def main() -> None:
    print("| videos | differences | length sigma | seeds | ours | width | percentile | width |")
    print("|---|---|---|---|---|---|---|---|")
    for scenario in SCENARIOS:
        cells = [scenario.video_count, scenario.distribution, scenario.length_sigma]
        cells.append(scenario.seed_count)
        for compute_interval in (compute_bootstrap_interval, compute_percentile_interval):
            exclusion_rate, width = simulate_intervals(scenario, TRIAL_COUNT, compute_interval)
            cells += [f"{exclusion_rate:.1%}", f"{width:.2f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
