"""Named extension points: model families, predictors, importers and protocols."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from vpeg_dist.utils.errors import require, require_choice


def resolve_object(reference: Any) -> Any:
    """Return `reference`, importing it first if it is a `package.module:name` string.

    Registries hold import paths so that listing or validating names imports no torch.
    """
    return pkgutil.resolve_name(reference) if isinstance(reference, str) else reference


class Registry[T]:
    """Map the values of the setting `setting_key` to entries, in registration order."""

    def __init__(self, setting_key: str, entries: Mapping[str, T]) -> None:
        self.setting_key = setting_key
        self._entries = dict(entries)

    @property
    def names(self) -> list[str]:
        """The registered names."""
        return list(self._entries)

    def add_entry(self, name: str, entry: T) -> None:
        """Register `entry` under `name`, which must not be registered yet."""
        require(name not in self._entries, f"{self.setting_key}: '{name}' is already registered.")
        self._entries[name] = entry

    def get_entry(self, name: str) -> T:
        """Return the entry of `name`, or raise a `VpegError` that lists the registered names."""
        if name not in self._entries:
            require_choice(self.setting_key, name, self._entries)
        return self._entries[name]
