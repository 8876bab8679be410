"""The report of a hold-out study: results.csv, result.json and report.html."""

from pathlib import Path
from typing import Any

import numpy as np

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.evaluation.pages import embed_image, render_line_chart, write_csv, write_page
from vpeg_dist.storage.files import write_json
from vpeg_dist.studies.holdout_conclusions import (
    ClassResult,
    format_class_conclusions,
    format_overall_conclusions,
)
from vpeg_dist.studies.holdout_scores import PRIMARY_ARM, ClassScores
from vpeg_dist.studies.holdout_trials import HoldoutTrialRunner
from vpeg_dist.studies.trial_records import TrialRecord, TrialStatus

# The arms that the report's tables list, in row order.
ARM_DESCRIPTIONS = {
    PRIMARY_ARM: "our predictor, with the held-out class's training videos as its bank",
    "unguided": "the same network with no examples",
    "paper": "the paper's predictor, with the same bank",
    "ridge": "examples adjusted by ridge regression, with no training",
    "copy": "the nearest examples, copied, with a mirrored bank and imputed hidden joints",
    "plain_copy": "the nearest examples, copied, without mirroring or imputation",
    "random": "random examples, copied",
    "constant_velocity": "the last velocity, extrapolated",
    "frozen": "the last frame, repeated",
    "blank": "a black frame, or the pose collapsed to its centroid",
    "anchored_random_examples": "anchored, with random examples of the class",
    "anchored_seen_bank": "anchored, with only the training classes in its bank",
    "anchored_all_bank": "anchored, with every class in its bank and no label given",
    "unguided_finetuned": "unguided, fine-tuned for as many steps again on the bank's videos",
    "anchored_trained_on_class": "anchored, with the class among its training classes",
}
CHART_ARMS = (PRIMARY_ARM, "unguided", "paper", "ridge", "copy", "frozen")
SUMMARY_ARMS = (
    PRIMARY_ARM,
    "unguided",
    "paper",
    "unguided_finetuned",
    "ridge",
    "copy",
    "plain_copy",
)


def write_holdout_report(
    output_directory: Path,
    *,
    scores_by_class: dict[str, ClassScores],
    records: list[TrialRecord],
    runner: HoldoutTrialRunner,
) -> dict[str, Any]:
    """Write the report's three files to `output_directory`, and return the content of result.json.

    Args:
        output_directory: An existing directory.
        scores_by_class: The scores of the finished trials, by held-out class.
        records: All trials. Those that did not finish are listed as failed.
        runner: The study's settings and dataset.
    """
    settings = runner.base.resolve_settings()
    protocol = settings.resolved_protocol
    class_results = {
        class_name: _build_class_result(class_name, class_scores, runner)
        for class_name, class_scores in scores_by_class.items()
    }
    write_csv(output_directory / "results.csv", _build_csv_rows(scores_by_class, protocol))
    result = {
        "name": settings.name,
        "protocol": protocol.name,
        "split": runner.study_settings.split,
        "steps": settings.steps,
        "batch": settings.batch,
        "seeds": runner.study_settings.seeds,
        "data_fingerprint": runner.dataset.fingerprint,
        "folder": str(output_directory),
        "verdict": format_overall_conclusions(list(class_results.values()), protocol),
        "facts": _format_facts(runner, list(class_results)),
        "failed": {
            record.name: record.error or record.status.value
            for record in records
            if record.status != TrialStatus.FINISHED
        },
        "table": _build_summary_table(class_results, protocol),
        "classes": class_results,
        "metrics": {
            f"{class_name}/{arm}/{metric}": entry["mean"]
            for class_name, class_result in class_results.items()
            for arm, statistics in class_result["arms"].items()
            for metric, entry in statistics.items()
        },
    }
    write_json(output_directory / "result.json", result)
    write_page(
        output_directory / "report.html",
        "holdout.html",
        title=f"Hold-out study: {settings.name}",
        result=result,
        protocol=protocol,
        arm_descriptions=ARM_DESCRIPTIONS,
        charts={
            class_name: _render_charts(
                class_scores, settings.examples.k, class_results[class_name]["bank_videos"]
            )
            for class_name, class_scores in scores_by_class.items()
        },
        animations={
            class_name: embed_image(class_scores.image_directory / "predictions.gif")
            for class_name, class_scores in scores_by_class.items()
            if class_scores.image_directory
        },
    )
    return result


