"""Byte-range reads of shards, with a size-limited LRU disk cache for shards on S3."""

import os
from contextlib import suppress
from pathlib import Path

from vpeg_dist.storage import s3
from vpeg_dist.storage.files import is_remote, read_optional_bytes, write_atomically
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.workspace import get_cache_directory, get_cache_limit_bytes

# Ranges are aligned to blocks, so that adjacent small clips share one request.
BLOCK_BYTES = 256 << 10
# A process runs an eviction each time it has written 1/EVICTION_DIVISOR of the cache limit.
EVICTION_DIVISOR = 16

_bytes_since_eviction = float("inf")  # The first write of a process triggers an eviction.


def read_range(path: Path, offset: int, size: int, refresh: bool = False) -> bytes:
    """Return `size` bytes of the file at `path`, starting at `offset`.

    With `refresh`, download a remote range again and overwrite its cache entry.
    """
    if not is_remote(path):
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    aligned_start = offset // BLOCK_BYTES * BLOCK_BYTES
    aligned_end = -(-(offset + size) // BLOCK_BYTES) * BLOCK_BYTES
    cache_key = compute_digest(str(path), aligned_start, aligned_end)
    cache_path = get_cache_directory() / "blocks" / cache_key
    content = None if refresh else read_optional_bytes(cache_path)
    if content is None:
        content = s3.get_filesystem(path).cat_file(str(path), start=aligned_start, end=aligned_end)
        with suppress(OSError):  # A full disk disables caching; the read still succeeds.
            _write_cache_entry(cache_path, content)
    else:
        with suppress(FileNotFoundError):
            os.utime(cache_path)
    return content[offset - aligned_start :][:size]


def _write_cache_entry(cache_path: Path, content: bytes) -> None:
    """Store `content` at `cache_path`, unless it exceeds half of the cache limit."""
    global _bytes_since_eviction
    limit_bytes = get_cache_limit_bytes()
    if len(content) > limit_bytes // 2:
        return
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(cache_path, content, durable=False)
    _bytes_since_eviction += len(content)
    interval_bytes = limit_bytes // EVICTION_DIVISOR
    if _bytes_since_eviction > interval_bytes:
        _bytes_since_eviction = 0
        _evict_entries(cache_path.parent, limit_bytes - interval_bytes)


def _evict_entries(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used files in `directory` until at most `max_bytes` remain."""
    entries = []
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            Path(path).unlink(missing_ok=True)
