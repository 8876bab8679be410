"""Evaluation under ngsim-1-4, against constant velocity and linear regression."""

from pathlib import Path

import numpy as np

from vpeg_dist.data.dataset import Dataset
from vpeg_dist.evaluation.report import MODEL_METHOD_NAME, Result, build_metrics_table
from vpeg_dist.evaluation.statistics import classify_difference, compute_rmse_difference_interval
from vpeg_dist.families.base import EvaluationContext
from vpeg_dist.families.driving.baselines import (
    predict_constant_velocity,
    predict_linear_regression,
)
from vpeg_dist.families.driving.figures import ScenePrediction, save_trajectory_figure
from vpeg_dist.families.driving.metrics import compute_rmse, compute_squared_errors, extract_windows
from vpeg_dist.families.driving.model import DrivingModel
from vpeg_dist.families.driving.toy_scenes import build_toy_scenes
from vpeg_dist.families.driving.traffic import HISTORY_LENGTH

# Below this limit, the regression is fitted to every training window, as the model is.
MAX_REGRESSION_WINDOW_COUNT = 100_000
PLOTTED_WINDOW_COUNT = 4
HEADINGS = {f"rmse_{seconds}s": f"RMSE at {seconds} s" for seconds in range(1, 5)}
COMPARISON_LABELS = {
    "better": "significantly lower",
    "worse": "significantly higher",
    "unclear": "no significant difference",
    None: "too few vehicles for a conclusion",
}


def evaluate_driving_model(model: DrivingModel, context: EvaluationContext) -> Result:
    """Score one prediction for each window of `context.test_records`, and save the figures."""
    windows, vehicle_ids = extract_windows(map(context.dataset.read_clip, context.test_records))
    paths = model.predict(windows[:, :HISTORY_LENGTH])
    training_windows = _read_training_windows(context.dataset)
    positions_by_method = {
        MODEL_METHOD_NAME: paths[..., 0],
        "constant_velocity": predict_constant_velocity(windows),
        "linear_regression": predict_linear_regression(training_windows, windows),
    }
    squared_errors = {
        method: compute_squared_errors(positions, windows)
        for method, positions in positions_by_method.items()
    }
    metrics = {
        f"{method}/{metric}": value
        for method, errors in squared_errors.items()
        for metric, value in compute_rmse(errors).items()
    }
    difference = compute_rmse_difference_interval(
        squared_errors[MODEL_METHOD_NAME][:, -1],
        squared_errors["linear_regression"][:, -1],
        vehicle_ids,
    )
    metrics |= {
        "test/minus_regression_4s_mean": difference.mean,
        "test/minus_regression_4s_low": difference.low,
        "test/minus_regression_4s_high": difference.high,
        "test/windows": len(windows),
        "rmse_4s": metrics["test/rmse_4s"],
    }
    _save_prediction_figure(context.image_directory / "predictions.png", windows, paths)
    _save_toy_scene_figure(context.image_directory / "toy_scenes.png", model)

    settings = model.settings
    vehicle_count = len(set(vehicle_ids))
    comparison = classify_difference(difference, vehicle_count, higher_is_better=False)
    return {
        "predictor": settings.task,
        "protocol": context.protocol_name,
        "rmse_4s": metrics["rmse_4s"],
        "metrics": metrics,
        "cost_weights": model.cost_weights,
        "table": build_metrics_table(metrics, HEADINGS, "ebioc"),
        "facts": [
            f"{context.protocol_name}: {len(windows):,} windows of {vehicle_count:,} test "
            f"vehicles, in metres, after {settings.steps:,} steps at batch size {settings.batch}.",
            f"The RMSE at 4 s minus that of linear regression is {difference.mean:+.3f} (95% "
            f"interval over vehicles {difference.low:+.3f} to {difference.high:+.3f}): "
            f"{COMPARISON_LABELS[comparison]}.",
        ],
    }


def _read_training_windows(dataset: Dataset) -> np.ndarray:
    """Return the training windows of `dataset`, at the smallest stride that fits the limit."""
    records = dataset.select_records("train")
    stride = 1 + sum(record.length for record in records) // MAX_REGRESSION_WINDOW_COUNT
    windows, _ = extract_windows(map(dataset.read_clip, records), stride)
    return windows


def _save_prediction_figure(output_path: Path, windows: np.ndarray, paths: np.ndarray) -> None:
    """Plot evenly spaced `windows` with their predicted `paths`."""
    indices = np.linspace(0, len(windows) - 1, PLOTTED_WINDOW_COUNT).astype(int)
    scenes = {
        f"window {index}": ScenePrediction(windows[index, None], paths[index, None])
        for index in indices
    }
    save_trajectory_figure(output_path, scenes)


def _save_toy_scene_figure(output_path: Path, model: DrivingModel) -> None:
    """Plot the joint predictions of `model` for the synthetic scenes."""
    scenes = {
        name: ScenePrediction(tracks, model.predict_jointly(tracks[None])[0])
        for name, tracks in build_toy_scenes().items()
    }
    save_trajectory_figure(output_path, scenes)
