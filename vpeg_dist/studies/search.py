"""Hyperparameter search. Trials are ranked by a validation score, and only the best is tested."""

import itertools
import math
from pathlib import Path
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from vpeg_dist.config.loader import SettingsLayer
from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.distributed.tune import report_metrics
from vpeg_dist.distributed.tune_search import VALIDATION_ROUND_KEY, OptunaAshaSearch, SearchStrategy
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.registry import get_family
from vpeg_dist.families.selection import select_clips
from vpeg_dist.storage.workspace import get_workspace
from vpeg_dist.studies.search_report import write_search_report
from vpeg_dist.studies.settings import SearchSettings, StudyBaseSettings
from vpeg_dist.studies.space import SearchRange, SearchSpace, to_settings_layer
from vpeg_dist.studies.study import Study, open_study
from vpeg_dist.studies.trial_records import TrialConfig, TrialRecord, TrialStatus
from vpeg_dist.studies.trial_runner import TrialRunner
from vpeg_dist.training.checkpoints import MetricsRecord
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.utils.errors import require
from vpeg_dist.workflows.train import open_dataset, train_model


class _ValidationReporter:
    """Report each validation of the predictor to Tune, numbered from 1."""

    def __init__(self) -> None:
        self.validation_count = 0

    def __call__(self, stage_name: str, record: MetricsRecord) -> None:
        if stage_name == "predictor" and any(name.startswith("val/") for name in record):
            self.validation_count += 1
            metrics = record | {VALIDATION_ROUND_KEY: self.validation_count}
            report_metrics(metrics, int(record["step"]))


class SearchTrialRunner(TrialRunner):
    """Train one candidate and report its validation scores, without scoring any test clip."""

    def resolve_settings(self, config: TrialConfig) -> TrainSettings:
        return self.base.resolve_settings(to_settings_layer(config))

    def run_trial(self, config: TrialConfig, executor: LocalExecutor, directory: Path) -> None:
        pipeline = create_pipeline(
            self.resolve_settings(config),
            self.dataset,
            executor=executor,
            workspace=self.workspace,
            on_metrics=_ValidationReporter(),
            holds_out_whole_share=self.holds_out_whole_share,
        )
        pipeline.train_model()


def run_search(
    settings: SearchSettings, base: StudyBaseSettings, space: SearchSpace
) -> dict[str, Any]:
    """Run the trials that have not completed, then test and register the best one.

    Args:
        settings: The search method and its options.
        base: The training settings that all trials share.
        space: The values of the training settings that differ between trials.

    Returns:
        The content of result.json.
    """
    dataset = open_dataset(base.resolve_settings())
    validation_layer = build_validation_layer(settings, base.resolve_settings(), dataset)
    base = StudyBaseSettings([*base.layers, validation_layer])
    trial_settings = base.resolve_settings()
    family = get_family(trial_settings)
    objective = family.get_objective(trial_settings)
    metric = f"val/{objective.metric}"
    clips = select_clips(trial_settings, dataset)
    require(
        family.has_scorable_window(trial_settings, dataset, clips.validation),
        f"validation: a search needs validation clips with a scorable window, and "
        f"{dataset.directory} yields none with validation.share={trial_settings.validation.share} "
        f"and validation.classes={trial_settings.validation.classes}.",
    )
    trial_count = _count_trials(settings, space)
    with open_study(
        settings,
        SearchTrialRunner(base=base, dataset=dataset, workspace=get_workspace()),
        trial_settings=trial_settings,
        trial_count=trial_count,
        space=space,
        window_limit=clips.validation_window_limit,
    ) as study:
        strategy: SearchStrategy
        if settings.method == "grid":
            strategy = study.build_listed_search(_list_grid_configs(space))
        else:
            strategy = _build_optuna_search(
                study,
                space=space,
                trial_settings=trial_settings,
                metric=metric,
                higher_is_better=objective.higher_is_better,
                trial_count=trial_count,
            )
        study.run_trials(strategy, displayed_metric=metric)
        ranked_records = sorted(
            study.records,
            key=lambda record: _get_ranking_key(record, metric, objective.higher_is_better),
        )
        best_layer = to_settings_layer(ranked_records[0].config)
        best_settings = base.resolve_settings(best_layer, {"out": None})
        result = write_search_report(
            study.report_directory,
            ranked_records=ranked_records,
            metric=metric,
            best_settings=best_settings,
            best_result=train_model(best_settings, parent_run_id=study.parent_run.id),
        )
        study.parent_run.log_metrics(result["metrics"])
    return result


