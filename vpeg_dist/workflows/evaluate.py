"""`vpeg evaluate`: score a trained model, optionally on other data and with another bank."""

import sys
import uuid
from functools import partial

from vpeg_dist.config.schema import EvaluateSettings
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.distributed.plan import plan_resources
from vpeg_dist.distributed.session import has_cluster
from vpeg_dist.evaluation.report import Result, write_report
from vpeg_dist.families.base import EvaluationContext
from vpeg_dist.families.leak_guard import require_unseen_clips
from vpeg_dist.families.model import TrainedModel
from vpeg_dist.families.registry import get_family
from vpeg_dist.families.selection import select_test_and_bank
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.output_directory import IMAGE_DIRECTORY_NAME
from vpeg_dist.storage.workspace import get_workspace
from vpeg_dist.tracking.loading import load_model, resolve_model_uri
from vpeg_dist.tracking.runs import Tracker
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.workflows.outputs import copy_outputs, log_result, record_run_log, stage_outputs
from vpeg_dist.workflows.preflight import validate_paths, verify_shards
from vpeg_dist.workflows.scoring import score_model


def evaluate_model(settings: EvaluateSettings) -> Result:
    """Score `settings.model` on the test split, and return the contents of result.json."""
    validate_paths(settings)
    dataset = Dataset(str(settings.data))
    resolved_uri = resolve_model_uri(str(settings.model))
    model = load_model(resolved_uri)
    model.validate_input_shape(dataset)
    windows = get_family(model.settings).resolve_evaluation_windows(model.settings, settings)
    test_records, bank_records = select_test_and_bank(
        dataset,
        settings.classes,
        default_classes=_get_default_classes(model, dataset),
        windows=windows,
    )
    keeps_bank = settings.classes.test is None and settings.classes.bank is None
    model = model.with_evaluation_bank(settings, dataset, None if keeps_bank else bank_records)
    require_unseen_clips(model, dataset, test_records)
    model.validate_frame_rate(dataset)  # After the leak guard: another import would not fix a leak.
    get_family(model.settings).validate_evaluation(model, settings, dataset, test_records)

    workspace = get_workspace()
    name = model.settings.name
    run_directory = workspace / "runs" / f"{name}-evaluation-{uuid.uuid4().hex[:8]}"
    tracker = Tracker()
    with (
        _create_executor(settings, model) as executor,
        tracker.open_run(
            compute_digest(str(run_directory)), f"evaluate {name}"
        ).track_status() as run,
        record_run_log(run, run_directory),
    ):
        executor.verify_shared_paths(workspace, dataset.directory)
        verify_shards(executor, dataset, workspace)
        run.log_settings(settings, data_fingerprint=dataset.fingerprint)
        bank_directory = run_directory.with_name(f".{run_directory.name}")
        model.publish_bank(executor, bank_directory, is_encoded=keeps_bank)
        with stage_outputs(run_directory) as staging_directory:
            context = EvaluationContext(
                executor=executor,
                workspace=workspace,
                dataset=dataset,
                test_records=test_records,
                settings=settings,
                protocol_name=windows.protocol_name,
                image_directory=staging_directory / IMAGE_DIRECTORY_NAME,
                sample_count=settings.samples.n,
            )
            result = score_model(model, context)
            result |= {"model_uri": settings.model, "run_id": run.id, "folder": str(run_directory)}
            if resolved_uri.startswith("models:/"):
                result["model_version_uri"] = resolved_uri
            write_report(staging_directory, result)
        log_result(run, result, step=0)
        run.log_directory(run_directory)
    copy_outputs(run_directory, settings.out)
    return result


def _get_default_classes(model: TrainedModel, dataset: Dataset) -> list[str]:
    """Return the classes of `dataset` that `model` was tested on, or all if it has none of them."""
    tested_classes = model.settings.classes.test or model.settings.classes.train or ()
    return [name for name in tested_classes if name in dataset.classes] or dataset.classes


def _create_executor(settings: EvaluateSettings, model: TrainedModel) -> LocalExecutor:
    """Use Ray only on a cluster, or when more than one worker is requested."""
    if not has_cluster() and (settings.workers or 1) == 1:
        return LocalExecutor()
    planner = partial(
        plan_resources,
        worker_count=settings.workers,
        batch_size=sys.maxsize,
        bank_bytes=2 * model.estimate_bank_bytes(),  # The model's bank, and the baselines'.
        shard_count=model.settings.examples.shards,
    )
    return RayExecutor(planner)
