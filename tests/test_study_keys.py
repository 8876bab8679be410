"""A study's key names its directory and its MLflow run, so a changed key would restart it.

The expected keys were computed by commit 8f6642c from the same inputs.
"""

from support.studies import CLASS_OVERRIDES, TUNE_DIRECTORY

from vpeg_dist.families.registry import get_family
from vpeg_dist.studies.search import build_validation_layer
from vpeg_dist.studies.settings import (
    HoldoutSettings,
    SearchSettings,
    StudyBaseSettings,
    read_study_arguments,
)
from vpeg_dist.studies.space import read_search_space
from vpeg_dist.studies.study import compute_study_key, is_study_of_release_0_1_0

COMMON_OVERRIDES = ("data=/datasets/penn", "out=/reports", "concurrency=2")


def read_arguments(settings_class, file_name, *overrides):
    arguments = [str(TUNE_DIRECTORY / file_name), *overrides, *COMMON_OVERRIDES]
    return read_study_arguments(settings_class, arguments)


def compute_key(study_settings, layers, space=None, window_limit=None):
    base = StudyBaseSettings(layers)
    train_settings = base.resolve_settings()
    return compute_study_key(
        study_settings,
        base,
        space=space,
        window_limit=window_limit,
        data_fingerprint="0123456789abcdef",
        run_version=get_family(train_settings).get_study_version(train_settings),
        tracking_uri="sqlite:////workspace/mlflow.db",
    )


def test_search_key_matches_the_released_key(penn_dataset):
    # The file has lists and log ranges of floats, and these overrides add a range of integers.
    overrides = (*CLASS_OVERRIDES, "space.examples.k.low=2", "space.examples.k.high=9")
    settings, layers = read_arguments(SearchSettings, "loss_weights.yaml", *overrides)
    space = read_search_space(layers)
    train_settings = StudyBaseSettings(layers).resolve_settings()
    validation_layer = build_validation_layer(settings, train_settings, penn_dataset)
    assert compute_key(settings, [*layers, validation_layer], space) == "ccac68649f248bff"


def test_holdout_key_matches_the_released_key():
    overrides = ("held_out=[bow]", "seeds=[0,1]")
    settings, layers = read_arguments(HoldoutSettings, "leave_one_out.yaml", *overrides)
    assert compute_key(settings, layers) == "3c81c610c91c615a"
    assert compute_key(settings, layers, window_limit=1000) != "3c81c610c91c615a"


def test_only_a_study_directory_without_a_marker_is_from_the_release(tmp_path):
    new_directory = tmp_path / "studies" / "new"
    assert not is_study_of_release_0_1_0(new_directory)
    new_directory.mkdir()
    assert not is_study_of_release_0_1_0(new_directory)
    released_directory = tmp_path / "studies" / "released"
    released_directory.mkdir()
    assert is_study_of_release_0_1_0(released_directory)
