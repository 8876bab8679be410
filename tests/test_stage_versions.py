"""A stage's output changes only with its version, and its name only with what determines it."""

from contextlib import suppress

import pytest
from support.format_1 import extract_archive, read_cases, select_stage_metrics
from support.pipelines import build_pipeline
from support.stage_outputs import SUMMARIZERS, read_snapshot, select_portable_metrics

from vpeg_dist.families.registry import get_family
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.families.video import versions
from vpeg_dist.storage.versions import StageVersion
from vpeg_dist.training.trainer import Trainer

TOLERANCE = {"rel": 2e-3, "abs": 1e-4}  # Processors differ in their rounding.


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("format_1"))


@pytest.mark.parametrize(("summarize", "name"), SUMMARIZERS)
def test_stage_output_changes_only_with_its_version(archive, tmp_path, summarize, name):
    snapshot = read_snapshot()
    for stage, summary in summarize(name, archive, tmp_path).items():
        assert summary["version"] == snapshot[stage]["version"], "Run `make stage-outputs`."
        assert summary["values"] == pytest.approx(snapshot[stage]["values"], **TOLERANCE), (
            f"The output of {stage} has changed. Raise the revision of its StageVersion, and run "
            "`make stage-outputs`."
        )


def test_unrevised_stages_have_the_outputs_of_release_0_1_0():
    compared_count = 0
    for stage, summary in read_snapshot().items():
        name, _, stage_name = stage.partition("/")
        case = read_cases().get(name)
        if case and "." not in summary["version"]:
            expected = select_stage_metrics(case["history"], stage_name)
            if stage_name == "evaluation":
                expected = select_portable_metrics(name, case["metrics"])
            recorded = {key: summary["values"][key] for key in expected}
            assert recorded == pytest.approx(expected, **TOLERANCE)
            compared_count += len(expected)
    assert compared_count


def test_raised_revision_renames_its_stage_and_its_runs_only(penn_dataset, tmp_path, monkeypatch):
    def get_names():
        pipeline = build_pipeline(penn_dataset, tmp_path, "steps=1", "validation.share=0")
        driving = parse_train_arguments(["ebioc", "data=unused"])
        return (
            pipeline.predictor_stage.name,
            pipeline.family.get_run_version(pipeline.settings),
            get_family(driving).get_run_version(driving),
        )

    original_names = get_names()
    current = versions.MOTION_PREDICTOR_VERSION
    raised = StageVersion(current.base, current.revision + 1)
    monkeypatch.setattr(versions, "MOTION_PREDICTOR_VERSION", raised)
    is_renamed = [old != new for old, new in zip(original_names, get_names(), strict=True)]
    assert is_renamed == [True, True, False]


def interrupt_training(dataset, workspace, step):
    def raise_interrupt(stage_name, record):
        if record["step"] == step:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        build_pipeline(
            dataset, workspace, "checkpoint_seconds=0", on_metrics=raise_interrupt
        ).train_model()


@pytest.mark.parametrize("step", [5, 12])
def test_validation_settings_do_not_name_a_checkpoint(penn_dataset, tmp_path, monkeypatch, step):
    overrides = ("validation.times=3", "validation.clips=64")
    expected = build_pipeline(penn_dataset, tmp_path / "whole", *overrides).train_model()
    interrupt_training(penn_dataset, tmp_path, step)
    trained_steps = []
    train_step = Trainer.train_step
    monkeypatch.setattr(
        Trainer,
        "train_step",
        lambda trainer, batch: (trained_steps.append(trainer.step), train_step(trainer, batch)),
    )
    resumed = build_pipeline(penn_dataset, tmp_path, *overrides).train_model()
    assert trained_steps == list(range(step, 12))
    assert resumed.card == expected.card


def test_run_that_cannot_resume_logs_what_differs(penn_dataset, tmp_path, caplog):
    interrupt_training(penn_dataset, tmp_path, 5)
    [checkpoint_directory] = tmp_path.glob("stages/predictor-checkpoint-*")
    build_pipeline(penn_dataset, tmp_path, "optimiser.lr=0.5", "steps=2").train_model()
    assert (
        f"The predictor starts at step 0. The checkpoint in {checkpoint_directory} cannot be "
        "resumed: optimiser.lr was 0.006 and is 0.5; schedule.steps was 12 and is 2."
    ) in caplog.messages
