"""Search spaces, which map keys of `vpeg train` to a list of values or to a range."""

import json
from dataclasses import dataclass
from typing import Any

from vpeg_dist.config.fields import Settings, define_setting, iterate_settings
from vpeg_dist.config.loader import SettingsLayer, parse_overrides, pop_prefixed, resolve_settings
from vpeg_dist.studies.settings import StudyBaseSettings
from vpeg_dist.utils.errors import require

# Trials that differ in these settings would not share their validation clips or resource plan.
UNSEARCHABLE_KEYS = (
    "data",
    "task",
    "protocol",
    "horizon",
    "validation",
    "classes",
    "moving_mnist",
    "name",
    "out",
    "workers",
)


@dataclass
class SearchRange(Settings):
    """A closed interval that Optuna samples from."""

    low: float = define_setting(0.0, "The lower bound.")
    high: float = define_setting(0.0, "The upper bound.")
    log: bool = define_setting(False, "Sample log-uniformly.")
    is_integer: bool = define_setting(False, "Whether the searched setting has the type int.")


SearchSpace = dict[str, list[Any] | SearchRange]


def read_search_space(layers: list[SettingsLayer]) -> SearchSpace:
    """Remove the `space.*` keys from `layers`, and return them as a validated search space.

    A later layer can replace a key's values, remove the key with null, or fix its value by setting
    it without the `space.` prefix.
    """
    raw_space: dict[str, Any] = {}
    for layer in layers:
        space_layer = pop_prefixed(layer, "space.")
        raw_space = {key: value for key, value in raw_space.items() if key not in layer}
        for name, value in space_layer.items():
            key, _, range_field = name.rpartition(".")
            if range_field in ("low", "high", "log"):
                previous = raw_space.get(key)
                range_fields = previous if isinstance(previous, dict) else {}
                raw_space[key] = range_fields | {range_field: value}
            else:
                raw_space[name] = value
    base = StudyBaseSettings(layers)
    space = {
        key: _parse_dimension(base, key, raw_values)
        for key, raw_values in raw_space.items()
        if raw_values not in ("", "null", "~")
    }
    require(space, "space: give at least one key to search, such as space.examples.k=[2,5].")
    return space


def serialize_search_space(space: SearchSpace) -> str:
    """Return the text of `space` that is hashed into a study's key. It is a stored format."""
    entries = []
    for key, values in space.items():
        if isinstance(values, SearchRange):
            entries.append(
                f"{key!r}: Range(low={values.low!r}, high={values.high!r}, log={values.log!r}, "
                f"whole={values.is_integer!r})"
            )
        else:
            entries.append(f"{key!r}: {values!r}")
    return "{" + ", ".join(entries) + "}"


def to_settings_layer(config: dict[str, Any]) -> SettingsLayer:
    """Convert a trial's `config`, in which lists are JSON text, to a layer of overrides."""
    return parse_overrides([f"{key}={value}" for key, value in config.items()])


def _parse_dimension(base: StudyBaseSettings, key: str, raw_values: Any) -> list[Any] | SearchRange:
    """Parse the `raw_values` of the setting `key`: a range mapping, a list or a single value."""
    require(
        key.partition(".")[0] not in UNSEARCHABLE_KEYS,
        f"space.{key}: cannot be searched, because the trials could not be compared.",
    )
    if isinstance(raw_values, dict):
        return _parse_range(base, key, raw_values)
    values = raw_values if isinstance(raw_values, list) else [raw_values]
    require(values, f"space.{key}: is empty.")
    return list(dict.fromkeys(_parse_value(base, key, value) for value in values))


def _parse_range(base: StudyBaseSettings, key: str, range_fields: dict[str, Any]) -> SearchRange:
    require(
        {"low", "high"} <= set(range_fields),
        f"space.{key}: a range needs both low and high, but has only {', '.join(range_fields)}.",
    )
    low = _parse_value(base, key, range_fields["low"])
    high = _parse_value(base, key, range_fields["high"])
    require(
        type(low) in (int, float) and type(high) in (int, float),
        f"space.{key}: a range needs numbers, but has low={low} and high={high}.",
    )
    search_range = resolve_settings(SearchRange, range_fields | {"is_integer": type(low) is int})
    require(
        search_range.low < search_range.high, f"space.{key}: low={low} must be below high={high}."
    )
    require(
        search_range.low > 0 or not search_range.log,
        f"space.{key}: a log range must start above 0, but has low={low}.",
    )
    return search_range


def _parse_value(base: StudyBaseSettings, key: str, raw_value: Any) -> Any:
    """Validate `raw_value` for the setting `key`, and return it as a scalar or as JSON text."""
    settings = base.resolve_settings({key: raw_value}, partial=True)
    value = next(entry.value for entry in iterate_settings(settings) if entry.key == key)
    return value if isinstance(value, str | int | float) else json.dumps(value)
