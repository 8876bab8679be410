"""Updates the absolute paths that a workspace stores, after it has been moved or copied.

MLflow stores absolute artifact locations and has no API to change them, so this module edits the
workspace's SQLite database directly. It never edits another tracking store.
"""

import logging
import sqlite3
from contextlib import closing
from pathlib import Path

from vpeg_dist.storage.files import copy_directory, publish_directory, read_json, write_json
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.workspace import DATABASE_NAME
from vpeg_dist.utils.errors import VpegError

logger = logging.getLogger(__name__)

ARTIFACT_DIRECTORY_NAME = "artifacts"
# Selects MLflow's model training UI instead of its GenAI UI. Every experiment is created with it.
EXPERIMENT_KIND_TAG = ("mlflow.experimentKind", "custom_model_development")
PREVIOUS_WORKSPACE_TAG_PREFIX = "vpeg.previous_workspace."
DESCRIPTION_PATTERNS = (
    "runs/*/model/data/vpeg/model.json",
    "artifacts/*/artifacts/model/data/vpeg/model.json",
)
LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("logged_models", "artifact_location"),
)
DATABASE_TIMEOUT_SECONDS = 60


def relocate_workspace(workspace: Path) -> list[Path]:
    """Make every stored location refer to the local `workspace`, and return its previous paths.

    The caller holds the database's lock. The database is committed last, so the next call
    completes an interrupted one.
    """
    database_path = workspace / DATABASE_NAME
    try:
        with closing(
            sqlite3.connect(database_path, timeout=DATABASE_TIMEOUT_SECONDS)
        ) as connection:
            for experiment_id, location in _list_experiments(connection):
                previous_workspace = Path.from_uri(location).parent
                if previous_workspace != workspace:
                    logger.info("The workspace has moved from %s.", previous_workspace)
                    _copy_missing_artifacts(connection, experiment_id, workspace)
                    _update_bank_references(previous_workspace, workspace)
                    _update_locations(connection, location, workspace)
                    _record_previous_workspace(connection, experiment_id, previous_workspace)
            connection.commit()
            rows = connection.execute(
                "SELECT DISTINCT value FROM experiment_tags WHERE key GLOB ? ORDER BY value",
                (f"{PREVIOUS_WORKSPACE_TAG_PREFIX}*",),
            )
            return [Path(value) for (value,) in rows]
    except sqlite3.Error as error:
        raise VpegError(f"{database_path} cannot be updated: {error}.") from None


def _list_experiments(connection: sqlite3.Connection) -> list[tuple[int, str]]:
    """Return the ID and artifact location of each experiment that was created in a workspace."""
    return connection.execute(
        "SELECT experiment_id, artifact_location FROM experiments JOIN experiment_tags "
        "USING (experiment_id) WHERE key = ? AND value = ? AND artifact_location GLOB ?",
        (*EXPERIMENT_KIND_TAG, f"file://*/{ARTIFACT_DIRECTORY_NAME}"),
    ).fetchall()


def _copy_missing_artifacts(
    connection: sqlite3.Connection, experiment_id: int, workspace: Path
) -> None:
    """Copy in the artifacts of runs that exist only at the previous location.

    Release 0.1.0 wrote the artifacts of a copied workspace into the original.
    """
    rows = connection.execute(
        "SELECT run_uuid, artifact_uri FROM runs WHERE experiment_id = ?", (experiment_id,)
    )
    for run_id, artifact_uri in rows.fetchall():
        source = Path.from_uri(artifact_uri)
        target = workspace / ARTIFACT_DIRECTORY_NAME / run_id / ARTIFACT_DIRECTORY_NAME
        if not target.exists() and source.is_dir():
            with publish_directory(target) as staging_directory:
                copy_directory(source, staging_directory)


def _update_bank_references(previous_workspace: Path, workspace: Path) -> None:
    """Rewrite each model.json whose bank was in `previous_workspace` and is in `workspace`.

    The file is rewritten because MLflow loads a model with its own stored copy of this package.
    """
    for path in [path for pattern in DESCRIPTION_PATTERNS for path in workspace.glob(pattern)]:
        try:
            description = read_json(path)
            relative_path = Path(description["bank"]["uri"]).relative_to(previous_workspace)
        except KeyError, ValueError:  # The model is corrupt, or has no bank in that directory.
            continue
        if (workspace / relative_path).is_dir():
            description["bank"]["uri"] = str(workspace / relative_path)
            write_json(path, description)


def _update_locations(connection: sqlite3.Connection, old_uri: str, workspace: Path) -> None:
    """Replace the artifact root `old_uri` by that of `workspace`, in every table."""
    parameters = {"old": old_uri, "new": (workspace / ARTIFACT_DIRECTORY_NAME).as_uri()}
    for table, column in LOCATION_COLUMNS:
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE instr({column} || '/', :old || '/') = 1",
            parameters,
        )


def _record_previous_workspace(
    connection: sqlite3.Connection, experiment_id: int, previous_workspace: Path
) -> None:
    key = PREVIOUS_WORKSPACE_TAG_PREFIX + compute_digest(str(previous_workspace))
    connection.execute(
        "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, ?)",
        (key, str(previous_workspace), experiment_id),
    )
