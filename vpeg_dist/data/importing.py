"""Running an importer without overwriting unrelated files in its output directory."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from vpeg_dist.data.dataset import (
    CLIP_TABLE_NAME,
    FORMAT_VERSION,
    MANIFEST_NAME,
    PROVENANCE_TABLE_NAME,
    Dataset,
)
from vpeg_dist.data.importers.registry import IMPORTERS
from vpeg_dist.data.importers.staging import MapperFactory, open_serial_mapper
from vpeg_dist.storage.files import COMPLETION_MARKER, read_versioned_json
from vpeg_dist.utils.errors import require

# Settings that do not affect the content of a clip, and are omitted from the manifest's origin.
EXECUTION_SETTING_KEYS = ("out", "workers", "skip_unreadable")
PATH_SETTING_KEYS = ("source", "split_lists")
# The key of an origin that holds the absolute form of its relative paths, by setting.
ABSOLUTE_PATHS_KEY = "absolute_paths"


def import_dataset(
    kind: str,
    settings: Any,
    output_directory: Path,
    open_mapper: MapperFactory = open_serial_mapper,
) -> Dataset:
    """Import a source as a dataset of shards.

    Args:
        kind: The name of an importer in `IMPORTERS`.
        settings: An instance of that importer's settings class.
        output_directory: A new or empty directory, or an earlier import with the same settings.
        open_mapper: Provides the mapper that decodes the source's items, serially or in parallel.
    """
    importer = IMPORTERS.get_entry(kind).load_class()(settings)
    importer.validate_source()
    origin = _build_origin(kind, settings)
    _validate_output_directory(output_directory, origin, _build_origin(kind, type(settings)()))
    return importer.import_clips(output_directory, origin, open_mapper)


def _build_origin(kind: str, settings: Any) -> dict[str, Any]:
    """Return the manifest's record of the importer `kind` and its `settings`."""
    origin: dict[str, Any] = {"kind": kind} | {
        key: value for key, value in asdict(settings).items() if key not in EXECUTION_SETTING_KEYS
    }
    paths = {key: Path(origin[key]) for key in PATH_SETTING_KEYS if origin.get(key)}
    absolute_paths = {
        key: str(path.resolve()) for key, path in paths.items() if not path.is_absolute()
    }
    return origin | {ABSOLUTE_PATHS_KEY: absolute_paths} if absolute_paths else origin


def _is_same_origin(previous: dict[str, Any], origin: dict[str, Any]) -> bool:
    """Return whether two origins have equal settings, however their paths are spelled."""
    for key in {*previous, *origin} - {ABSOLUTE_PATHS_KEY}:
        if key in PATH_SETTING_KEYS and previous.get(key) and origin.get(key):
            spellings = (previous[key], previous.get(ABSOLUTE_PATHS_KEY, {}).get(key))
            previous_paths = {Path(spelling).resolve() for spelling in spellings if spelling}
            if Path(origin[key]).resolve() not in previous_paths:
                return False
        elif previous.get(key) != origin.get(key):
            return False
    return True


def _validate_output_directory(
    output_directory: Path, origin: dict[str, Any], default_origin: dict[str, Any]
) -> None:
    """Raise `VpegError` unless `output_directory` is empty or has only an import of `origin`.

    `default_origin` supplies the settings that the earlier import's release did not have.
    """
    require(
        not output_directory.is_file(), f"out: {output_directory} is a file; expected a directory."
    )
    existing_names = {path.name for path in output_directory.glob("*")} - {COMPLETION_MARKER}
    if not existing_names:
        return
    manifest = {}
    if MANIFEST_NAME in existing_names:
        manifest = read_versioned_json(output_directory / MANIFEST_NAME, FORMAT_VERSION)
    table_names = (MANIFEST_NAME, CLIP_TABLE_NAME, PROVENANCE_TABLE_NAME)
    require(
        manifest.get("origin")
        and _is_same_origin(default_origin | manifest["origin"], origin)
        and existing_names <= {*table_names, *manifest["shards"]},
        f"out: {output_directory} already contains other files or an import with different "
        "settings. Choose an empty directory.",
    )
