"""The registry entries of `task=gpointnet` and `task=ebif`. This module imports no torch."""

from typing import TYPE_CHECKING, Any

from vpeg_dist.config.protocols import Objective
from vpeg_dist.config.schema import EvaluateSettings, TrainSettings
from vpeg_dist.families.base import EvaluationContext, Family
from vpeg_dist.storage.versions import StageVersion
from vpeg_dist.utils.errors import require

if TYPE_CHECKING:
    from vpeg_dist.data.dataset import ClipRecord, Dataset
    from vpeg_dist.families.model import TrainedModel
    from vpeg_dist.families.pipeline import TrainingPipeline

PROTOCOL_NAME = "shapes-256"
POINTNET_VERSION = StageVersion("627c4cf2b3492241")
IMPLICIT_VERSION = StageVersion("627c4cf2b3492241")


class ShapeFamily(Family):
    """The base class of families that train on point clouds, stored as one-frame clips."""

    importer_name = "shapes"
    evaluation_version = StageVersion("shapes-evaluation")

    def get_window_length(self, settings: TrainSettings) -> int:
        return 1

    def validate_evaluation(
        self,
        model: Any,
        settings: EvaluateSettings,
        dataset: Dataset,
        test_records: list[ClipRecord],
    ) -> None:
        require(
            dataset.select_records("train"),
            f"data: {dataset.directory} has no training shapes, which the baselines need.",
        )


class PointNetFamily(ShapeFamily):
    """Generative PointNet, ranked by the minimum matching distance of generated shapes."""

    def get_objective(self, settings: TrainSettings) -> Objective:
        return Objective(PROTOCOL_NAME, "mmd_cd", higher_is_better=False)

    def get_stage_versions(self, settings: TrainSettings) -> list[StageVersion]:
        return [POINTNET_VERSION]

    def get_pipeline_class(self, settings: TrainSettings) -> type[TrainingPipeline]:
        from vpeg_dist.families.shapes.pipeline import PointNetPipeline

        return PointNetPipeline

    def get_model_class(self, settings: TrainSettings) -> type[TrainedModel]:
        from vpeg_dist.families.shapes.model import PointNetModel

        return PointNetModel

    def evaluate_model(self, model: Any, context: EvaluationContext) -> dict[str, Any]:
        from vpeg_dist.families.shapes.evaluator import evaluate_pointnet_model

        return evaluate_pointnet_model(model, context)

    def validate_settings(self, settings: TrainSettings) -> None:
        super().validate_settings(settings)
        require(settings.gpointnet.widths, "gpointnet.widths: must list at least 1 layer, not [].")


class ImplicitFamily(ShapeFamily):
    """The energy-based implicit function, ranked by its reconstruction error."""

    def get_objective(self, settings: TrainSettings) -> Objective:
        return Objective(PROTOCOL_NAME, "reconstruction_cd", higher_is_better=False)

    def get_stage_versions(self, settings: TrainSettings) -> list[StageVersion]:
        return [IMPLICIT_VERSION]

    def get_pipeline_class(self, settings: TrainSettings) -> type[TrainingPipeline]:
        from vpeg_dist.families.shapes.pipeline import ImplicitPipeline

        return ImplicitPipeline

    def get_model_class(self, settings: TrainSettings) -> type[TrainedModel]:
        from vpeg_dist.families.shapes.model import ImplicitModel

        return ImplicitModel

    def evaluate_model(self, model: Any, context: EvaluationContext) -> dict[str, Any]:
        from vpeg_dist.families.shapes.evaluator import evaluate_implicit_model

        return evaluate_implicit_model(model, context)