def _format_facts(runner: HoldoutTrialRunner, class_names: list[str]) -> list[str]:
    """State what the arms were given, which windows were scored, and what the intervals cover."""
    facts = ["A held-out class is unseen by the weights, but its training videos are the bank."]
    facts.append(
        "The test clips' labels were given: each clip is searched only in its own class's bank, "
        "except by anchored_all_bank and anchored_seen_bank."
    )
    for class_name in class_names:
        if sentence := runner.describe_window_limit(class_name):
            facts.append(f"{class_name}: {sentence}")
    if len(set(runner.study_settings.seeds)) == 1:
        return [*facts, "With one seed, the intervals omit the variation between seeds."]
    return [*facts, "The intervals include the variation between test videos and between seeds."]


def _build_class_result(
    class_name: str, class_scores: ClassScores, runner: HoldoutTrialRunner
) -> ClassResult:
    config = {"held_out": class_name, "method": PRIMARY_ARM, "seed": 0}
    bank_records = runner.dataset.select_records("train", [class_name])
    class_result: ClassResult = {
        "trained_on": runner.resolve_settings(config).classes.train,
        "development": class_name in runner.study_settings.development,
        "videos": class_scores.video_count,
        "windows": len(class_scores.video_ids),
        "bank_videos": len({record.source for record in bank_records}),
        "arms": {
            arm: class_scores.compute_statistics(arm)
            for arm in ARM_DESCRIPTIONS
            if arm in class_scores.arms
        },
    }
    class_result["verdict"] = format_class_conclusions(class_result, class_scores.protocol)
    return class_result


def _build_csv_rows(scores_by_class: dict[str, ClassScores], protocol: Protocol) -> list[list[Any]]:
    rows: list[list[Any]] = [["held_out", "method", "seed", "metric", "value"]]
    for class_name, class_scores in scores_by_class.items():
        rows += [
            [class_name, arm, seed, metric, float(columns[column].mean())]
            for arm, columns_by_seed in class_scores.arms.items()
            for seed, columns in columns_by_seed.items()
            for metric, column in protocol.score_columns.items()
        ]
    return rows


def _build_summary_table(
    class_results: dict[str, ClassResult], protocol: Protocol
) -> list[list[str]]:
    """Return a header row, and one row per class with the primary metric of `SUMMARY_ARMS`."""
    decimal_count = 2 if protocol.scores_pixels else 4
    rows = [["held out", "videos", *SUMMARY_ARMS]]
    for class_name, class_result in class_results.items():
        cells = {
            arm: f"{statistics[protocol.primary_metric]['mean']:.{decimal_count}f}"
            for arm, statistics in class_result["arms"].items()
        }
        label = f"{class_name} (development)" if class_result["development"] else class_name
        video_count = str(class_result["videos"])
        rows.append([label, video_count, *(cells.get(arm, "-") for arm in SUMMARY_ARMS)])
    return rows


def _render_charts(scores: ClassScores, training_k: int, bank_video_count: int) -> list[str]:
    """Return data URIs of the primary metric by horizon, by bank size and by test-time K."""
    y_label = f"{scores.protocol.metric}, best of 20"
    horizons = range(1, scores.protocol.horizon + 1)
    horizon_lines = {
        arm: (horizons, np.ma.masked_invalid(scores.stack_scores(arm, "by_step")).mean((0, 1)))
        for arm in CHART_ARMS
        if arm in scores.arms
    }
    horizon_chart = render_line_chart(horizon_lines, "frames ahead", y_label)
    if PRIMARY_ARM not in scores.arms:
        return [horizon_chart]
    bank_size_lines = {
        arm: _build_sweep_line(scores, arm=arm, parameter="bank", default_value=bank_video_count)
        for arm in (PRIMARY_ARM, "copy")
        if arm in scores.arms
    }
    if "unguided" in scores.arms:
        bank_sizes, _ = bank_size_lines[PRIMARY_ARM]
        unguided_score = scores.compute_primary_score("unguided")
        bank_size_lines["unguided"] = (bank_sizes, [unguided_score] * len(bank_sizes))
    k_line = _build_sweep_line(scores, arm=PRIMARY_ARM, parameter="k", default_value=training_k)
    return [
        horizon_chart,
        render_line_chart(bank_size_lines, "videos of the class in the bank", y_label, log_x=True),
        render_line_chart(
            {PRIMARY_ARM: k_line}, f"K at test, trained with {training_k}", y_label, log_x=True
        ),
    ]


def _build_sweep_line(
    scores: ClassScores, *, arm: str, parameter: str, default_value: int
) -> tuple[list[int], list[float]]:
    """Return x and y values of the arms `{arm}_{parameter}_{x}`, with `arm` at `default_value`."""
    curve = scores.compute_curve(f"{arm}_{parameter}_")
    curve[default_value] = scores.compute_primary_score(arm)
    x_values = sorted(curve)
    return x_values, [curve[x] for x in x_values]
