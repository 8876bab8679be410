"""The stored state of a study's trials: trials.json, and one directory per trial."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from vpeg_dist.storage.files import read_json, write_json
from vpeg_dist.storage.hashing import compute_digest

TrialConfig = dict[str, Any]

RECORDS_NAME = "trials.json"
# Files in a trial's directory: its error message, and the directory of its latest training job.
ERROR_NAME = "error.txt"
JOB_RECORD_NAME = "training.json"


class TrialStatus(StrEnum):
    """A trial's status. The values are stored in trials.json and shown in reports."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


@dataclass(kw_only=True)
class TrialRecord:
    """The status, progress and latest metrics of one trial."""

    config: TrialConfig
    status: TrialStatus = TrialStatus.RUNNING
    step: int = 0
    step_count: int = 0
    duration_seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    error: str = ""

    @property
    def name(self) -> str:
        """The trial's display name."""
        return format_trial_name(self.config)

    @property
    def is_complete(self) -> bool:
        """Whether a resumed study keeps this trial's result. All other trials run again."""
        return self.status in (TrialStatus.FINISHED, TrialStatus.STOPPED_EARLY)

    def to_stored(self) -> dict[str, Any]:
        """Return this trial's entry in trials.json."""
        return {
            "config": self.config,
            "status": self.status.value,
            "step": self.step,
            "steps": self.step_count,
            "seconds": self.duration_seconds,
            "metrics": self.metrics,
            "error": self.error,
        }

    @classmethod
    def from_stored(cls, entry: dict[str, Any]) -> TrialRecord:
        """Return the record of an `entry` of trials.json."""
        return cls(
            config=entry["config"],
            status=TrialStatus(entry["status"]),
            step=entry["step"],
            step_count=entry["steps"],
            duration_seconds=entry["seconds"],
            metrics=entry["metrics"],
            error=entry["error"],
        )


def read_trial_records(study_directory: Path) -> list[TrialRecord]:
    """Return the records in `study_directory`, or an empty list for a new study."""
    entries = read_json(study_directory / RECORDS_NAME, [])
    return [TrialRecord.from_stored(entry) for entry in entries]


def write_trial_records(study_directory: Path, records: list[TrialRecord]) -> None:
    """Replace trials.json in `study_directory` with `records`, atomically."""
    write_json(study_directory / RECORDS_NAME, [record.to_stored() for record in records])


def get_trial_directory(study_directory: Path, config: TrialConfig) -> Path:
    """Return the directory, within `study_directory`, of the trial with `config`."""
    return study_directory / "trials" / compute_digest(config)


def format_trial_name(config: TrialConfig) -> str:
    """Return `config` as space-separated `key=value` pairs, sorted by key."""
    return " ".join(f"{key}={value}" for key, value in sorted(config.items()))
