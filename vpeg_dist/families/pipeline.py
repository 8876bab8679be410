"""The base classes of training pipelines, which turn a prepared dataset into a trained model."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.clip import Clip
from vpeg_dist.data.dataset import ClipRecord, Dataset, read_clip
from vpeg_dist.families.base import Family
from vpeg_dist.families.leak_guard import collect_provenance
from vpeg_dist.families.model import ModelCard, TrainedModel
from vpeg_dist.families.registry import get_family
from vpeg_dist.families.selection import ClipSelection, select_clips
from vpeg_dist.nn.stored_names import load_stored_state
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.versions import PIPELINE_VERSION, StageVersion
from vpeg_dist.training.checkpoints import MetricsRecord, read_history
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.training.loaders import BatchLoader, ClipLoader
from vpeg_dist.training.stage_cache import (
    WINDOW_LIMIT_INPUT,
    TrainingStage,
    load_stage_weights,
    train_stage,
)
from vpeg_dist.training.stage_inputs import StageInputs, ValidationInput
from vpeg_dist.training.task import Task
from vpeg_dist.training.trainer import Schedule
from vpeg_dist.training.worker import TrainingJob

# Receives a stage's name and one record of its history.
StageMetricsCallback = Callable[[str, MetricsRecord], None]


def ignore_metrics(stage_name: str, record: MetricsRecord) -> None:
    """Discard `record`."""


@dataclass(kw_only=True)
class JobComponents:
    """The parts of a training job that differ between stages. They are pickled to the workers."""

    build_task: Callable[[], Task]
    loader: BatchLoader
    validate: Callable[[Any], dict[str, float]]  # Called with the task, on rank 0.


@dataclass(kw_only=True)
class TrainingPipeline:
    """Runs each stage of a family when it is first needed. Stages are cached in `workspace`."""

    settings: TrainSettings
    dataset: Dataset
    executor: LocalExecutor
    workspace: Path
    on_metrics: StageMetricsCallback = ignore_metrics
    # The worker count that names trained stages, which a resumed run keeps. None: the executor's.
    initial_worker_count: int | None = None
    holds_out_whole_share: bool = False  # See `select_clips`.

    @cached_property
    def family(self) -> Family:
        """The family that `settings.task` names."""
        return get_family(self.settings)

    @cached_property
    def clips(self) -> ClipSelection:
        """The training, validation, bank and test clips."""
        return select_clips(self.settings, self.dataset, self.holds_out_whole_share)

    @property
    def validation_basis(self) -> str:
        """A digest that is equal for runs whose validation scores are comparable."""
        names = [record.name for record in self.clips.validation]
        if window_limit := self.clips.validation_window_limit:
            return compute_digest(self.dataset.fingerprint, names, window_limit)
        return compute_digest(self.dataset.fingerprint, names)

    @property
    def schedule(self) -> Schedule:
        """The schedule of the main network."""
        return Schedule(
            step_count=self.settings.steps,
            batch_size=self.settings.batch,
            seed=self.settings.seed,
            precision=self.settings.precision,
        )

    @property
    def min_batch_size(self) -> int:
        """The smallest batch of any stage, which limits the number of workers."""
        return self.settings.batch

    def estimate_bank_bytes(self) -> int:
        """Return the memory that the index needs, without running any stage."""
        return 0

    def train_model(self) -> TrainedModel:
        """Run or finish every stage, and return the trained model."""
        raise NotImplementedError

    def run_stage(
        self,
        name: str,
        *,
        schedule: Schedule,
        inputs: StageInputs,
        build_components: Callable[[], JobComponents],
    ) -> Path:
        """Train the stage `name` on `clips.training`, and return its output directory.

        `inputs` holds whatever determines the weights besides the clips and `schedule`.
        """
        clip_inputs = StageInputs(
            training_clips=[record.content_key for record in self.clips.training],
            validation_clips=ValidationInput(
                [record.content_key for record in self.clips.validation]
            ),
        )
        stage = TrainingStage(
            name=name,
            schedule=schedule,
            inputs=StageInputs(
                inputs,
                data_fingerprint=self.dataset.fingerprint,
                clips=clip_inputs,
                validation_count=ValidationInput(self.settings.validation.times),
                pipeline_version=PIPELINE_VERSION.key,
            ),
            build_job=partial(self._build_job, name, schedule, build_components),
        )
        # Only the predictor is validated on the protocol's windows.
        if name == "predictor" and self.clips.validation_window_limit:
            stage.inputs[WINDOW_LIMIT_INPUT] = ValidationInput(self.clips.validation_window_limit)
        return train_stage(
            stage,
            executor=self.executor,
            workspace=self.workspace,
            initial_worker_count=self.initial_worker_count,
            on_metrics=partial(self.on_metrics, name),
        )

    def _build_job(
        self, name: str, schedule: Schedule, build_components: Callable[[], JobComponents]
    ) -> TrainingJob:
        components = build_components()
        return TrainingJob(
            name=name,
            build_task=components.build_task,
            loader=components.loader,
            schedule=schedule,
            validate=components.validate if self.clips.validation else None,
            validation_count=self.settings.validation.times,
            checkpoint_seconds=self.settings.checkpoint_seconds,
        )

    def build_card(self, stage_directory: Path | None, array_name: str) -> ModelCard:
        """Describe a model that reads `array_name`. An untrained one has no `stage_directory`."""
        last_record = read_history(stage_directory)[-1] if stage_directory else {}
        return ModelCard(
            classes=self.clips.classes,
            input_shape=self.dataset.shapes[array_name],
            skeleton=self.dataset.skeleton,
            framing=self.dataset.framing,
            data_fingerprint=self.dataset.fingerprint,
            seen=[record.content for record in self.clips.training + self.clips.validation],
            weights=stage_directory.name if stage_directory else "",
            scores={name: value for name, value in last_record.items() if name.startswith("val/")},
            provenance=collect_provenance(
                self.dataset, self.clips.training + self.clips.validation + self.clips.bank
            ),
        )


def create_pipeline(
    settings: TrainSettings,
    dataset: Dataset,
    executor: LocalExecutor,
    workspace: Path,
    on_metrics: StageMetricsCallback = ignore_metrics,
    initial_worker_count: int | None = None,
    holds_out_whole_share: bool = False,
) -> TrainingPipeline:
    """Return the pipeline of the family that `settings` selects. No stage runs yet."""
    return get_family(settings).get_pipeline_class(settings)(
        settings=settings,
        dataset=dataset,
        executor=executor,
        workspace=workspace,
        on_metrics=on_metrics,
        initial_worker_count=initial_worker_count,
        holds_out_whole_share=holds_out_whole_share,
    )


@dataclass(kw_only=True)
class _SingleNetworkValidator:
    """Score the network in training through `model`, as the trained model will be scored."""

    model: Any
    directory: Path
    records: list[ClipRecord]
    compute_metrics: Callable[[Any, list[Clip]], dict[str, float]]

    def __call__(self, task: Any) -> dict[str, float]:
        self.model.network = task.network
        clips = [read_clip(self.directory, record) for record in self.records]
        return self.compute_metrics(self.model, clips)


class SingleNetworkPipeline(TrainingPipeline):
    """Trains a `SingleNetworkModel` in one stage, on windows of the clips as they are stored.

    The network's settings are the section of the settings that is named after `task`.
    """

    # A `SingleNetworkTask` subclass, built from the network's settings and the optimizer's.
    task_class: ClassVar[Callable[..., Task]]
    version: ClassVar[StageVersion]
    array_name: ClassVar[str] = "keypoints"

    @staticmethod
    def compute_validation_metrics(model: Any, clips: list[Clip]) -> dict[str, float]:
        """Score `model` on the validation `clips`. The result includes the objective's metric."""
        raise NotImplementedError

    def train_model(self) -> TrainedModel:
        inputs = StageInputs(
            task=self.settings.task,
            network=asdict(getattr(self.settings, self.settings.task)),
            optimiser=asdict(self.settings.optimiser),
            version=self.version.key,
        )
        stage_directory = self.run_stage(
            "predictor",
            schedule=self.schedule,
            inputs=inputs,
            build_components=self._build_components,
        )
        model = self._build_model(stage_directory)
        weights = load_stage_weights(stage_directory, "network")
        load_stored_state(model.get_networks()["network"], weights)
        return model

    def _build_model(self, stage_directory: Path | None) -> TrainedModel:
        model_class = self.family.get_model_class(self.settings)
        return model_class(self.settings, self.build_card(stage_directory, self.array_name))

    def _build_components(self) -> JobComponents:
        network_settings = getattr(self.settings, self.settings.task)
        return JobComponents(
            build_task=partial(type(self).task_class, network_settings, self.settings.optimiser),
            loader=ClipLoader(
                directory=self.dataset.directory,
                records=self.clips.training,
                window_length=self.family.get_training_window_length(self.settings),
                classes=self.clips.classes,
                array_name=self.array_name,
            ),
            validate=_SingleNetworkValidator(
                model=self._build_model(None),
                directory=self.dataset.directory,
                records=self.clips.validation,
                compute_metrics=self.compute_validation_metrics,
            ),
        )
