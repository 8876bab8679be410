"""The report of a search: best.yaml, results.csv, result.json and report.html."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.evaluation.pages import embed_image, write_csv, write_page
from vpeg_dist.storage.files import resolve_path, write_atomically, write_json
from vpeg_dist.studies.trial_records import TrialRecord, TrialStatus


def write_search_report(
    output_directory: Path,
    *,
    ranked_records: list[TrialRecord],
    metric: str,
    best_settings: TrainSettings,
    best_result: dict[str, Any],
) -> dict[str, Any]:
    """Write the report's files to `output_directory`, and return the content of result.json.

    Args:
        output_directory: An existing directory.
        ranked_records: All trials, best first.
        metric: The validation metric that ranks them.
        best_settings: The training settings of the best trial.
        best_result: The result of `train_model(best_settings)`.
    """
    best_yaml = yaml.safe_dump(asdict(best_settings), sort_keys=False)
    write_atomically(output_directory / "best.yaml", best_yaml.encode())
    rows = _build_trial_rows(ranked_records, metric)
    write_csv(output_directory / "results.csv", rows)
    trial_table = [[_format_cell(cell) for cell in row] for row in rows]
    image_paths = (resolve_path(best_result["folder"]) / "pictures").glob("*.*")
    # Sorting by suffix prefers a GIF to a PNG.
    preview_path = min(image_paths, key=lambda path: (path.suffix, path.name))
    write_page(
        output_directory / "report.html",
        "search.html",
        title=f"Search: {best_settings.name}",
        trial_table=trial_table,
        trial_errors={
            record.name: record.error
            for record in ranked_records
            if record.status == TrialStatus.FAILED
        },
        validation_classes=best_settings.validation.classes,
        best_result=best_result,
        preview_image=embed_image(preview_path),
    )
    result = best_result | {
        "best": ranked_records[0].config,
        "trials": trial_table,
        "search_folder": str(output_directory),
    }
    write_json(output_directory / "result.json", result)
    return result


def _build_trial_rows(ranked_records: list[TrialRecord], metric: str) -> list[list[Any]]:
    """Return a header row and one row per trial, with `metric` as the first score column."""
    best_record = ranked_records[0]
    config_keys = sorted(best_record.config)
    other_metrics = [name for name in best_record.metrics if "val/" in name and name != metric]
    metric_names = [metric, *other_metrics]
    rows: list[list[Any]] = [[*config_keys, "status", "step", *metric_names]]
    for record in ranked_records:
        config_values = [record.config[key] for key in config_keys]
        scores = [record.metrics.get(name) for name in metric_names]
        rows.append([*config_values, record.status.value, record.step, *scores])
    return rows


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
