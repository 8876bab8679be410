"""Dataclass fields that declare a setting's description and limits."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from vpeg_dist.utils.errors import require, require_choice


@dataclasses.dataclass
class Settings:
    """The base class of every settings dataclass. Field names and order are a stored format."""

    def validate(self) -> None:
        """Raise `VpegError` if the values violate a constraint that field limits cannot express.

        `resolve_settings` calls this on the top-level settings only, not on nested ones.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class SettingMetadata:
    """The arguments of `define_setting`, and whether the field's type is a list."""

    description: str
    minimum: float | None
    maximum: float | None
    choices: tuple[str, ...]
    is_list: bool


class SettingEntry(NamedTuple):
    """One leaf of a nested settings dataclass, under its dotted `key`."""

    key: str
    value: Any
    metadata: SettingMetadata


def define_setting[T](
    default: T,
    description: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: tuple[str, ...] = (),
) -> T:
    """Declare a field of a settings dataclass.

    Args:
        default: The default value, which is copied for each instance.
        description: The text shown by `--help` and in docs/settings.md.
        minimum: The inclusive lower limit of the value, or of each item of a list.
        maximum: The inclusive upper limit, likewise.
        choices: The allowed values. Empty allows any value.
    """
    metadata = {
        "description": description,
        "minimum": minimum,
        "maximum": maximum,
        "choices": choices,
    }
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def iterate_settings(settings: Settings, prefix: str = "") -> Iterator[SettingEntry]:
    """Yield every leaf of `settings` in field order, with `prefix` before each dotted key."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from iterate_settings(value, f"{prefix}{field.name}.")
        else:
            metadata = SettingMetadata(**field.metadata, is_list="list" in str(field.type))
            yield SettingEntry(prefix + field.name, value, metadata)


def validate_limits(settings: Settings) -> None:
    """Raise `VpegError` if a value or list item in `settings` is outside its field's limits."""
    for key, value, metadata in iterate_settings(settings):
        for item in value if isinstance(value, list) else [value]:
            if item is None:
                continue
            if metadata.choices:
                require_choice(key, item, metadata.choices)
            if (minimum := metadata.minimum) is not None:
                require(item >= minimum, f"{key}: {item} is too small; the minimum is {minimum}.")
            if (maximum := metadata.maximum) is not None:
                require(item <= maximum, f"{key}: {item} is too large; the maximum is {maximum}.")
