"""Resolution of `vpeg train`'s settings, whose schema and checks depend on the family."""

from vpeg_dist.config.loader import (
    DEFAULT_RECIPE,
    SettingsLayer,
    load_recipe_layers,
    parse_overrides,
    pop_prefixed,
    resolve_settings,
)
from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.families.registry import load_family
from vpeg_dist.families.video.predictor_registry import PREDICTORS


def _get_effective_value(layers: tuple[SettingsLayer, ...], key: str) -> str:
    """Return the value of `key` in the last of `layers` that sets it, or its default."""
    values = [layer[key] for layer in layers if key in layer]
    return str(values[-1] if values else getattr(TrainSettings(), key))


def resolve_train_settings(*layers: SettingsLayer, partial: bool = False) -> TrainSettings:
    """Merge `layers`, later ones taking precedence, and validate the result.

    Keys under `per_predictor.NAME` apply only when `predictor` is NAME. With `partial`, more
    layers are still to come, so values are not validated against each other.
    """
    family = load_family(_get_effective_value(layers, "task"))
    predictor_name = _get_effective_value(layers, "predictor")
    PREDICTORS.get_entry(predictor_name)
    expanded_layers = []
    for layer in map(dict, layers):
        sections = {
            name: pop_prefixed(layer, f"per_predictor.{name}.") for name in PREDICTORS.names
        }
        expanded_layers += [layer, sections[predictor_name]]
    settings = resolve_settings(family.settings_class, *expanded_layers, partial=partial)
    if not partial:
        family.validate_settings(settings)
    return settings


def parse_train_arguments(arguments: list[str]) -> TrainSettings:
    """Resolve the command-line arguments `[RECIPE | FILE.yaml] [key=value ...]`."""
    has_recipe = bool(arguments) and "=" not in arguments[0]
    layers = load_recipe_layers(arguments[0] if has_recipe else DEFAULT_RECIPE)
    return resolve_train_settings(*layers, parse_overrides(arguments[has_recipe:]))
