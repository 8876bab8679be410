"""The named inputs of a training stage, from which its directories are named."""

import json
from dataclasses import dataclass
from typing import Any

from vpeg_dist.storage.hashing import compute_digest

MAX_SUMMARY_LENGTH = 80


@dataclass(frozen=True)
class ValidationInput:
    """Marks a `value` that affects a stage's validation metrics, but not its weights."""

    value: Any


class StageInputs(dict[str, Any]):
    """JSON values, `ValidationInput`s and nested `StageInputs`, by name.

    Only the values and their order are hashed, so both are a stored format. The names serve the
    message that says why a checkpoint cannot be resumed.
    """

    def to_hashed_values(self, include_validation: bool = True) -> list[Any]:
        """Return the values in order, with each nested group as a list."""
        values = []
        for value in self.values():
            if isinstance(value, StageInputs):
                values.append(value.to_hashed_values(include_validation))
            elif not isinstance(value, ValidationInput):
                values.append(value)
            elif include_validation:
                values.append(value.value)
        return values


def summarize_inputs(inputs: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Return a short string for each input that affects the weights, by dotted name.

    A long value, such as a list of clips, is replaced by its digest.
    """
    summary: dict[str, str] = {}
    for name, value in inputs.items():
        if isinstance(value, dict):
            summary |= summarize_inputs(value, "" if isinstance(value, StageInputs) else f"{name}.")
        elif not isinstance(value, ValidationInput):
            text = json.dumps(value)
            is_short = len(text) <= MAX_SUMMARY_LENGTH
            summary[prefix + name] = text if is_short else f"digest {compute_digest(text)}"
    return summary


def describe_differences(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    """Return a phrase for each name whose value differs between two summaries."""
    return [
        f"{name} was {stored.get(name, 'unset')} and is {current.get(name, 'unset')}"
        for name in current | stored
        if stored.get(name) != current.get(name)
    ]