def build_validation_layer(
    settings: SearchSettings, train_settings: TrainSettings, dataset: Dataset
) -> SettingsLayer:
    """Return the layer that sets `validation.classes`, which must not overlap `classes.test`."""
    training_classes = dataset.resolve_classes("classes.train", train_settings.classes.train)
    validation_classes = train_settings.validation.classes
    test_classes = set(train_settings.classes.test or ())
    if settings.generalise and validation_classes is None:
        candidates = [name for name in training_classes if name not in test_classes]
        require(
            candidates and len(training_classes) > 1,
            "generalise: needs at least two training classes, one of them not in classes.test, "
            f"but they are {', '.join(training_classes)}.",
        )
        development_classes = [name for name in candidates if name in settings.development]
        validation_classes = development_classes or candidates[-1:]
    overlap = sorted(set(validation_classes or ()) & test_classes)
    require(
        not overlap,
        f"validation.classes: {', '.join(overlap)} is the search's target, in classes.test.",
    )
    return {"validation.classes": validation_classes}


def _get_listed_values(space: SearchSpace) -> dict[str, list[Any]]:
    """Return the entries of `space` that are lists of values, not ranges."""
    return {key: values for key, values in space.items() if isinstance(values, list)}


def _count_trials(settings: SearchSettings, space: SearchSpace) -> int:
    """Return the search's total number of trials. A grid cannot include a range."""
    listed_values = _get_listed_values(space)
    if range_keys := [key for key in space if key not in listed_values]:
        require(settings.method != "grid", f"space.{range_keys[0]}: a range needs method=optuna.")
        return settings.trials
    grid_size = math.prod(map(len, listed_values.values()))
    return grid_size if settings.method == "grid" else min(grid_size, settings.trials)


def _list_grid_configs(space: SearchSpace) -> list[TrialConfig]:
    listed_values = _get_listed_values(space)
    combinations = itertools.product(*listed_values.values())
    return [dict(zip(listed_values, values, strict=True)) for values in combinations]


def _build_optuna_search(
    study: Study,
    *,
    space: SearchSpace,
    trial_settings: TrainSettings,
    metric: str,
    higher_is_better: bool,
    trial_count: int,
) -> OptunaAshaSearch:
    """Return a strategy that knows the completed trials of `study`, and reruns interrupted ones."""
    return OptunaAshaSearch(
        distributions={key: _to_distribution(values) for key, values in space.items()},
        metric=metric,
        higher_is_better=higher_is_better,
        # The offset keeps a resumed search from sampling the same configs again.
        seed=(trial_settings.seed + len(study.records)) % 2**32,
        validation_count=trial_settings.validation.times,
        total_trial_count=trial_count,
        completed_trials=[
            (record.config, record.metrics[metric]) for record in study.completed_records
        ],
        queued_configs=[
            record.config
            for record in study.records
            if record.status in (TrialStatus.RUNNING, TrialStatus.INTERRUPTED)
        ],
    )


def _to_distribution(values: list[Any] | SearchRange) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(values)
    if values.is_integer:
        return IntDistribution(int(values.low), int(values.high), values.log)
    return FloatDistribution(values.low, values.high, values.log)


def _get_ranking_key(
    record: TrialRecord, metric: str, higher_is_better: bool
) -> tuple[bool, float, str]:
    """Return a key that sorts finished trials first, then by `metric`, best first, then by name."""
    score = record.metrics.get(metric, math.nan)
    cost = -score if higher_is_better else score
    is_unfinished = record.status != TrialStatus.FINISHED
    return is_unfinished, math.inf if math.isnan(cost) else cost, record.name
