"""What identifies a clip under any import settings: its source file and its group."""

from functools import lru_cache
from pathlib import Path

from vpeg_dist.data.clip import ClipProvenance
from vpeg_dist.data.dataset import MANIFEST_NAME, ClipRecord, Dataset
from vpeg_dist.data.file_listing import list_directory
from vpeg_dist.storage.files import is_remote
from vpeg_dist.storage.hashing import compute_digest, compute_file_digest

# The importers of release 0.1.0 whose clip names are paths, and those that have groups.
PATH_NAMED_KINDS = ("videos", "keypoints", "shapes")
GROUPED_KINDS = (*PATH_NAMED_KINDS, "kth")


def compute_source_hash(path: Path, subrange: tuple[int, int] | None = None) -> str:
    """Hash the bytes of the file or frame directory `path`, and the clip's `subrange` of it."""
    file_hashes = [
        _compute_cached_digest(file, file.stat().st_size, file.stat().st_ctime_ns)
        for file in list_directory(path) or [path]
        if file.is_file()
    ]
    return compute_digest(file_hashes, subrange) if file_hashes else ""


@lru_cache(maxsize=16)
def _compute_cached_digest(path: Path, size: int, ctime_ns: int) -> str:
    """Hash `path` once for all the clips in it. `size` and `ctime_ns` invalidate the cache."""
    return compute_file_digest(path)


def get_provenance(
    dataset: Dataset, records: list[ClipRecord], *, read_sources: bool = False
) -> list[ClipProvenance]:
    """Return the provenance of each of `records`.

    If `dataset` stores none, groups are inferred from its clip table, and with `read_sources` the
    source files that are unchanged since the import are hashed.
    """
    if (stored := dataset.read_provenance()) is not None:
        return [stored[record.name] for record in records]
    kind = dataset.manifest["origin"].get("kind")
    has_paths = read_sources and kind in PATH_NAMED_KINDS and not is_remote(dataset.directory)
    # Without a group, a clip's source is its own name or the name of a duplicate.
    names = {record.name for record in dataset.records}
    return [
        ClipProvenance(
            file_hash=_hash_unchanged_source(dataset, record) if has_paths else "",
            group=record.source if kind in GROUPED_KINDS and record.source not in names else "",
        )
        for record in records
    ]


def _hash_unchanged_source(dataset: Dataset, record: ClipRecord) -> str:
    """Hash the file of `record`, or return "" if it is unreadable or newer than `dataset`."""
    source = Path(dataset.manifest["origin"].get("source") or "")
    path = (source if source.is_dir() else source.parent) / record.name
    try:
        import_time = (dataset.directory / MANIFEST_NAME).stat().st_mtime_ns
        return compute_source_hash(path) if path.stat().st_mtime_ns <= import_time else ""
    except OSError:
        return ""
