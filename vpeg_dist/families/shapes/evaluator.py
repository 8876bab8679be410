"""Evaluation under shapes-256, against training shapes and training-free baselines."""

from dataclasses import replace

import numpy as np
import torch

from vpeg_dist.evaluation.report import MODEL_METHOD_NAME, Result, build_metrics_table
from vpeg_dist.families.base import EvaluationContext
from vpeg_dist.families.shapes.figures import COLUMN_COUNT, save_cloud_figure
from vpeg_dist.families.shapes.linear_probes import compute_probe_metrics
from vpeg_dist.families.shapes.metrics import (
    POINT_COUNT,
    compute_chamfer_distance,
    compute_reconstruction_error,
    compute_set_metrics,
)
from vpeg_dist.families.shapes.model import ImplicitModel, PointNetModel, ShapeModel
from vpeg_dist.families.shapes.records import read_clouds

MAX_COMPARED_SHAPE_COUNT = 100
# Inverting the chain takes hundreds of times as long as generating a shape.
MAX_POINTNET_RECONSTRUCTION_COUNT = 16
PLOTTED_POINT_COUNT = 1024
HEADINGS = {
    "jsd": "JSD",
    "mmd_cd": "MMD-CD",
    "mmd_emd": "MMD-EMD",
    "coverage_cd": "coverage-CD",
    "coverage_emd": "coverage-EMD",
    "reconstruction_cd": "reconstruction CD",
    "class_accuracy": "class accuracy",
    "part_accuracy": "part accuracy",
}

# The metrics of each method, by the method's name.
MethodMetrics = dict[str, dict[str, float]]


def evaluate_pointnet_model(model: PointNetModel, context: EvaluationContext) -> Result:
    """Score generation and reconstruction, and probe the trained and the initial features."""
    evaluator = _ShapeEvaluator(model, context, MAX_POINTNET_RECONSTRUCTION_COUNT)
    method_metrics = evaluator.compute_metrics()
    evaluator.save_figures()
    with torch.random.fork_rng([]):
        # A new network under the training seed has the weights that training started from.
        torch.manual_seed(model.settings.seed)
        untrained_model = replace(model)
    method_metrics[MODEL_METHOD_NAME] |= compute_probe_metrics(
        model, context.dataset, context.image_directory / "parts.png"
    )
    method_metrics["untrained"] = compute_probe_metrics(untrained_model, context.dataset)
    return evaluator.build_result(method_metrics)


def evaluate_implicit_model(model: ImplicitModel, context: EvaluationContext) -> Result:
    """Score generation and reconstruction, and export the mesh of one test shape."""
    evaluator = _ShapeEvaluator(model, context, MAX_COMPARED_SHAPE_COUNT)
    method_metrics = evaluator.compute_metrics()
    evaluator.save_figures()
    model.export_mesh(evaluator.test_clouds[0], context.image_directory / "reconstructed.obj")
    return evaluator.build_result(method_metrics)


def _find_medoid(clouds: np.ndarray) -> np.ndarray:
    """Return the one of `clouds` [n, N, 3] with the least mean Chamfer distance to them all."""
    mean_distances = [compute_chamfer_distance(cloud[None], clouds).mean() for cloud in clouds]
    return clouds[np.argmin(mean_distances)]


class _ShapeEvaluator:
    """The parts of an evaluation that both shape models share."""

    def __init__(
        self, model: ShapeModel, context: EvaluationContext, max_reconstruction_count: int
    ) -> None:
        self.model = model
        self.context = context
        self.seed = context.settings.seed
        self.test_classes = sorted({record.label for record in context.test_records})
        dataset = context.dataset
        training_records = dataset.select_records("train", self.test_classes)
        training_records = training_records or dataset.select_records("train")
        self.test_clouds, _ = read_clouds(dataset, context.test_records, MAX_COMPARED_SHAPE_COUNT)
        self.training_clouds, _ = read_clouds(dataset, training_records, MAX_COMPARED_SHAPE_COUNT)
        self.training_points = self.training_clouds.reshape(-1, 3)
        self.reconstruction_targets = self.test_clouds[:max_reconstruction_count]

    def compute_metrics(self) -> MethodMetrics:
        """Return the generation and reconstruction metrics of the model and of the baselines."""
        rng = np.random.default_rng(self.seed)
        method_metrics = {
            method: compute_set_metrics(clouds, self.test_clouds)
            for method, clouds in self._generate_sets(rng).items()
        }
        for method, clouds in self._reconstruct_targets(rng).items():
            error = compute_reconstruction_error(clouds, self.reconstruction_targets)
            method_metrics.setdefault(method, {})["reconstruction_cd"] = error
        return method_metrics

    def _generate_sets(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return each method's generated clouds, as many as there are test clouds."""
        shape_count = len(self.test_clouds)
        gaussian_clouds = rng.multivariate_normal(
            self.training_points.mean(0), np.cov(self.training_points.T), (shape_count, POINT_COUNT)
        )
        return {
            MODEL_METHOD_NAME: self.model.generate(shape_count, POINT_COUNT, self.seed),
            "training_shapes": self.training_clouds[:shape_count],
            "gaussian": gaussian_clouds.astype(np.float32),
        }

    def _reconstruct_targets(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return each method's reconstructions of `reconstruction_targets`.

        The model's input is the first points of a target, and the metric uses its last points.
        """
        inputs = self.reconstruction_targets[:, :POINT_COUNT]
        return {
            MODEL_METHOD_NAME: self.model.reconstruct(inputs, self.seed),
            "mean_shape": rng.choice(self.training_points, (len(inputs), POINT_COUNT)),
            "typical_shape": _find_medoid(self.training_clouds[:, :POINT_COUNT])[None],
        }

    def save_figures(self) -> None:
        """Save generated.png and reconstructed.png in the context's `image_directory`."""
        image_directory = self.context.image_directory
        generated = self.model.generate(2 * COLUMN_COUNT, PLOTTED_POINT_COUNT, self.seed)
        generated_rows = {"generated": generated[:COLUMN_COUNT], "": generated[COLUMN_COUNT:]}
        save_cloud_figure(image_directory / "generated.png", generated_rows)
        clouds = self.test_clouds[:COLUMN_COUNT, : PLOTTED_POINT_COUNT // 2]
        reconstructed_rows = {
            "test shapes": clouds,
            "reconstructed": self.model.reconstruct(clouds),
            "interpolated": self.model.interpolate(clouds[0], clouds[-1], COLUMN_COUNT),
        }
        save_cloud_figure(image_directory / "reconstructed.png", reconstructed_rows)

    def build_result(self, method_metrics: MethodMetrics) -> Result:
        """Return the family's part of result.json for `method_metrics`."""
        settings = self.model.settings
        metrics = {
            f"{method}/{metric}": value
            for method, values in method_metrics.items()
            for metric, value in values.items()
        }
        shape_count = len(self.test_clouds)
        summary = (
            f"{self.context.protocol_name}: {shape_count} generated against {shape_count} test "
            f"shapes ({', '.join(self.test_classes)}), and {len(self.reconstruction_targets)} "
            f"reconstructed, after {settings.steps:,} steps at batch size {settings.batch}."
        )
        return {
            "predictor": settings.task,
            "protocol": self.context.protocol_name,
            "test_classes": self.test_classes,
            "metrics": metrics,
            "facts": [summary],
            "table": build_metrics_table(metrics, HEADINGS, settings.task),
        }
