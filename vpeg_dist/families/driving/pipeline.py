"""The training pipeline of `ebioc`."""

from vpeg_dist.data.clip import Clip
from vpeg_dist.families.driving.family import DRIVING_VERSION
from vpeg_dist.families.driving.metrics import compute_rmse, compute_squared_errors, extract_windows
from vpeg_dist.families.driving.model import DrivingModel
from vpeg_dist.families.driving.tasks import DrivingTask
from vpeg_dist.families.driving.traffic import HISTORY_LENGTH
from vpeg_dist.families.pipeline import SingleNetworkPipeline


class DrivingPipeline(SingleNetworkPipeline):
    """Trains a `DrivingModel`, and validates it by longitudinal RMSE."""

    task_class = DrivingTask
    version = DRIVING_VERSION

    @staticmethod
    def compute_validation_metrics(model: DrivingModel, clips: list[Clip]) -> dict[str, float]:
        windows, _ = extract_windows(clips)
        positions = model.predict(windows[:, :HISTORY_LENGTH])[..., 0]
        return compute_rmse(compute_squared_errors(positions, windows))
