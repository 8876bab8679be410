"""The evaluation stage that `train` and `evaluate` share."""

from vpeg_dist.evaluation.report import Result
from vpeg_dist.families.base import EvaluationContext
from vpeg_dist.families.model import TrainedModel
from vpeg_dist.families.registry import get_family


def score_model(model: TrainedModel, context: EvaluationContext) -> Result:
    """Score `model` beside its family's baselines, save the figures, and return the result."""
    context.image_directory.mkdir(parents=True, exist_ok=True)
    family = get_family(model.settings)
    return {
        "name": model.settings.name,
        "seed": context.settings.seed,
        "steps": model.settings.steps,
        "batch": model.settings.batch,
        "data_fingerprint": context.dataset.fingerprint,
        "evaluation_revision": family.evaluation_version.revision,
        **family.evaluate_model(model, context),
    }
