"""The checks between settings that apply to video prediction."""

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.families.base import MISSING_DATA_MESSAGE
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.utils.errors import require


def is_pixel_predictor(settings: TrainSettings) -> bool:
    """Return whether `settings.predictor` predicts frames directly, without motion features."""
    return PREDICTORS.get_entry(settings.predictor).predicts_pixels


def validate_video_settings(settings: TrainSettings) -> None:
    """Raise `VpegError` for the first of `settings` that contradicts another."""
    _validate_protocol(settings)
    _validate_networks(settings)
    _validate_losses(settings)
    lag_count = len(settings.examples.lags)
    require(
        len(settings.examples.lag_weights) == lag_count,
        f"examples.lag_weights: has {len(settings.examples.lag_weights)} values, but "
        f"examples.lags has {lag_count}.",
    )
    require(settings.augment.speeds, "augment.speeds: is empty. Give a speed, such as [1].")


def _validate_protocol(settings: TrainSettings) -> None:
    protocol = settings.resolved_protocol
    require(settings.data or protocol.family == "mnist", MISSING_DATA_MESSAGE)
    require(
        protocol.scores_pixels == (settings.features.kind == "learnt"),
        f"protocol: {protocol.name} scores {'frames' if protocol.scores_pixels else 'keypoints'}, "
        f"which features.kind={settings.features.kind} does not predict.",
    )
    require(
        protocol.scores_pixels or not is_pixel_predictor(settings),
        f"predictor: {settings.predictor} predicts frames, which {protocol.name} does not score.",
    )


def _validate_networks(settings: TrainSettings) -> None:
    require(
        settings.critic in (None, "none") or not is_pixel_predictor(settings),
        f"critic: '{settings.critic}' needs a predictor of motion features, not "
        f"predictor={settings.predictor}.",
    )
    require(
        settings.pixels.kernel * settings.pixels.reach % 2,
        f"pixels.kernel={settings.pixels.kernel} and pixels.reach={settings.pixels.reach}: both "
        "must be odd.",
    )
    is_geometric = settings.augment.rotate or settings.augment.reflect or settings.examples.mirror
    require(
        not settings.features.is_vector or (settings.motion.frame == "image" and not is_geometric),
        f"features.decoder: the features of {settings.features.decoder} are not image coordinates. "
        "Set motion.frame=image augment.rotate=0 augment.reflect=false examples.mirror=false.",
    )
    require(
        settings.network.width % 4 == 0,
        f"network.width: {settings.network.width} is not a multiple of 4.",
    )
    require(
        settings.predictor == "paper"
        or not (settings.network.variational or settings.network.noise_once),
        "network.variational and network.noise_once: need predictor=paper, not "
        f"{settings.predictor}.",
    )


def _validate_losses(settings: TrainSettings) -> None:
    loss = settings.effective_loss
    require(
        loss.discriminator or not loss.generator,
        f"loss.generator: {loss.generator} needs a trained discriminator. Set loss.discriminator "
        "above 0.",
    )
    require(
        loss.reconstruction or loss.energy or loss.likelihood or loss.generator,
        "loss: one of reconstruction, energy, likelihood and generator must be above 0.",
    )
