"""Per-window scores of a hold-out study: their file format, and their statistics per class."""

import io
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.evaluation.statistics import classify_difference, compute_bootstrap_interval
from vpeg_dist.families.video.evaluation.scoring import ScoreTable
from vpeg_dist.storage.files import write_atomically
from vpeg_dist.studies.trial_records import TrialRecord, TrialStatus, get_trial_directory

PRIMARY_ARM = "anchored"  # The method under test. All other arms are compared with it.
SCORES_NAME = "scores.npz"
IMAGE_DIRECTORY_NAME = "pictures"

ScoreColumns = dict[str, np.ndarray]  # The fields of `WindowScores`, by name.


@dataclass(kw_only=True)
class ClassScores:
    """The per-window scores of every arm and seed on one held-out class."""

    protocol: Protocol
    video_ids: np.ndarray  # [windows]
    # Indexed by arm name, then by seed.
    arms: dict[str, dict[int, ScoreColumns]] = field(default_factory=lambda: defaultdict(dict))
    image_directory: Path | None = None

    @property
    def video_count(self) -> int:
        """The number of distinct videos that the windows come from."""
        return len(np.unique(self.video_ids))

    def stack_scores(self, arm: str, column: str, seeds: list[int] | None = None) -> np.ndarray:
        """Return `column` of `arm` as [seeds, windows, ...], for `seeds` or for all its seeds."""
        return np.stack([self.arms[arm][seed][column] for seed in seeds or self.arms[arm]])

    def compute_primary_score(self, arm: str) -> float:
        """Return the primary metric of `arm`, averaged over seeds and windows."""
        return float(self.stack_scores(arm, "best").mean())

    def compute_statistics(self, arm: str) -> dict[str, dict[str, Any]]:
        """Return, per metric, the interval of `arm` and its standard deviation over seeds.

        If `arm` shares seeds with `PRIMARY_ARM`, each entry also has the paired `difference`,
        `PRIMARY_ARM` minus `arm`, and its `verdict`.
        """
        paired_seeds = []
        if arm != PRIMARY_ARM:
            paired_seeds = sorted(set(self.arms[arm]) & set(self.arms.get(PRIMARY_ARM, ())))
        statistics = {}
        for metric, column in self.protocol.score_columns.items():
            scores = self.stack_scores(arm, column)
            interval = compute_bootstrap_interval(scores, self.video_ids)
            entry: dict[str, Any] = interval._asdict()
            entry["seeds"] = len(scores)
            entry["seed_sd"] = float(scores.mean(1).std(ddof=1)) if len(scores) > 1 else None
            if paired_seeds:
                entry |= self._compare_with_primary_arm(arm, column, paired_seeds)
            statistics[metric] = entry
        return statistics

    def compute_curve(self, prefix: str) -> dict[int, float]:
        """Return the primary score of each arm named `{prefix}{N}`, by ascending N."""
        x_values = [int(arm.removeprefix(prefix)) for arm in self.arms if arm.startswith(prefix)]
        return {x: self.compute_primary_score(f"{prefix}{x}") for x in sorted(x_values)}

    def _compare_with_primary_arm(self, arm: str, column: str, seeds: list[int]) -> dict[str, Any]:
        primary_scores = self.stack_scores(PRIMARY_ARM, column, seeds)
        differences = primary_scores - self.stack_scores(arm, column, seeds)
        interval = compute_bootstrap_interval(differences, self.video_ids)
        higher_is_better = self.protocol.scores_pixels and column != "energy"
        return {
            "difference": interval._asdict(),
            "verdict": classify_difference(interval, self.video_count, higher_is_better),
        }


def write_trial_scores(trial_directory: Path, table: ScoreTable) -> None:
    """Write `table` to scores.npz as the arrays `videos` and `{arm}/{column}`."""
    arrays = {
        f"{arm}/{column}": scores
        for arm in table.method_scores
        for column, scores in table.get_scores(arm)._asdict().items()
    }
    buffer = io.BytesIO()
    np.savez(buffer, videos=np.array(table.sources), **arrays)
    write_atomically(trial_directory / SCORES_NAME, buffer.getvalue())


def read_class_scores(
    study_directory: Path, records: list[TrialRecord], protocol: Protocol
) -> dict[str, ClassScores]:
    """Read the scores of the finished trials among `records`, grouped by held-out class."""
    scores_by_class: dict[str, ClassScores] = {}
    finished_configs = [
        record.config for record in records if record.status == TrialStatus.FINISHED
    ]
    for config in sorted(finished_configs, key=lambda config: (config["held_out"], config["seed"])):
        trial_directory = get_trial_directory(study_directory, config)
        buffer = io.BytesIO((trial_directory / SCORES_NAME).read_bytes())
        with np.load(buffer, allow_pickle=False) as archive:
            arrays = dict(archive)
        video_ids = arrays.pop("videos")
        class_scores = scores_by_class.setdefault(
            config["held_out"], ClassScores(protocol=protocol, video_ids=video_ids)
        )
        assert np.array_equal(class_scores.video_ids, video_ids), (
            f"{trial_directory} scored different windows from the other trials of its class."
        )
        for array_name, scores in arrays.items():
            arm, column = array_name.split("/")
            class_scores.arms[arm].setdefault(config["seed"], {})[column] = scores
        if (trial_directory / IMAGE_DIRECTORY_NAME).exists():
            class_scores.image_directory = trial_directory / IMAGE_DIRECTORY_NAME
    return scores_by_class
