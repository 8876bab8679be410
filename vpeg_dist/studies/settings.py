"""The settings of a study file: the study's keys, alongside any key of `vpeg train`."""

from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path

from vpeg_dist.config.fields import Settings, define_setting
from vpeg_dist.config.loader import (
    SettingsLayer,
    load_recipe_layers,
    parse_overrides,
    resolve_settings,
)
from vpeg_dist.config.schema import MAX_SEED, TrainSettings
from vpeg_dist.families.settings import resolve_train_settings
from vpeg_dist.utils.errors import require

# In launch order. `unguided_finetuned` is last because it starts from the weights of `unguided`.
HOLDOUT_METHODS = (
    "anchored",
    "unguided",
    "paper",
    "baselines",
    "anchored_trained_on_class",
    "unguided_finetuned",
)
MAX_TRIAL_COUNT = 10_000


@dataclass
class StudySettings(Settings):
    """The settings that searches and hold-out studies share."""

    concurrency: int | None = define_setting(
        None, "Maximum number of concurrent trials. Unset: as many as fit.", minimum=1
    )
    development: list[str] = define_setting(
        [], "Classes that designs and settings are chosen on. Reports mark them."
    )


@dataclass
class HoldoutSettings(StudySettings):
    """The settings of `vpeg holdout`."""

    held_out: list[str] | None = define_setting(
        None, "Classes to hold out, one at a time. Unset: every class."
    )
    seeds: list[int] = define_setting(
        [0], "Seeds that every trial is repeated with.", minimum=0, maximum=MAX_SEED
    )
    methods: list[str] = define_setting(
        list(HOLDOUT_METHODS), "The trials to run for each class and seed.", choices=HOLDOUT_METHODS
    )
    bank_sizes: list[int] = define_setting(
        [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000],
        "Bank sizes, in videos, of the few-shot curve.",
        minimum=1,
    )
    k_values: list[int] = define_setting(
        [1, 2, 5, 10, 20, 40, 80], "Test-time values of K for the K curve.", minimum=1, maximum=1024
    )
    split: str = define_setting(
        "test",
        "The split to score. `train`, for development, scores each video of the bank against the "
        "others, and skips the methods that train on those videos.",
        choices=("test", "train"),
    )

    def validate(self) -> None:
        """Raise `VpegError` if `seeds` is empty or `methods` lacks `anchored`."""
        require(self.seeds, "seeds: is empty. Give at least one, such as [0].")
        require(
            "anchored" in self.methods,
            f"methods: must include anchored, the method under test, but is {self.methods}.",
        )


@dataclass
class SearchSettings(StudySettings):
    """The settings of `vpeg search`."""

    method: str = define_setting(
        "grid",
        "`grid` runs every combination. `optuna` samples trials, and ASHA stops the worst early.",
        choices=("grid", "optuna"),
    )
    trials: int = define_setting(
        20, "Number of trials that `optuna` runs.", minimum=1, maximum=MAX_TRIAL_COUNT
    )
    generalise: bool = define_setting(
        False,
        "Validate on classes held out from `classes.train`: `validation.classes`, or else its "
        "`development` classes, or else its last.",
    )


@dataclass
class StudyBaseSettings:
    """The layers of training settings that all trials of a study share."""

    layers: list[SettingsLayer]

    def resolve_settings(self, *overrides: SettingsLayer, partial: bool = False) -> TrainSettings:
        """Resolve `layers` followed by `overrides`. `workers` defaults to 1.

        With `partial`, values are not validated against each other.
        """
        return resolve_train_settings({"workers": "1"}, *self.layers, *overrides, partial=partial)


def read_study_arguments[S: StudySettings](
    settings_class: type[S], arguments: list[str]
) -> tuple[S, list[SettingsLayer]]:
    """Parse `FILE.yaml [key=value ...]` into a `settings_class`, and layers of the other keys."""
    require(
        arguments and Path(arguments[0]).suffix.lower() in (".yaml", ".yml"),
        "The first argument must be a study file, such as tune/baseball_pitch.yaml or "
        "tune/k_n.yaml.",
    )
    overrides = parse_overrides(arguments[1:])
    layers = [*load_recipe_layers(arguments[0], overrides.pop("recipe", None)), overrides]
    field_names = [field.name for field in fields(settings_class)]
    study_layers = []
    for layer in layers:
        if "seeds" in field_names and "seed" in layer:
            layer.setdefault("seeds", [layer.pop("seed")])
        study_keys = [key for key in layer if _is_study_key(key, field_names)]
        study_layers.append({key: layer.pop(key) for key in study_keys})
    return resolve_settings(settings_class, *study_layers), layers


def _is_study_key(key: str, field_names: list[str]) -> bool:
    """Return whether `key` is one of `field_names` or a misspelling of one.

    Misspellings are included so that `resolve_settings` suggests the study's key.
    """
    training_field_names = {field.name for field in fields(TrainSettings)}
    if key.partition(".")[0] in training_field_names:
        return False
    return bool(get_close_matches(key, field_names, cutoff=0.8))
