"""The workspace, which holds every output, and the stage directories cached in it."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock

from vpeg_dist.storage.files import is_published, is_remote, publish_directory, resolve_path
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.s3 import hold_lease
from vpeg_dist.utils.errors import require

PACKAGE_DIRECTORY = Path(__file__).parents[1]
DATABASE_NAME = "mlflow.db"


def get_workspace_uri() -> str:
    """Return `$VPEG_HOME`, or `~/vpeg`, as an absolute path or URL, without contacting S3.

    The default is not the working directory, which Ray may delete after a job.
    """
    uri = os.environ.get("VPEG_HOME") or "~/vpeg"
    return uri if "://" in uri else str(resolve_path(uri))


def get_workspace() -> Path:
    """Return the workspace directory, which is local or on S3."""
    return resolve_path(get_workspace_uri())


def get_cache_directory() -> Path:
    """Return `$VPEG_CACHE`, which holds this node's local files for data on S3."""
    return Path(os.environ.get("VPEG_CACHE") or "~/.cache/vpeg").expanduser().absolute()


def get_cache_limit_bytes() -> int:
    """Return the size limit of the shard cache, from `$VPEG_CACHE_GB`."""
    text = os.environ.get("VPEG_CACHE_GB") or "10"
    require(re.fullmatch(r"[0-9]*\.?[0-9]+", text), f"VPEG_CACHE_GB: '{text}' is not a number.")
    return int(float(text) * 1e9)


def get_local_directory(directory: Path) -> Path:
    """Return `directory` if it is local, or else its counterpart in this node's cache directory."""
    if not is_remote(directory):
        return directory
    return get_cache_directory() / "local" / str(directory).removeprefix("s3://")


def create_lock(directory: Path) -> AbstractContextManager[Any]:
    """Create the lock that a writer of `directory` must hold. It expires if the holder dies."""
    lock_path = directory.with_name(f".{directory.name}.lock")
    if is_remote(directory):
        return hold_lease(lock_path)
    directory.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(lock_path)


def get_stage_directory(workspace: Path, stage_name: str, *inputs: Any) -> Path:
    """Return a stage's output directory, named by a digest of all `inputs` that determine it."""
    return workspace / "stages" / f"{stage_name}-{compute_digest(*inputs)}"


def build_directory_once(directory: Path, build_contents: Callable[[Path], object]) -> Path:
    """Return `directory`, first building it unless some process has already published it.

    `build_contents` receives a local staging directory, and runs under the directory's lock.
    """
    if is_published(directory):
        return directory
    with create_lock(directory):
        if not is_published(directory):
            # A killed process leaves its staging directory, and any that was created to replace it.
            local_parent = get_local_directory(directory).parent
            for stale_directory in local_parent.glob(f"*.{directory.name}.*.partial"):
                shutil.rmtree(stale_directory, ignore_errors=True)
            with publish_directory(directory) as staging_directory:
                build_contents(staging_directory)
    return directory


def get_database_path() -> Path:
    """Return the path of the workspace's SQLite database for MLflow."""
    return get_local_directory(get_workspace()) / DATABASE_NAME


def get_tracking_uri() -> str:
    """Return `$MLFLOW_TRACKING_URI`, or else the URI of the workspace's database."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    require(
        uri or not is_remote(get_workspace()),
        f"MLFLOW_TRACKING_URI is not set, and the S3 workspace {get_workspace_uri()} cannot hold "
        "a database. Set it to the URL of an MLflow server.",
    )
    return uri or f"sqlite:///{get_database_path()}"
