"""Construction of a guided model's bank catalog, predictor and forecaster from its settings."""

from collections.abc import Sequence
from pathlib import Path

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.clip import Skeleton
from vpeg_dist.data.dataset import ClipRecord
from vpeg_dist.families.video.inference.forecast import Forecaster
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.families.video.predictors.base import MotionPredictor, PredictorDimensions
from vpeg_dist.families.video.predictors.energy_critic import MotionEnergy, RankedPredictor
from vpeg_dist.retrieval.bank import ExampleBank
from vpeg_dist.retrieval.catalog import BankCatalog


def build_catalog(
    settings: TrainSettings,
    directory: Path,
    records: list[ClipRecord],
    skeleton: Skeleton,
    *,
    speeds: Sequence[float] = (1.0,),
) -> BankCatalog:
    """Return the catalog of an example bank.

    Args:
        settings: The model's settings.
        directory: The dataset that holds `records`.
        records: The clips of the bank.
        skeleton: Provides the mirror partners of given keypoints.
        speeds: The playback speeds at which each clip is indexed.
    """
    return BankCatalog(
        directory=directory,
        records=records,
        context_length=settings.resolved_protocol.context,
        segment_length=settings.segment_length,
        motion=settings.motion,
        examples=settings.examples,
        mirror_partners=skeleton.mirror if settings.features.kind == "given" else [],
        speeds=list(speeds),
    )


def build_inference_predictor(
    settings: TrainSettings, dimensions: PredictorDimensions
) -> MotionPredictor:
    """Return the untrained predictor of `settings`, with its critic if `critic=energy`."""
    predictor_class = PREDICTORS.get_entry(settings.predictor).load_class()
    predictor: MotionPredictor = predictor_class(dimensions, settings.network)
    if settings.critic == "energy":
        return RankedPredictor(predictor, MotionEnergy(dimensions, settings.network.width))
    return predictor


def build_forecaster(
    settings: TrainSettings,
    predictor: MotionPredictor,
    bank: ExampleBank | None,
    classes: list[str],
) -> Forecaster:
    """Return a forecaster for `predictor`, which was trained on `classes` with `settings`.

    `bank` is ignored if the predictor uses no examples.
    """
    return Forecaster(
        predictor=predictor,
        bank=bank if predictor.example_count else None,
        context_length=settings.resolved_protocol.context,
        motion=settings.motion,
        candidate_count=settings.samples.n,
        samples_first_segment=settings.loss.likelihood > 0,
        classes=classes,
    )
