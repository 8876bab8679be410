"""Merge settings: dataclass defaults, then a recipe or YAML file, then key=value overrides.

Values remain strings until OmegaConf converts them to their field's type, so a class named `007`
or `no` keeps its name. Values are never interpolated.
"""

import math
import os
import re
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vpeg_dist.config.fields import Settings, iterate_settings, validate_limits
from vpeg_dist.config.yaml_reader import parse_yaml, read_yaml
from vpeg_dist.utils.errors import VpegError, format_suggestion, require, require_choice

SettingsLayer = dict[str, Any]  # Maps dotted keys to values.

RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes"
BASELINE_DEFAULTS_PATH = RECIPE_DIRECTORY / "shared" / "baselines.yaml"
DEFAULT_RECIPE = "moving_mnist"
MAX_RECIPE_DEPTH = 10
PATH_KEYS = ("data", "out", "source", "input", "split_lists", "vgg_file", "i3d_file")


def flatten_mapping(mapping: dict[str, Any], prefix: str = "") -> SettingsLayer:
    """Convert the nested `mapping` to dotted keys that start with `prefix`."""
    layer: SettingsLayer = {}
    for key, value in mapping.items():
        is_section = isinstance(value, dict)
        entries = flatten_mapping(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
        for dotted_key, entry in entries.items():
            if dotted_key in layer and layer[dotted_key] != entry:
                raise VpegError(f"{dotted_key} is set to both {layer[dotted_key]!r} and {entry!r}.")
        layer |= entries
    return layer


def _read_layer(path: Path) -> SettingsLayer:
    """Read the settings file at `path` as dotted keys."""
    mapping = read_yaml(path)
    try:
        return flatten_mapping(mapping)
    except VpegError as error:
        raise VpegError(f"{path}: {error}") from None


def pop_prefixed(layer: SettingsLayer, prefix: str) -> SettingsLayer:
    """Remove the keys that start with `prefix` from `layer`, and return them without `prefix`."""
    keys = [key for key in layer if key.startswith(prefix)]
    return {key.removeprefix(prefix): layer.pop(key) for key in keys}


def parse_overrides(arguments: list[str]) -> SettingsLayer:
    """Parse `arguments` of the form `key=value`. A value in square brackets is a list."""
    layer: SettingsLayer = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        require(separator and key, f"'{argument}' is not of the form key=value.")
        is_list = text.startswith("[") and text.endswith("]")
        try:
            layer[key] = parse_yaml(text, key) if is_list else text
        except VpegError:
            raise VpegError(f"{key}: '{text}' is not a list of the form [a,b].") from None
    return layer


def resolve_settings[T: Settings](
    settings_class: type[T], *layers: SettingsLayer, partial: bool = False
) -> T:
    """Build and validate an instance of `settings_class`.

    Args:
        settings_class: The dataclass that declares the keys, types, defaults and limits.
        layers: Values to apply over the defaults. Later layers take precedence.
        partial: Check only each field's limits and skip `validate`, because more layers follow.
    """
    config = OmegaConf.structured(settings_class)
    metadata_by_key = {entry.key: entry.metadata for entry in iterate_settings(settings_class())}
    for layer in layers:
        for key, value in layer.items():
            if key not in metadata_by_key:
                raise VpegError(f"Unknown key '{key}'.{_suggest_key(key, list(metadata_by_key))}")
            _assign_value(config, key, _normalize_value(key, value, metadata_by_key[key].is_list))
    settings = cast(T, OmegaConf.to_object(config))
    for key, value, _ in iterate_settings(settings):
        if isinstance(value, float):
            require(math.isfinite(value), f"{key}: must be finite, but is {value}.")
    validate_limits(settings)
    if not partial:
        settings.validate()
    return settings


def _suggest_key(key: str, valid_keys: list[str]) -> str:
    """Suggest the keys that have `key` as their group or last component, or else a similar key."""
    related_keys = [
        name for name in valid_keys if name.startswith(f"{key}.") or name.endswith(f".{key}")
    ]
    if related_keys:
        return f" Did you mean {' or '.join(map(repr, related_keys))}?"
    return format_suggestion(key, valid_keys)


def _normalize_value(key: str, value: Any, is_list: bool) -> Any:
    """Convert `value` if it is a spelling of null, a comma-separated list or a local path."""
    if value in ("", "null", "~"):
        return None
    if not isinstance(value, str):
        return value
    if is_list:
        return [item.strip() for item in value.split(",")]
    if key.rpartition(".")[2] in PATH_KEYS and "://" not in value:
        # Workers have other working directories.
        return str(Path(os.path.expanduser(value)).absolute())
    return value


def _assign_value(config: Any, key: str, value: Any) -> None:
    """Set `key` in the OmegaConf `config`, which converts `value` to the field's type."""
    items = value if isinstance(value, list) else [value]
    try:
        # OmegaConf reserves "???" for missing values.
        require(
            not any(isinstance(item, list | dict) or item == "???" for item in items),
            "Expected a scalar or a flat list of scalars, other than '???'",
        )
        OmegaConf.update(config, key, _escape_interpolation(value), merge=False)
        # OmegaConf checks the type of a string that contains `${` only when it is read.
        stored_value = OmegaConf.select(config, key)
        if OmegaConf.is_list(stored_value):
            OmegaConf.to_object(stored_value)
    except (OmegaConfBaseException, VpegError) as error:
        raise VpegError(f"{key}: cannot be {value!r}. {str(error).splitlines()[0]}.") from None


def _escape_interpolation(value: Any) -> Any:
    """Escape each `${` in `value`, and the backslashes before it, so that it stays literal."""
    if isinstance(value, list):
        return [_escape_interpolation(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def load_recipe_layers(
    name: str, base_recipe: str | None = None, depth: int = 0
) -> list[SettingsLayer]:
    """Load a recipe and the recipes that it extends, in increasing order of precedence.

    Args:
        name: The name of a bundled recipe, or the path of a YAML file.
        base_recipe: The recipe to extend, in place of the one that the file's `recipe` key names.
        depth: The recursion depth, which detects cycles.
    """
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() not in (".yaml", ".yml"):
        recipe_names = sorted(recipe_path.stem for recipe_path in RECIPE_DIRECTORY.glob("*.yaml"))
        require_choice("recipe", name, recipe_names)
        path = RECIPE_DIRECTORY / f"{name}.yaml"
    require(
        depth < MAX_RECIPE_DEPTH,
        f"{path}: the `recipe` keys form a cycle, or a chain of over {MAX_RECIPE_DEPTH} files.",
    )
    layer = _read_layer(path)
    declared_base_recipe = layer.pop("recipe", None)
    base_recipe = base_recipe or declared_base_recipe
    if base_recipe:
        return [*load_recipe_layers(str(base_recipe), depth=depth + 1), layer]
    # The baselines' defaults override a bundled recipe, but never a user's file.
    baseline_layer = _read_layer(BASELINE_DEFAULTS_PATH)
    return [layer, baseline_layer] if path.parent == RECIPE_DIRECTORY else [baseline_layer, layer]
