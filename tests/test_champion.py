"""When the `@champion` alias moves."""

import math

import pytest

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.config.protocols import Objective
from vpeg_dist.tracking import registry
from vpeg_dist.tracking.runs import Tracker

ERROR_OBJECTIVE = Objective("penn-5-16", "error_best", higher_is_better=False)


@pytest.fixture
def name(tmp_path):
    return tmp_path.name


@pytest.fixture
def register(name, tmp_path):
    """A function that registers the run `index` under `name`, and returns the champion."""
    tracker = Tracker()

    def register_run(index, score, basis="a", objective=ERROR_OBJECTIVE):
        run = tracker.open_run(f"{name}-{index}", name)
        future = registry.submit_registration(
            run,
            model_directory=tmp_path,
            name=name,
            objective=objective,
            validation_basis=basis,
            score=score,
        )
        return run.wait_for_result(future).champion

    return register_run


def interrupt_registration(register, index, score):
    """Create the version of the run `index`, but fail before it is compared."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_update_champion", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            register(index, score)


def test_alias_moves_only_to_a_better_comparable_score(register):
    assert register(1, 0.5) == "1"
    assert register(2, 0.6) == "1"
    assert register(3, 0.4) == "3"
    assert register(4, 0.4) == "3"
    assert register(5, 0.1, basis="b") == "3"
    assert register(6, None, basis="b") == "3"
    assert register(7, -math.inf) == "3"
    assert register(8, 0.1, objective=ERROR_OBJECTIVE._replace(protocol="penn-5-4")) == "3"
    assert register(9, 0.1, objective=ERROR_OBJECTIVE._replace(metric="mmd_cd")) == "3"


def test_unscored_first_version_keeps_the_alias_until_a_promotion(register, name):
    assert register(1, None) == "1"
    assert register(2, 0.1, basis="b") == "1"
    expected = {"name": name, "version": "2", "previous_version": "1"}
    assert vpeg_dist.promote(f"models:/{name}/2") == expected
    assert register(3, 0.05, basis="b") == "3"


def test_unscored_later_version_does_not_take_an_unset_alias(register, name):
    register(1, 0.5)
    Tracker().client.delete_registered_model_alias(name, "champion")
    assert register(2, None) is None
    assert register(3, 0.5) == "3"


def test_repeated_registration_does_not_undo_a_promotion(register, name):
    register(1, 0.5)
    register(2, 0.4)
    interrupt_registration(register, 3, 0.3)
    vpeg_dist.promote(f"models:/{name}/1")
    assert [register(2, 0.4), register(3, 0.3)] == ["1", "1"]
    Tracker().client.set_registered_model_alias(name, "champion", "2")
    assert register(3, 0.3) == "2"


def test_better_version_wins_although_its_number_is_lower(register):
    register(1, 0.5)
    interrupt_registration(register, 2, 0.1)
    assert register(3, 0.4) == "3"
    assert register(2, 0.1) == "2"


def test_promote_rejects_an_alias_and_unknown_names_and_versions(register, name):
    register(1, 0.5)
    with pytest.raises(VpegError, match="expected models:/NAME/VERSION"):
        vpeg_dist.promote(f"models:/{name}@champion")
    with pytest.raises(VpegError, match="version=9"):
        vpeg_dist.promote(f"models:/{name}/9")
    with pytest.raises(VpegError, match=f"Did you mean '{name}'"):
        vpeg_dist.promote(f"models:/{name}x/1")
