"""The interface that a model family implements. This module imports no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from vpeg_dist.config.protocols import DEFAULT_SAMPLE_COUNT, Objective
from vpeg_dist.config.schema import EvaluateSettings, RunSettings, TrainSettings
from vpeg_dist.storage.versions import (
    PIPELINE_VERSION,
    RUN_VERSION,
    TRAINER_VERSION,
    StageVersion,
)
from vpeg_dist.utils.errors import require

if TYPE_CHECKING:
    from vpeg_dist.data.dataset import ClipRecord, Dataset
    from vpeg_dist.families.model import TrainedModel
    from vpeg_dist.families.pipeline import TrainingPipeline
    from vpeg_dist.families.selection import ClipSelection
    from vpeg_dist.training.executor import LocalExecutor

MISSING_DATA_MESSAGE = "data: is not set. Give the output directory of `vpeg prepare` as data=DIR."


class EvaluationWindows(NamedTuple):
    """The name of the protocol to evaluate under, and the frames in one of its windows."""

    protocol_name: str
    window_length: int


@dataclass(kw_only=True)
class EvaluationContext:
    """The test clips of one evaluation, its settings, and the directory for its figures."""

    executor: LocalExecutor
    workspace: Path
    dataset: Dataset
    test_records: list[ClipRecord]
    settings: RunSettings  # Of the running command, which for `evaluate` are not the model's.
    protocol_name: str
    image_directory: Path  # Local, and it exists.
    sample_count: int = DEFAULT_SAMPLE_COUNT
    initial_worker_count: int | None = None  # See `TrainingPipeline`.


class Family(ABC):
    """Everything that the workflows need to train, evaluate and load one value of `task`.

    Settings are validated before torch is imported, so a subclass imports its pipeline, model and
    evaluator inside the methods that return or call them.
    """

    # A family with settings of its own subclasses `TrainSettings`, adding a section for them.
    settings_class: ClassVar[type[TrainSettings]] = TrainSettings
    # The KIND of `vpeg prepare` that the data must come from. None accepts any.
    importer_name: ClassVar[str | None] = None
    # Of the test scores. A finished run with another revision is scored again.
    evaluation_version: ClassVar[StageVersion] = StageVersion("evaluation")

    @abstractmethod
    def get_objective(self, settings: TrainSettings) -> Objective:
        """Return the protocol, and the validation metric that ranks models under it."""

    @abstractmethod
    def get_window_length(self, settings: TrainSettings) -> int:
        """Return the number of frames in a validation or test window."""

    @abstractmethod
    def get_stage_versions(self, settings: TrainSettings) -> list[StageVersion]:
        """Return the version of every cached stage that `settings` runs."""

    @abstractmethod
    def get_pipeline_class(self, settings: TrainSettings) -> type[TrainingPipeline]:
        """Return the class that trains a model with `settings`."""

    @abstractmethod
    def get_model_class(self, settings: TrainSettings) -> type[TrainedModel]:
        """Return the class that holds a model trained with `settings`."""

    @abstractmethod
    def evaluate_model(self, model: Any, context: EvaluationContext) -> dict[str, Any]:
        """Score `model` on `context.test_records`, and save its figures.

        Returns:
            The family's part of result.json, with at least `predictor`, `protocol`, `metrics`,
            `table` and `facts`.
        """

    def get_training_window_length(self, settings: TrainSettings) -> int:
        """Return the number of frames in a training window."""
        return self.get_window_length(settings)

    def validate_settings(self, settings: TrainSettings) -> None:
        """Raise `VpegError` for settings that contradict each other or do not apply.

        The default suits a family whose protocol has fixed windows.
        """
        require(settings.data, MISSING_DATA_MESSAGE)
        require(
            not (settings.context or settings.horizon),
            f"context and horizon: cannot be set, because {self.get_objective(settings).protocol} "
            "has fixed windows.",
        )
        require(
            settings.critic in (None, "none"),
            f"critic: '{settings.critic}' needs a predictor of motion features, not "
            f"task={settings.task}.",
        )

    def validate_dataset(self, settings: TrainSettings, dataset: Dataset) -> None:
        """Raise `VpegError` unless `dataset` holds the arrays that `settings` trains on."""
        importer_name = dataset.manifest["origin"].get("kind")
        require(
            self.importer_name in (None, importer_name),
            f"data: task={settings.task} needs the output of `vpeg prepare {self.importer_name}`, "
            f"but {dataset.directory} is of the kind '{importer_name}'.",
        )

    def validate_clips(  # noqa: B027
        self, settings: TrainSettings, dataset: Dataset, clips: ClipSelection
    ) -> None:
        """Raise `VpegError` if a later stage would fail on the selected `clips`."""

    def validate_evaluation(  # noqa: B027
        self,
        model: Any,
        settings: EvaluateSettings,
        dataset: Dataset,
        test_records: list[ClipRecord],
    ) -> None:
        """Raise `VpegError` if `vpeg evaluate` would fail to score `model` on `test_records`."""

    def has_scorable_window(
        self, settings: TrainSettings, dataset: Dataset, records: list[ClipRecord]
    ) -> bool:
        """Return whether validation or testing on `records` would score at least one window."""
        return any(record.length >= self.get_window_length(settings) for record in records)

    def get_validation_window_limit(
        self, settings: TrainSettings, records: list[ClipRecord]
    ) -> int | None:
        """Return the limit on each clip's windows, or None if it affects none of `records`."""
        return None

    def resolve_evaluation_windows(
        self, model_settings: TrainSettings, settings: EvaluateSettings
    ) -> EvaluationWindows:
        """Return the protocol under which `vpeg evaluate` with `settings` scores a model."""
        name = self.get_objective(model_settings).protocol
        require(
            not (settings.context or settings.horizon) and settings.protocol in (None, name),
            f"protocol, context and horizon: this model is scored only under {name}.",
        )
        return EvaluationWindows(name, self.get_window_length(model_settings))

    def get_run_version(self, settings: TrainSettings) -> str:
        """Return the version that names a run. It changes with any of its stages'."""
        versions = [
            RUN_VERSION,
            TRAINER_VERSION,
            PIPELINE_VERSION,
            *self.get_stage_versions(settings),
        ]
        return replace(RUN_VERSION, revision=sum(version.revision for version in versions)).key

    def get_study_version(self, settings: TrainSettings) -> str:
        """Return the version that names a study, whose stored trials include their scores."""
        return StageVersion(self.get_run_version(settings), self.evaluation_version.revision).key
