"""One trial of a hold-out study: train one model, and score every arm that uses its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vpeg_dist.config.protocols import DEFAULT_SAMPLE_COUNT
from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.dataset import ClipRecord
from vpeg_dist.data.splits import select_first_sources
from vpeg_dist.distributed.tune import report_metrics
from vpeg_dist.families.pipeline import StageMetricsCallback, ignore_metrics
from vpeg_dist.families.selection import ClipSelection
from vpeg_dist.families.video.clip_validation import build_bank_clips, validate_test_clips
from vpeg_dist.families.video.evaluation.evaluator import score_records
from vpeg_dist.families.video.evaluation.gallery import save_gallery
from vpeg_dist.families.video.evaluation.methods import (
    ForecastMethod,
    PredictionMethod,
    build_baseline_methods,
)
from vpeg_dist.families.video.evaluation.scoring import ScoreTable, VideoEvaluator
from vpeg_dist.families.video.guided_pipeline import GuidedPipeline
from vpeg_dist.families.video.inference.guided_model import GuidedVideoModel
from vpeg_dist.families.video.predictors.training_free import PlainCopyPredictor
from vpeg_dist.retrieval.bank import NoExamplesError
from vpeg_dist.retrieval.catalog import BankCatalog
from vpeg_dist.storage.files import publish_directory
from vpeg_dist.studies.holdout_scores import IMAGE_DIRECTORY_NAME, PRIMARY_ARM, write_trial_scores
from vpeg_dist.studies.settings import HoldoutSettings
from vpeg_dist.studies.trial_records import TrialConfig
from vpeg_dist.studies.trial_runner import TrialRunner
from vpeg_dist.training.checkpoints import MetricsRecord
from vpeg_dist.training.executor import LocalExecutor

REPORTED_STEP_COUNT = 20  # The approximate number of points on each training curve.


class Arm(NamedTuple):
    """A named combination of a predictor and a bank."""

    name: str
    method: PredictionMethod
    # A few-shot bank may contain no usable window, in which case its arm is omitted.
    is_few_shot: bool = False


@dataclass(kw_only=True)
class HoldoutTrialRunner(TrialRunner):
    """Run the trial of one held-out class, method and seed."""

    study_settings: HoldoutSettings

    def resolve_settings(self, config: TrialConfig) -> TrainSettings:
        """Return the settings for `config`. Methods differ only in classes and predictor."""
        held_out_class = config["held_out"]
        method = config["method"]
        candidate_classes = self.base.resolve_settings().classes.train or self.dataset.classes
        training_classes = [name for name in candidate_classes if name != held_out_class]
        if method == "anchored_trained_on_class":
            training_classes.append(held_out_class)
        overrides = {
            "seed": config["seed"],
            "predictor": "anchored" if method == "baselines" else method.partition("_")[0],
            "classes.train": training_classes,
            "classes.test": [held_out_class],
            "classes.bank": [held_out_class],
        }
        if method == "unguided_finetuned":
            overrides |= {
                "classes.train": [held_out_class],
                "validation.share": 0,
                "validation.classes": None,
            }
        return self.base.resolve_settings(overrides)

    def validate_clips(self, settings: TrainSettings, clips: ClipSelection) -> None:
        """With `split=train`, raise `VpegError` unless the bank's own clips can be scored."""
        if self.study_settings.split == "train":
            validate_test_clips(
                build_bank_clips(settings, self.dataset.directory, clips.bank),
                protocol=settings.resolved_protocol,
                dataset=self.dataset,
                records=clips.bank,
                bank_classes=settings.classes.bank,
            )

    def describe_window_limit(self, class_name: str) -> str | None:
        """Return a sentence about the scored clips of `class_name`, if a limit excludes windows."""
        records = self.dataset.select_records(self.study_settings.split, [class_name])
        protocol = self.base.resolve_settings().resolved_protocol
        return protocol.describe_window_limit([record.length for record in records])

    def run_trial(self, config: TrialConfig, executor: LocalExecutor, directory: Path) -> None:
        settings = self.resolve_settings(config)
        method = config["method"]
        on_metrics = partial(_report_training_metrics, settings.steps)
        pipeline = self._create_pipeline(settings, executor, on_metrics)
        self.validate_clips(settings, pipeline.clips)
        if method == "unguided_finetuned":
            initial_settings = self.resolve_settings(config | {"method": "unguided"})
            pipeline.initial_pipeline = self._create_pipeline(initial_settings, executor)
        if method == "baselines":
            arms = self._iterate_baseline_arms(pipeline)
        else:
            arms = self._iterate_model_arms(method, pipeline)
        table = self._score_arms(arms, pipeline, directory)
        metrics = table.compute_metrics()
        write_trial_scores(directory, table)
        # The trial's main arm is also reported as `test/`, so that all trials share a metric name.
        main_prefix = "copy/" if method == "baselines" else f"{method}/"
        test_metrics = {
            f"test/{name.removeprefix(main_prefix)}": value
            for name, value in metrics.items()
            if name.startswith(main_prefix)
        }
        report_metrics(metrics | test_metrics, settings.steps)

    def _create_pipeline(
        self,
        settings: TrainSettings,
        executor: LocalExecutor,
        on_metrics: StageMetricsCallback = ignore_metrics,
    ) -> GuidedPipeline:
        return GuidedPipeline(
            settings=settings,
            dataset=self.dataset,
            executor=executor,
            workspace=self.workspace,
            on_metrics=on_metrics,
            holds_out_whole_share=self.holds_out_whole_share,
        )

    def _score_arms(
        self, arms: Iterator[Arm], pipeline: GuidedPipeline, directory: Path
    ) -> ScoreTable:
        """Score `arms` one at a time, and save the first seed's gallery in `directory`."""
        settings = pipeline.settings
        clips = pipeline.clips
        records = clips.test if self.study_settings.split == "test" else clips.bank
        table = ScoreTable(settings.resolved_protocol)
        for arm in arms:
            evaluator = VideoEvaluator(
                protocol=settings.resolved_protocol,
                methods={arm.name: arm.method},
                codec=pipeline.codec,
                sample_count=DEFAULT_SAMPLE_COUNT,
                seed=settings.seed,
            )
            try:
                arm_table = score_records(
                    pipeline.executor, evaluator, dataset=self.dataset, records=records
                )
            except NoExamplesError:
                if arm.is_few_shot:
                    continue
                raise
            table.sources = arm_table.sources
            table.method_scores |= arm_table.method_scores
            if arm.name == PRIMARY_ARM and settings.seed == self.study_settings.seeds[0]:
                with publish_directory(directory / IMAGE_DIRECTORY_NAME) as staging_directory:
                    save_gallery(
                        staging_directory,
                        evaluator=evaluator,
                        method_name=arm.name,
                        dataset=self.dataset,
                        records=records,
                    )
        return table

    def _iterate_few_shot_banks(
        self, pipeline: GuidedPipeline
    ) -> Iterator[tuple[int, list[ClipRecord]]]:
        """Yield each of `bank_sizes` below the full bank's video count, with that bank's clips."""
        window_length = pipeline.settings.resolved_protocol.window_length
        records = [record for record in pipeline.clips.bank if record.length >= window_length]
        video_count = len({record.source for record in records})
        # With `split=train` the scored video is in the bank, and cannot supply its own examples.
        min_bank_size = 1 if self.study_settings.split == "test" else 2
        for bank_size in sorted(set(self.study_settings.bank_sizes)):
            if min_bank_size <= bank_size < video_count:
                yield bank_size, select_first_sources(records, bank_size, pipeline.settings.seed)

    def _iterate_baseline_arms(self, pipeline: GuidedPipeline) -> Iterator[Arm]:
        """Yield the training-free arms, opening each bank only when it is needed."""
        catalog = pipeline.build_catalog(pipeline.clips.bank)
        for name, method in _build_baselines(pipeline, catalog).items():
            yield Arm(name, method)
        unmirrored_catalog = replace(catalog, examples=replace(catalog.examples, mirror=False))
        copy_forecaster = _build_baselines(pipeline, unmirrored_catalog)["copy"].forecaster
        assert copy_forecaster is not None
        plain_copy = replace(copy_forecaster, predictor=PlainCopyPredictor(DEFAULT_SAMPLE_COUNT))
        yield Arm("plain_copy", ForecastMethod(plain_copy))
        for bank_size, records in self._iterate_few_shot_banks(pipeline):
            baselines = _build_baselines(pipeline, pipeline.build_catalog(records))
            yield Arm(f"copy_bank_{bank_size}", baselines["copy"], is_few_shot=True)

    def _iterate_model_arms(self, method: str, pipeline: GuidedPipeline) -> Iterator[Arm]:
        """Train the model of `method`, and yield the arms that use its weights."""
        model = pipeline.train_model()
        bank = pipeline.executor.open_bank(model.catalog)
        yield Arm(method, ForecastMethod(model.create_forecaster(bank)))
        if method == PRIMARY_ARM:
            yield from self._iterate_retrieval_ablations(model, pipeline)

    def _iterate_retrieval_ablations(
        self, model: GuidedVideoModel, pipeline: GuidedPipeline
    ) -> Iterator[Arm]:
        """Yield the arms that change only the examples that `model` is given."""
        executor = pipeline.executor
        bank = executor.open_bank(model.catalog)
        random_forecaster = replace(model.create_forecaster(bank), random_examples=True)
        yield Arm("anchored_random_examples", ForecastMethod(random_forecaster))
        example_counts = set(self.study_settings.k_values) - {model.dimensions.example_count}
        for example_count in sorted(example_counts):
            forecaster = model.with_example_count(example_count).create_forecaster(bank)
            yield Arm(f"anchored_k_{example_count}", ForecastMethod(forecaster))
        for bank_size, records in self._iterate_few_shot_banks(pipeline):
            forecaster = model.create_forecaster(
                executor.open_bank(pipeline.build_catalog(records))
            )
            yield Arm(f"anchored_bank_{bank_size}", ForecastMethod(forecaster), is_few_shot=True)
        unlabeled_examples = replace(pipeline.settings.examples, same_class=False)
        for bank_name, classes in (("seen", model.card.classes), ("all", self.dataset.classes)):
            catalog = pipeline.build_catalog(self.dataset.select_records("train", classes))
            pooled_bank = executor.open_bank(replace(catalog, examples=unlabeled_examples))
            forecaster = model.create_forecaster(pooled_bank)
            yield Arm(f"anchored_{bank_name}_bank", ForecastMethod(forecaster))


def _build_baselines(pipeline: GuidedPipeline, catalog: BankCatalog) -> dict[str, PredictionMethod]:
    return build_baseline_methods(
        pipeline.executor,
        catalog,
        protocol=pipeline.settings.resolved_protocol,
        sample_count=DEFAULT_SAMPLE_COUNT,
    )


def _report_training_metrics(step_count: int, stage_name: str, record: MetricsRecord) -> None:
    """Report the predictor's `record` if it has validation scores or is at a reported step."""
    step = int(record["step"])
    metrics = {name: value for name, value in record.items() if "/" in name}
    is_reported_step = step % max(1, step_count // REPORTED_STEP_COUNT) == 0
    has_validation = any(name.startswith("val/") for name in metrics)
    if stage_name == "predictor" and (is_reported_step or has_validation):
        report_metrics(metrics, step)
