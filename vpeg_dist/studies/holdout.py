"""Hold-out studies: one trial per held-out class, method and seed, followed by a report."""

from typing import Any

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.families.selection import select_clips
from vpeg_dist.storage.workspace import get_workspace
from vpeg_dist.studies.holdout_report import write_holdout_report
from vpeg_dist.studies.holdout_scores import PRIMARY_ARM, read_class_scores
from vpeg_dist.studies.holdout_trials import HoldoutTrialRunner
from vpeg_dist.studies.settings import HOLDOUT_METHODS, HoldoutSettings, StudyBaseSettings
from vpeg_dist.studies.study import open_study
from vpeg_dist.studies.trial_records import TrialConfig
from vpeg_dist.utils.errors import VpegError, require
from vpeg_dist.workflows.train import open_dataset

# These train on the held-out class's training split, so `split=train` cannot score them.
METHODS_TRAINED_ON_HELD_OUT_CLASS = ("anchored_trained_on_class", "unguided_finetuned")


def run_holdout(settings: HoldoutSettings, base: StudyBaseSettings) -> dict[str, Any]:
    """Run the trials that have not finished, and report on all finished trials.

    Args:
        settings: The held-out classes, methods and seeds.
        base: The training settings that all trials share.

    Returns:
        The content of result.json.
    """
    train_settings = base.resolve_settings()
    _validate_train_settings(train_settings)
    dataset = open_dataset(train_settings)
    held_out_classes = _resolve_held_out_classes(settings, train_settings, dataset)
    configs = _list_trial_configs(settings, held_out_classes)
    runner = HoldoutTrialRunner(
        study_settings=settings, base=base, dataset=dataset, workspace=get_workspace()
    )
    protocol = train_settings.resolved_protocol
    has_capped_clips = any(map(runner.describe_window_limit, held_out_classes))
    with open_study(
        settings,
        runner,
        trial_settings=_find_feasible_settings(runner, configs),
        trial_count=len(configs),
        window_limit=protocol.max_clip_window_count if has_capped_clips else None,
    ) as study:
        study.run_trials(
            study.build_listed_search(configs), displayed_metric=f"test/{protocol.primary_metric}"
        )
        result = write_holdout_report(
            study.report_directory,
            scores_by_class=read_class_scores(study.directory, study.records, protocol),
            records=study.records,
            runner=runner,
        )
        study.parent_run.log_metrics(
            {_sanitize_metric_name(name): value for name, value in result["metrics"].items()}
        )
    return result


def _validate_train_settings(settings: TrainSettings) -> None:
    """Raise `VpegError` if `settings` sets a key that the study controls."""
    require(
        settings.classes.test is None and settings.classes.bank is None,
        "classes.test and classes.bank: a hold-out study sets these itself. Use held_out=[a,b].",
    )
    require(
        settings.predictor == PRIMARY_ARM,
        f"predictor: cannot be '{settings.predictor}', because a hold-out study sets it for each "
        "trial. Use methods=[a,b].",
    )
    require(
        settings.task == "video", f"task: a hold-out study needs 'video', not '{settings.task}'."
    )


def _resolve_held_out_classes(
    settings: HoldoutSettings, train_settings: TrainSettings, dataset: Dataset
) -> list[str]:
    """Return the classes to hold out, checked against the training and validation classes."""
    training_classes = dataset.resolve_classes("classes.train", train_settings.classes.train)
    held_out_classes = dataset.resolve_classes("held_out", settings.held_out)
    require(
        len(training_classes) > 1 or training_classes[0] not in held_out_classes,
        f"held_out: holding out {training_classes[0]} leaves no class to train on.",
    )
    overlap = sorted(set(held_out_classes) & set(train_settings.validation.classes or ()))
    require(
        not overlap,
        f"validation.classes: must not include a held-out class, but has {', '.join(overlap)}.",
    )
    return held_out_classes


def _list_trial_configs(
    settings: HoldoutSettings, held_out_classes: list[str]
) -> list[TrialConfig]:
    """Return the config of every trial, in launch order."""
    methods = [method for method in HOLDOUT_METHODS if method in settings.methods]
    if settings.split == "train":
        methods = [method for method in methods if method not in METHODS_TRAINED_ON_HELD_OUT_CLASS]
    return [
        {"held_out": class_name, "method": method, "seed": seed}
        for method in methods
        for class_name in held_out_classes
        for seed in dict.fromkeys(settings.seeds)
    ]


def _find_feasible_settings(
    runner: HoldoutTrialRunner, configs: list[TrialConfig]
) -> TrainSettings:
    """Return the settings of the first `anchored` trial of `configs` that the dataset supports.

    An unsuitable class fails only its own trials. If no class is suitable, raise the first error.
    """
    errors = []
    for config in configs:
        settings = runner.resolve_settings(config)
        if config["method"] == PRIMARY_ARM:
            try:
                runner.validate_clips(settings, select_clips(settings, runner.dataset))
                return settings
            except VpegError as error:
                errors.append(error)
    raise errors[0]


def _sanitize_metric_name(name: str) -> str:
    """Replace the characters of `name`, which includes a class name, that MLflow would reject."""
    sanitized_name = "".join(
        character if character.isalnum() or character in "_-/" else "_" for character in name
    )
    return sanitized_name.replace("//", "_").strip("/")
