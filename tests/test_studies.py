import csv
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support.pipelines import TINY_OVERRIDES
from support.studies import (
    TUNE_DIRECTORY,
    get_study_directory,
    read_trials,
    run_tiny_search,
    write_trials,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vpeg_dist
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.evaluation.statistics import classify_difference, compute_bootstrap_interval
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.studies.holdout_report import ARM_DESCRIPTIONS
from vpeg_dist.studies.trial_records import get_trial_directory
from vpeg_dist.tracking.runs import Tracker
from vpeg_dist.utils.logs import LOG_NAME

# Unescaped, this is a formula in a CSV file and a tag in HTML.
UNSAFE_CLASS_NAME = "=<b>kick"


class HoldoutStudy(NamedTuple):
    arguments: tuple[str, ...]
    result: dict


def test_bootstrap_interval_covers_the_true_mean_of_correlated_windows():
    rng = np.random.default_rng(0)
    video_ids = np.arange(40).repeat(15)
    samples = (rng.normal(size=40)[video_ids] + rng.normal(0, 0.2, 600) for _ in range(150))
    intervals = [compute_bootstrap_interval(values, video_ids) for values in samples]
    coverage = np.mean([interval.low < 0 < interval.high for interval in intervals])
    mean_width = np.mean([interval.high - interval.low for interval in intervals])
    assert 0.88 < coverage < 0.99
    assert mean_width == pytest.approx(3.92 / 40**0.5, rel=0.1)


def test_verdict_requires_ten_videos_and_an_interval_that_excludes_zero():
    negative_interval = compute_bootstrap_interval(-1 - np.arange(10.0), np.arange(10))
    assert classify_difference(negative_interval, 10, higher_is_better=False) == "better"
    assert classify_difference(negative_interval, 10, higher_is_better=True) == "worse"
    assert classify_difference(negative_interval, 9, higher_is_better=False) is None
    interval_around_zero = compute_bootstrap_interval(np.arange(10.0) - 4, np.arange(10))
    assert classify_difference(interval_around_zero, 10, higher_is_better=False) == "unclear"


def get_parent_run(study_name):
    tracker = Tracker()
    [parent_run] = [
        run
        for run in tracker.client.search_runs([tracker.experiment_id])
        if run.info.run_name == study_name and "mlflow.parentRunId" not in run.data.tags
    ]
    return parent_run


def get_child_runs(study_name):
    """Return the child runs, by name, of the study `study_name`, which must have finished."""
    parent_run = get_parent_run(study_name)
    assert parent_run.info.status == "FINISHED"
    tracker = Tracker()
    return {
        run.info.run_name: run
        for run in tracker.client.search_runs([tracker.experiment_id])
        if run.data.tags.get("mlflow.parentRunId") == parent_run.info.run_id
    }


def read_log_artifact(run):
    return (Path.from_uri(run.info.artifact_uri) / LOG_NAME).read_text()


@pytest.fixture(scope="module")
def holdout_study(penn_dataset, workspace, ray_cluster):
    """`bow` has ten test videos, `UNSAFE_CLASS_NAME` has four, and `wave` has none."""
    excluded_records = penn_dataset.select_records("test", ["wave"])
    excluded_records += penn_dataset.select_records("test", ["kick"])[4:]
    excluded_names = {record.name for record in excluded_records}
    clips = (
        replace(clip, label=clip.label.replace("kick", UNSAFE_CLASS_NAME))
        for clip in penn_dataset
        if clip.name not in excluded_names
    )
    dataset = write_dataset(workspace / "data", clips, skeleton=penn_dataset.skeleton)
    arguments = (
        str(TUNE_DIRECTORY / "leave_one_out.yaml"),
        f"data={dataset.directory}",
        f"out={workspace / 'out'}",
        "bank_sizes=[1,5]",
        "k_values=[2]",
        *TINY_OVERRIDES,
        "seeds=[0,1]",
    )
    return HoldoutStudy(arguments, vpeg_dist.holdout(*arguments))


def test_holdout_report_includes_every_control_arm(holdout_study, workspace):
    class_results = holdout_study.result["classes"]
    with (workspace / "out" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["held_out", "method", "seed", "metric", "value"]
    assert {row["held_out"] for row in rows} == {"bow", f"'{UNSAFE_CLASS_NAME}"}
    few_shot_arms = {"anchored_bank_1", "anchored_bank_5", "copy_bank_1", "copy_bank_5"}
    assert {row["method"] for row in rows} == {*ARM_DESCRIPTIONS, *few_shot_arms, "anchored_k_2"}

    seed_scores = [
        float(row["value"])
        for row in rows
        if (row["held_out"], row["method"], row["metric"]) == ("bow", "anchored", "error_best")
    ]
    anchored = class_results["bow"]["arms"]["anchored"]["error_best"]
    seen_bank = class_results["bow"]["arms"]["anchored_seen_bank"]["error_best"]
    assert anchored["mean"] == pytest.approx(np.mean(seed_scores))
    assert anchored["seed_sd"] == pytest.approx(np.std(seed_scores, ddof=1))
    assert seen_bank["difference"]["mean"] == pytest.approx(anchored["mean"] - seen_bank["mean"])
    assert seen_bank["verdict"] == "better"
    assert "never trained on? Yes." in class_results["bow"]["verdict"][0]
    assert class_results[UNSAFE_CLASS_NAME]["verdict"][0].startswith("No verdict")

    page = (workspace / "out" / "report.html").read_text()
    assert UNSAFE_CLASS_NAME not in page
    assert "=&lt;b&gt;kick" in page
    assert "data:image/gif" in page
    assert "http" not in page.replace("\n", " ").split("base64")[0]


def test_failed_trials_are_marked_failed_and_do_not_stop_the_study(holdout_study):
    runs = get_child_runs("leave_one_out")
    assert len(runs) == 3 * 6 * 2
    for name, run in runs.items():
        assert run.info.status == ("FAILED" if "held_out=wave" in name else "FINISHED")
    errors = holdout_study.result["failed"].values()
    assert all("no clips in the test split" in error for error in errors)
    assert not Tracker().client.search_registered_models("name = 'leave_one_out'")


def test_study_and_trial_logs_are_saved_on_disk_and_in_mlflow(holdout_study):
    study_directory = get_study_directory(holdout_study.result)
    study_log = (study_directory / LOG_NAME).read_text()
    assert "Plan: 36 trials" in study_log
    assert read_log_artifact(get_parent_run("leave_one_out")) == study_log

    runs = get_child_runs("leave_one_out")
    for class_name in ("bow", "wave"):
        config = {"held_out": class_name, "method": "paper", "seed": 1}
        trial_name = f"held_out={class_name} method=paper seed=1"
        trial_log = (get_trial_directory(study_directory, config) / LOG_NAME).read_text()
        # Trials reuse actors, so a leaked handler would add the records of later trials.
        assert trial_log.count("Starting trial") == trial_log.count(trial_name) > 0
        assert ("no clips in the test split" in trial_log) == (class_name == "wave")
        assert read_log_artifact(runs[trial_name]) == trial_log


def test_tensorboard_receives_curves_and_hyperparameters(holdout_study):
    study_directory = get_study_directory(holdout_study.result)
    [event_directory] = study_directory.glob("tune/held_out=bow,method=paper,seed=1,*")
    events = EventAccumulator(str(event_directory)).Reload()
    assert [event.step for event in events.Scalars("ray/tune/loss/generator")] == [*range(1, 13)]
    assert b"held_out" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_resumed_holdout_reruns_only_unfinished_trials(holdout_study):
    initial_trials = read_trials(holdout_study.result)
    killed_trial = next(
        trial
        for trial in initial_trials
        if trial["status"] == "finished" and trial["config"]["method"] == "paper"
    )
    killed_trial["status"] = "running"  # The state that a killed driver leaves.
    write_trials(holdout_study.result, initial_trials)
    resumed_result = vpeg_dist.holdout(*holdout_study.arguments)
    assert resumed_result["metrics"] == holdout_study.result["metrics"]
    unchanged_trials = [trial for trial in read_trials(resumed_result) if trial in initial_trials]
    assert unchanged_trials == [trial for trial in initial_trials if trial["status"] == "finished"]
    assert len(get_child_runs("leave_one_out")) == 36


def test_grid_search_tests_and_registers_only_the_best_trial(penn_dataset, ray_cluster, tmp_path):
    overrides = ("space.examples.k=[1,7]", "samples.n=4", "space.optimiser.lr=[0.01,1e30]")
    result = run_tiny_search("k_n.yaml", penn_dataset, *overrides, f"out={tmp_path}")
    trials = read_trials(result)
    finished_trials = [trial for trial in trials if trial["status"] == "finished"]
    assert len(trials) == 4
    assert len(finished_trials) == 2
    best_trial = min(finished_trials, key=lambda trial: trial["metrics"]["val/error_best"])
    assert result["best"] == best_trial["config"]
    assert result["metrics"]["val/error_best"] == best_trial["metrics"]["val/error_best"]
    tested_run_names = [
        name for name, run in get_child_runs("k_n").items() if "test/energy" in run.data.metrics
    ]
    assert tested_run_names == ["k_n"]
    model = vpeg_dist.load("models:/k_n@champion")
    assert model.card.classes == ["kick"]
    assert model.settings.validation.classes == ["wave"]
    assert parse_train_arguments([str(tmp_path / "best.yaml")]) == model.settings


def test_asha_stops_trials_early_and_optuna_resumes(penn_dataset, ray_cluster):
    overrides = (
        "trials=8",
        "examples.k=6",
        "samples.n=4",
        "validation.times=3",
        "concurrency=1",
        "space.optimiser.lr.low=1e-4",
        "space.optimiser.lr.high=1",
        "space.optimiser.lr.log=true",
    )
    result = run_tiny_search("loss_weights.yaml", penn_dataset, *overrides)
    initial_trials = read_trials(result)
    stopped_trials = [trial for trial in initial_trials if trial["status"] == "stopped early"]
    runs = get_child_runs("loss_weights").values()
    killed_runs = [run for run in runs if run.info.status == "KILLED"]
    assert len(initial_trials) == 8
    assert stopped_trials
    assert all(trial["step"] < 12 for trial in stopped_trials)
    assert len(killed_runs) == len(stopped_trials)
    assert all(run.info.status != "RUNNING" for run in runs)
    assert all("ERROR" not in read_log_artifact(run) for run in killed_runs)

    stopped_trials[0]["status"] = "interrupted"
    write_trials(result, initial_trials)
    resumed_trials = read_trials(run_tiny_search("loss_weights.yaml", penn_dataset, *overrides))
    assert len(resumed_trials) == 8
    assert resumed_trials[-1]["config"] == stopped_trials[0]["config"]
