"""Model version registration, and assignment of the `@champion` alias."""

import json
import math
import re
import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from vpeg_dist.config.protocols import Objective
from vpeg_dist.storage.files import open_local_copy, write_json
from vpeg_dist.storage.workspace import create_lock, get_workspace
from vpeg_dist.tracking.runs import TrackedRun, Tracker
from vpeg_dist.utils.errors import VpegError, format_suggestion

CHAMPION_ALIAS = "champion"
MODEL_NAME = "model"
DESCRIPTION_PATH = "data/vpeg/model.json"  # Relative to an MLflow model's directory.
# "true" until a version has been compared with the champion, which happens at most once.
PENDING_TAG = "comparison_pending"


class RegistrationResult(NamedTuple):
    """A run's model `version`, the version that is `champion`, if any, and the `reason` why."""

    version: str
    champion: str | None
    reason: str


def submit_registration(
    run: TrackedRun,
    *,
    model_directory: Path,
    name: str,
    objective: Objective,
    validation_basis: str,
    score: float | None,
) -> Future[RegistrationResult]:
    """Queue the idempotent upload and registration of a model, and the update of `@champion`.

    Args:
        run: The run that trained the model.
        model_directory: The model, in MLflow's format.
        name: The registered model's name.
        objective: The protocol and metric that rank the versions.
        validation_basis: A digest of the dataset and its validation clips. Scores are compared
            only between versions with the same basis, protocol and metric.
        score: The validation score, or None if there are no validation clips.
    """
    client = run.client
    tags = {
        "protocol": objective.protocol,
        "validation_basis": validation_basis,
        "validation_metric": objective.metric,
        "validation_score": str(score),
        PENDING_TAG: "true",
    }

    def send_registration() -> RegistrationResult:
        if _find_version(run, name) is None:
            with open_local_copy(model_directory) as local_directory:
                run.artifact_repository.log_artifacts(str(local_directory), MODEL_NAME)
        with create_lock(get_workspace() / "registry"):
            version = _find_version(run, name) or _create_version(run, name, tags)
            return _update_champion(client, version, objective)

    return run.submit_request(send_registration)


def add_model_scores(run: TrackedRun, model_directory: Path, scores: dict[str, float]) -> None:
    """Add `scores` to the cards of the model in `model_directory` and of its uploaded copy."""

    def update_uploaded_description() -> None:
        artifact_path = f"{MODEL_NAME}/{DESCRIPTION_PATH}"
        with tempfile.TemporaryDirectory(prefix="vpeg-model-") as directory:
            path = run.artifact_repository.download_artifacts(artifact_path, directory)
            _add_card_scores(Path(path), scores)
            run.artifact_repository.log_artifact(path, artifact_path.rpartition("/")[0])

    run.call_and_wait(update_uploaded_description)
    _add_card_scores(model_directory / DESCRIPTION_PATH, scores)


def promote_version(uri: str) -> dict[str, Any]:
    """Move `@champion` to `uri`, which has the form `models:/NAME/VERSION`.

    Returns:
        The model's `name`, the promoted `version`, and the `previous_version` or None.
    """
    match = re.fullmatch(r"models:/([^/@]+)/([0-9]{1,9})/?", uri)
    if match is None:
        raise VpegError(f"promote: got '{uri}'; expected models:/NAME/VERSION.")
    name = match[1]
    version = str(int(match[2]))
    client = Tracker().client
    try:
        with create_lock(get_workspace() / "registry"):
            client.get_model_version(name, version)
            previous_version = _get_champion_version(client, name)
            # Otherwise repeating an interrupted registration could undo this promotion.
            for other_version in _list_versions(client, name):
                _clear_pending_tag(client, other_version)
            client.set_registered_model_alias(name, CHAMPION_ALIAS, version)
    except MlflowException as error:
        cause = describe_lookup_error(client, name, error)
        raise VpegError(f"promote: cannot promote {uri}. {cause}") from None
    return {"name": name, "version": version, "previous_version": previous_version}


def describe_lookup_error(client: MlflowClient, name: str, error: MlflowException) -> str:
    """Return the message of `error`, followed by the registered names if `name` is not one."""
    registered_names = [model.name for model in client.search_registered_models()]
    message = f"{error.message.rstrip('.')}."
    if name not in registered_names:
        message += format_suggestion(name, registered_names)
        message += f" Registered: {', '.join(registered_names) or 'nothing'}."
    return message


def _add_card_scores(description_path: Path, scores: dict[str, float]) -> None:
    description = json.loads(description_path.read_bytes())
    description["card"]["scores"] |= scores
    write_json(description_path, description)


