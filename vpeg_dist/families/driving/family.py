"""The registry entry of `task=ebioc`. This module imports no torch."""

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

DRIVING_VERSION = StageVersion("627c4cf2b3492241")


class DrivingFamily(Family):
    """Energy-based inverse optimal control, under the protocol ngsim-1-4."""

    importer_name = "ngsim"
    evaluation_version = StageVersion("driving-evaluation", revision=1)

    def get_objective(self, settings: TrainSettings) -> Objective:
        return Objective("ngsim-1-4", "rmse_4s", higher_is_better=False)

    def get_window_length(self, settings: TrainSettings) -> int:
        return 50  # 1 s of history and 4 s of future, at 10 Hz.

    def validate_evaluation(
        self,
        model: Any,
        settings: EvaluateSettings,
        dataset: Dataset,
        test_records: list[ClipRecord],
    ) -> None:
        window_length = self.get_window_length(model.settings)
        require(
            any(record.length >= window_length for record in dataset.select_records("train")),
            f"data: {dataset.directory} has no training clip of {window_length} frames, which "
            "the linear regression baseline needs.",
        )

    def get_stage_versions(self, settings: TrainSettings) -> list[StageVersion]:
        return [DRIVING_VERSION]

    def get_pipeline_class(self, settings: TrainSettings) -> type[TrainingPipeline]:
        from vpeg_dist.families.driving.pipeline import DrivingPipeline

        return DrivingPipeline

    def get_model_class(self, settings: TrainSettings) -> type[TrainedModel]:
        from vpeg_dist.families.driving.model import DrivingModel

        return DrivingModel

    def evaluate_model(self, model: Any, context: EvaluationContext) -> dict[str, Any]:
        from vpeg_dist.families.driving.evaluator import evaluate_driving_model

        return evaluate_driving_model(model, context)

    def validate_settings(self, settings: TrainSettings) -> None:
        super().validate_settings(settings)
        require(
            settings.ebioc.solver != "ilqr" or settings.ebioc.cost in ("linear", "mlp"),
            "ebioc.solver: iLQR needs a cost that is a sum over stages (ebioc.cost=linear or mlp), "
            f"not ebioc.cost={settings.ebioc.cost}.",
        )
