"""Generate the settings reference of `--help` and docs/settings.md from the settings classes."""

import textwrap
from typing import Any, NamedTuple

from vpeg_dist.config.fields import SettingEntry, Settings, iterate_settings
from vpeg_dist.config.schema import EvaluateSettings, PredictSettings, TrainSettings
from vpeg_dist.data.importers.registry import IMPORTERS
from vpeg_dist.families.registry import FAMILIES
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.studies.settings import HoldoutSettings, SearchSettings

HELP_WIDTH = 100
DESCRIPTION_INDENT = 36

SECTIONS: dict[str, type[Settings]] = {
    **{f"prepare {kind}": IMPORTERS.get_entry(kind).settings_class for kind in IMPORTERS.names},
    "train": TrainSettings,
    "evaluate": EvaluateSettings,
    "predict": PredictSettings,
    "holdout": HoldoutSettings,
    "search": SearchSettings,
}
# The keys whose choices come from a registry, which `config` cannot import.
REGISTRY_CHOICES = {"task": FAMILIES.names, "predictor": PREDICTORS.names}

INTRODUCTION = """# Settings

These are the defaults before any recipe; the recipes are in `vpeg_dist/recipes/`. `holdout` and
`search` accept the keys of `train` too. Lists are written `[a,b]`, and `null` unsets a key.
A settings file may be up to 1 MB. `make docs/settings.md` generates this page from the code."""


class _ReferenceRow(NamedTuple):
    key: str
    default: str
    description: str


def _build_rows(settings_class: type[Settings]) -> list[_ReferenceRow]:
    return [
        _ReferenceRow(entry.key, _format_value(entry.value), _format_description(entry))
        for entry in iterate_settings(settings_class())
    ]


def _format_value(value: Any) -> str:
    """Format `value` as it is written on the command line."""
    if value is None:
        return "null"
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _format_description(entry: SettingEntry) -> str:
    """Return the description of `entry` with its maximum, and its choices if it omits any."""
    description = entry.metadata.description
    choices = REGISTRY_CHOICES.get(entry.key, entry.metadata.choices)
    if any(f"`{choice}`" not in description for choice in choices):
        description += f" One of {', '.join(choices)}."
    if entry.metadata.maximum:
        description += f" At most {entry.metadata.maximum:,}."
    return description


def format_command_settings(command_name: str) -> str:
    """Return the keys of the command `command_name` as plain text."""
    lines = []
    for title, settings_class in SECTIONS.items():
        if title.split()[0] != command_name:
            continue
        lines.append(f"\nKeys of `vpeg {title}`, with their defaults before any recipe:")
        for row in _build_rows(settings_class):
            paragraph = textwrap.fill(
                row.description,
                width=HELP_WIDTH,
                initial_indent=f"  {row.key}={row.default} ".ljust(DESCRIPTION_INDENT),
                subsequent_indent=" " * DESCRIPTION_INDENT,
            )
            lines.append(paragraph)
    return "\n".join(lines)


def format_markdown_reference() -> str:
    """Return the content of docs/settings.md."""
    lines = [INTRODUCTION]
    for title, settings_class in SECTIONS.items():
        lines += ["", f"## `vpeg {title}`", "", "| key | default | meaning |", "|---|---|---|"]
        for row in _build_rows(settings_class):
            lines.append(f"| `{row.key}` | `{row.default}` | {row.description} |")
    return "\n".join(lines) + "\n"
