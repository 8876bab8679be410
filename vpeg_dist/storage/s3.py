"""S3-compatible storage through fsspec. The AWS_* variables set the endpoint and credentials."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from vpeg_dist.utils.errors import VpegError, require

MAX_ATTEMPTS = 12  # With botocore's exponential backoff, this covers an outage of about 90 s.
MAX_BUCKET_CHECK_ATTEMPTS = 3
LEASE_SECONDS = 30.0
LEASE_POLL_SECONDS = 0.5
RELEASED_LEASE_CONTENT = b"free"


def open_s3_path(url: str) -> Path:
    """Return a path object for the s3:// `url`, after checking that its bucket is reachable."""
    require(url.startswith("s3://"), f"{url}: unsupported URL scheme; expected s3://.")
    require(find_spec("s3fs"), f"{url}: S3 requires the `s3` extra: pip install '.[cpu,s3]'.")
    from upath import UPath

    _verify_bucket(url.split("/")[2])
    return cast(Path, UPath(url.rstrip("/"), **_build_storage_options(MAX_ATTEMPTS)))


def _build_storage_options(attempt_count: int) -> dict[str, Any]:
    retries = {"total_max_attempts": attempt_count, "mode": "standard"}
    return {"use_listings_cache": False, "config_kwargs": {"retries": retries}}


@cache
def _verify_bucket(bucket: str) -> None:
    """Request `bucket` with few retries, so that a wrong endpoint or credential fails quickly."""
    import fsspec
    from botocore.exceptions import BotoCoreError

    options = _build_storage_options(MAX_BUCKET_CHECK_ATTEMPTS)
    try:
        fsspec.filesystem("s3", **options).call_s3("head_bucket", Bucket=bucket)
    except (OSError, BotoCoreError, ValueError) as error:
        raise VpegError(f"The bucket s3://{bucket} cannot be reached: {error}") from None


def get_filesystem(path: Any) -> Any:
    """Return the fsspec file system of `path`, a result of `open_s3_path`."""
    return path.fs


@contextmanager
def hold_lease(directory: Path) -> Iterator[None]:
    """Hold a lock that consists of objects in `directory`, each named by a generation number.

    The process that creates the next generation holds the lock, and rewrites that object
    periodically. Another process may create the following generation once the object is marked as
    released, or has not changed for `LEASE_SECONDS`.
    """
    filesystem = get_filesystem(directory)
    stop_event = threading.Event()
    lease_url = _acquire_lease(directory)
    renewal_thread = threading.Thread(
        target=_renew_lease, args=(filesystem, lease_url, stop_event), daemon=True
    )
    renewal_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        renewal_thread.join()
        filesystem.pipe_file(lease_url, RELEASED_LEASE_CONTENT)


def _renew_lease(filesystem: Any, lease_url: str, stop_event: threading.Event) -> None:
    while not stop_event.wait(LEASE_SECONDS / 6):
        with suppress(Exception):  # Renewal must resume after an outage.
            filesystem.pipe_file(lease_url, uuid.uuid4().bytes)


def _list_generations(directory: Path) -> list[int]:
    # s3fs lists `directory` itself if its first object is created during the listing.
    names = (url.rpartition("/")[2] for url in get_filesystem(directory).find(str(directory)))
    return sorted(int(name) for name in names if name.isdigit())


def _acquire_lease(directory: Path) -> str:
    """Block until this process creates the next generation in `directory`, and return its URL."""
    filesystem = get_filesystem(directory)
    previous_content = None
    last_change_time = time.monotonic()
    while True:
        with suppress(FileNotFoundError, FileExistsError):  # Another process won the race.
            generations = _list_generations(directory) or [0]
            latest_generation = generations[-1]
            if latest_generation:
                content = filesystem.cat_file(f"{directory}/{latest_generation}")
            else:
                content = RELEASED_LEASE_CONTENT
            if content != previous_content:
                previous_content = content
                last_change_time = time.monotonic()
            is_expired = time.monotonic() - last_change_time > LEASE_SECONDS
            if content == RELEASED_LEASE_CONTENT or is_expired:
                lease_url = f"{directory}/{latest_generation + 1}"
                filesystem.pipe_file(lease_url, uuid.uuid4().bytes, mode="create")
                # Creation also succeeds for an obsolete generation that a later holder deleted.
                if _list_generations(directory)[-1] == latest_generation + 1:
                    filesystem.rm([f"{directory}/{generation}" for generation in generations])
                    return lease_url
        time.sleep(LEASE_POLL_SECONDS)
