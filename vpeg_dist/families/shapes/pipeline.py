"""The training pipelines of the shape models.

`metrics` is imported only when validation runs, because it loads SciPy.
"""

from vpeg_dist.data.clip import Clip
from vpeg_dist.families.pipeline import SingleNetworkPipeline
from vpeg_dist.families.shapes.family import IMPLICIT_VERSION, POINTNET_VERSION
from vpeg_dist.families.shapes.model import ImplicitModel, PointNetModel
from vpeg_dist.families.shapes.records import to_normalized_clouds
from vpeg_dist.families.shapes.tasks import ImplicitTask, PointNetTask


class PointNetPipeline(SingleNetworkPipeline):
    """Trains a `PointNetModel`, and validates it by the metrics of a generated set."""

    task_class = PointNetTask
    version = POINTNET_VERSION

    @staticmethod
    def compute_validation_metrics(model: PointNetModel, clips: list[Clip]) -> dict[str, float]:
        from vpeg_dist.families.shapes.metrics import POINT_COUNT, compute_set_metrics

        reference = to_normalized_clouds(clips)
        generated = model.generate(len(reference), POINT_COUNT)
        return compute_set_metrics(generated, reference, include_emd=False)


class ImplicitPipeline(SingleNetworkPipeline):
    """Trains an `ImplicitModel`, and validates it by reconstruction error."""

    task_class = ImplicitTask
    version = IMPLICIT_VERSION

    @staticmethod
    def compute_validation_metrics(model: ImplicitModel, clips: list[Clip]) -> dict[str, float]:
        from vpeg_dist.families.shapes.metrics import POINT_COUNT, compute_reconstruction_error

        reference = to_normalized_clouds(clips)
        reconstructed = model.reconstruct(reference[:, :POINT_COUNT])
        return {"reconstruction_cd": compute_reconstruction_error(reconstructed, reference)}
