"""Linear probes of Generative PointNet's features: shape classification and part segmentation."""

from pathlib import Path

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from vpeg_dist.data.dataset import Dataset
from vpeg_dist.families.shapes.clouds import generate_toy_chairs
from vpeg_dist.families.shapes.figures import COLUMN_COUNT, save_cloud_figure
from vpeg_dist.families.shapes.metrics import POINT_COUNT
from vpeg_dist.families.shapes.model import PointNetModel
from vpeg_dist.families.shapes.records import read_clouds

MAX_CLASSIFIED_SHAPE_COUNT = 10_000  # Of each split.
TRAINING_CHAIR_COUNT = 16
TEST_CHAIR_COUNT = 64


def compute_probe_metrics(
    model: PointNetModel, dataset: Dataset, figure_path: Path | None = None
) -> dict[str, float]:
    """Return `part_accuracy`, and `class_accuracy` if `dataset` has several training classes.

    The part segmentation is plotted to `figure_path`, if that is given.
    """
    metrics = _compute_classification_metrics(model, dataset)
    return metrics | {"part_accuracy": _compute_part_accuracy(model, figure_path)}


def _predict_labels(
    training_features: np.ndarray,
    training_labels: list[str] | np.ndarray,
    test_features: np.ndarray,
) -> np.ndarray:
    """Fit a linear SVM to the standardized `training_features`, and classify `test_features`."""
    classifier = make_pipeline(StandardScaler(), LinearSVC(C=0.01, dual=False))
    return np.asarray(classifier.fit(training_features, training_labels).predict(test_features))


def _compute_classification_metrics(model: PointNetModel, dataset: Dataset) -> dict[str, float]:
    """Classify the test split of `dataset` from pooled features, over all of its classes."""
    training_records = dataset.select_records("train")
    if not training_records:
        return {}
    training = read_clouds(dataset, training_records, MAX_CLASSIFIED_SHAPE_COUNT)
    if len(set(training.labels)) < 2:
        return {}
    test = read_clouds(dataset, dataset.select_records("test"), MAX_CLASSIFIED_SHAPE_COUNT)
    predicted_labels = _predict_labels(
        model.features(training.clouds), training.labels, model.features(test.clouds)
    )
    return {"class_accuracy": float(np.mean(predicted_labels == test.labels))}


def _compute_part_accuracy(model: PointNetModel, figure_path: Path | None) -> float:
    """Return the fraction of synthetic chairs' points whose part is predicted correctly."""
    chairs, part_labels = generate_toy_chairs(
        TRAINING_CHAIR_COUNT + TEST_CHAIR_COUNT, POINT_COUNT, seed=0
    )
    features = model.features(chairs.numpy(), per_point=True)
    feature_count = features.shape[-1]
    training_features, test_features = np.split(features, [TRAINING_CHAIR_COUNT])
    training_labels, test_labels = np.split(part_labels.numpy(), [TRAINING_CHAIR_COUNT])
    predicted_labels = _predict_labels(
        training_features.reshape(-1, feature_count),
        training_labels.ravel(),
        test_features.reshape(-1, feature_count),
    ).reshape(test_labels.shape)
    if figure_path is not None:
        plotted_chairs = chairs[TRAINING_CHAIR_COUNT : TRAINING_CHAIR_COUNT + COLUMN_COUNT].numpy()
        rows = {"true parts": plotted_chairs, "predicted parts": plotted_chairs}
        save_cloud_figure(figure_path, rows, np.stack([test_labels, predicted_labels]))
    return float(np.mean(predicted_labels == test_labels))