def _find_version(run: TrackedRun, name: str) -> ModelVersion | None:
    """Return the version of the model `name` that belongs to `run`, or None."""
    versions = run.client.search_model_versions(f"run_id = '{run.id}'")
    return next((version for version in versions if version.name == name), None)


def _create_version(run: TrackedRun, name: str, tags: dict[str, str]) -> ModelVersion:
    client = run.client
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run.id).info.artifact_uri}/{MODEL_NAME}"
    return client.create_model_version(name=name, source=source, run_id=run.id, tags=tags)


def _list_versions(client: MlflowClient, name: str) -> list[ModelVersion]:
    return client.search_model_versions(f"name = '{name}'")


def _get_champion_version(client: MlflowClient, name: str) -> str | None:
    version = client.get_registered_model(name).aliases.get(CHAMPION_ALIAS)
    return None if version is None else str(version)


def _clear_pending_tag(client: MlflowClient, version: ModelVersion) -> None:
    if version.tags.get(PENDING_TAG) == "true":
        client.set_model_version_tag(version.name, str(version.version), PENDING_TAG, "false")


def _get_score(version: ModelVersion) -> float | None:
    """Return the validation score of `version`, or None if it has no finite one."""
    text = version.tags.get("validation_score", "None")
    return None if text == "None" or not math.isfinite(float(text)) else float(text)


def _update_champion(
    client: MlflowClient, candidate: ModelVersion, objective: Objective
) -> RegistrationResult:
    """Move the alias to `candidate` if it qualifies and has not been compared before."""
    version = str(candidate.version)
    champion = _get_champion_version(client, candidate.name)
    is_promoted = False
    if champion == version:
        reason = "it already had the alias"
    elif candidate.tags.get(PENDING_TAG) != "true":
        reason = f"version {version} was registered earlier, and repeating a run moves no alias"
    elif champion is None:
        is_promoted, reason = _check_initial_champion(client, candidate)
    else:
        champion_version = client.get_model_version(candidate.name, champion)
        is_promoted, reason = _compare_versions(client, candidate, champion_version, objective)
    if is_promoted:
        client.set_registered_model_alias(candidate.name, CHAMPION_ALIAS, version)
    _clear_pending_tag(client, candidate)
    return RegistrationResult(version, version if is_promoted else champion, reason)


def _check_initial_champion(client: MlflowClient, candidate: ModelVersion) -> tuple[bool, str]:
    """Return whether `candidate` takes an alias that no version has, and why."""
    versions = _list_versions(client, candidate.name)
    if all(int(candidate.version) <= int(version.version) for version in versions):
        return True, "it is the first version"
    if _get_score(candidate) is None:
        return False, f"version {candidate.version} has no validation score"
    return True, "no version had the alias"


def _has_metric(client: MlflowClient, version: ModelVersion, metric: str) -> bool:
    """Return whether the validation score of `version` is a value of `metric`."""
    if "validation_metric" in version.tags:
        return bool(version.tags["validation_metric"] == metric)
    # Release 0.1.0 stored no such tag, and two tasks can share a protocol but not its metric.
    return f"val/{metric}" in client.get_run(str(version.run_id)).data.metrics


def _compare_versions(
    client: MlflowClient, candidate: ModelVersion, champion: ModelVersion, objective: Objective
) -> tuple[bool, str]:
    """Return whether `candidate` replaces `champion`, and why the resulting champion is chosen."""
    candidate_score = _get_score(candidate)
    champion_score = _get_score(champion)
    if candidate_score is None:
        return False, f"version {candidate.version} has no validation score"
    if champion_score is None:
        return False, f"it has no validation score to compare with version {candidate.version}'s"
    is_same_protocol = champion.tags.get("protocol") == objective.protocol
    if not is_same_protocol or not _has_metric(client, champion, objective.metric):
        return False, (
            f"version {candidate.version} was validated under another protocol or metric, so the "
            "scores are not comparable"
        )
    if champion.tags.get("validation_basis") != candidate.tags["validation_basis"]:
        return False, (
            f"version {candidate.version} was validated on other data or clips, so the scores are "
            "not comparable"
        )
    if objective.is_better(candidate_score, champion_score):
        return True, (
            f"its validation {objective.metric}, {candidate_score:.4f}, is better than version "
            f"{champion.version}'s {champion_score:.4f}"
        )
    return False, (
        f"its validation {objective.metric}, {champion_score:.4f}, is at least as good as version "
        f"{candidate.version}'s {candidate_score:.4f}"
    )
