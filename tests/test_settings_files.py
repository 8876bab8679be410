"""The YAML syntax of settings files."""

import pytest
import yaml
from support.processes import REPOSITORY_ROOT

from vpeg_dist import VpegError
from vpeg_dist.config.loader import RECIPE_DIRECTORY
from vpeg_dist.config.yaml_reader import read_yaml
from vpeg_dist.families.settings import parse_train_arguments

EXPONENTIAL_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(30)
)


def parse_settings_text(directory, text):
    path = directory / "run.yaml"
    path.write_text(f"recipe: penn_keypoints\n{text}", encoding="utf-8")
    return parse_train_arguments([str(path), "data=unused"])


def test_merge_keys_supply_defaults_in_order(tmp_path):
    text = (
        "predictor: unguided\n"
        "per_predictor:\n"
        "  paper: &small {network: {width: 32}, batch: 4}\n"
        "  anchored: &large {network: {width: 64}, steps: 7}\n"
        "  unguided: {batch: 8, <<: [*small, *large]}\n"
    )
    settings = parse_settings_text(tmp_path, text)
    assert (settings.network.width, settings.batch, settings.steps) == (32, 8, 7)


@pytest.mark.parametrize("spelling", ["null", "Null", "NULL", "~", ""])
def test_every_spelling_of_null_unsets_a_key(tmp_path, spelling):
    assert parse_settings_text(tmp_path, f"out: {spelling}").out is None


def test_path_that_starts_with_a_tilde_but_names_no_user_is_literal(tmp_path):
    assert parse_settings_text(tmp_path, "out: ~$results").out.endswith("/~$results")


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        (
            "optimiser: {lr: 1}\noptimiser: {clip: 2}",
            "line 3.*'optimiser' is already set on line 2",
        ),
        ("optimiser: {lr: 1, lr: 2}", "'lr' is already set"),
        ("optimiser.lr: 1\noptimiser: {lr: 2}", "run.yaml: optimiser.lr is set to both"),
        ("steps: 20\nfeatures:\n  steps: ${steps}", "features.steps: cannot be"),
        ("examples:\n  lags:\n  - ${steps}", "examples.lags: cannot be"),
        ('out: "runs\\new"', "line 2.*use single quotes"),
        ('out: "\\UFFFFFFFF"', "not valid YAML"),
        ("out: !env HOME", "the tag !env"),
        ("<<: steps", "requires mappings"),
        ("[a]: 1", "a key is a list"),
        ("a: &a {b: *a}", "nested over 50 levels"),
        pytest.param("a: " + "[" * 600, "not valid YAML", id="deep nesting"),
        pytest.param(EXPONENTIAL_ALIASES, "over 100,000 values", id="exponential aliases"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, text, message_pattern):
    with pytest.raises(VpegError, match=message_pattern):
        parse_settings_text(tmp_path, text)


def test_valid_files_give_the_values_and_key_order_of_pyyaml():
    paths = [*RECIPE_DIRECTORY.rglob("*.yaml"), *(REPOSITORY_ROOT / "tune").glob("*.yaml")]
    assert paths
    for path in paths:
        assert repr(read_yaml(path)) == repr(yaml.load(path.read_bytes(), yaml.BaseLoader))
