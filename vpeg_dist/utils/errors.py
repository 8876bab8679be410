"""The user-facing exception, and checks that raise it."""

import difflib
from collections.abc import Iterable


class VpegError(ValueError):
    """An error that the user can correct, which commands print without a traceback.

    The message names the file or key, the actual value and the expected value.
    """


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `candidates` to `name`, or "" if none is."""
    matches = difflib.get_close_matches(name, list(candidates), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def require(condition: object, message: str) -> None:
    """Raise `VpegError(message)` unless `condition` is true."""
    if not condition:
        raise VpegError(message)


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    """Raise a `VpegError` that names `key` and lists `choices`, unless `value` is one of them."""
    names = list(choices)
    if value not in names:
        suggestion = format_suggestion(value, names)
        raise VpegError(
            f"{key}: '{value}' is unknown.{suggestion} Choose from: {', '.join(names)}."
        )
