"""FVD and action accuracy: metrics that a network computes from one random sample per window."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.data.dataset import ClipRecord
from vpeg_dist.evaluation.report import MODEL_METHOD_NAME
from vpeg_dist.families.base import EvaluationContext
from vpeg_dist.families.video.evaluation.chunks import WindowChunk, map_window_chunks
from vpeg_dist.families.video.evaluation.frechet import (
    I3D_MIN_FRAME_COUNT,
    compute_frechet_distance,
    compute_i3d_logits,
)
from vpeg_dist.families.video.evaluation.scoring import VideoEvaluator, iterate_batches
from vpeg_dist.families.video.evaluation.windows import EvaluationWindow, get_array_name
from vpeg_dist.families.video.inference.codec import to_uint8_frames
from vpeg_dist.families.video.networks.action import ActionClassifier
from vpeg_dist.families.video.tasks.classifying import ClassifyingTask
from vpeg_dist.families.video.versions import CLASSIFIER_VERSION
from vpeg_dist.nn.stored_names import load_stored_state
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.training.devices import get_default_device
from vpeg_dist.training.loaders import ClipLoader
from vpeg_dist.training.stage_cache import TrainingStage, load_stage_weights, train_stage
from vpeg_dist.training.stage_inputs import StageInputs
from vpeg_dist.training.trainer import Schedule
from vpeg_dist.training.worker import TrainingJob

REAL_METHOD_NAME = "real"  # The ground truth's prefix in metric names.
CLASSIFIER_BATCH_SIZE = 16
CLASSIFIER_CHECKPOINT_SECONDS = 30.0

# One network output per window, under keys such as `copy/fvd`.
NetworkOutputs = dict[str, list[Any]]


class NetworkMetrics(NamedTuple):
    """The computed metrics, and the reason why each of the others is unavailable."""

    metrics: dict[str, float]
    unavailable: dict[str, str]


@dataclass(kw_only=True)
class NetworkScorer:
    """Run I3D and the action classifier on the ground truth and on every method's predictions."""

    evaluator: VideoEvaluator
    i3d_path: str | None
    classifier: ActionClassifier | None
    classes: list[str]  # In the order of the classifier's logits.

    # Not `inference_mode`, inside which an energy critic's Langevin chain cannot use autograd.
    @torch.no_grad()
    def score_chunk(self, chunk: WindowChunk) -> NetworkOutputs:
        """Return the network outputs for every window of `chunk`."""
        outputs: NetworkOutputs = defaultdict(list)
        self.evaluator.move_to_device(get_default_device())
        for windows in iterate_batches(chunk.read_windows(self.evaluator)):
            for method_name, futures in self._sample_futures(windows).items():
                for window, future in zip(windows, futures, strict=True):
                    for metric, value in self._run_networks(window, future).items():
                        outputs[f"{method_name}/{metric}"].append(value)
        return outputs

    def _sample_futures(self, windows: list[EvaluationWindow]) -> dict[str, list[np.ndarray]]:
        """Return one future for each of `windows`, from the ground truth and from each method."""
        futures = {REAL_METHOD_NAME: [window.target for window in windows]}
        for name, method in self.evaluator.methods.items():
            predictions = self.evaluator.predict_windows(method, windows, single_sample=True)
            if self.evaluator.protocol.scores_pixels:
                futures[name] = [to_uint8_frames(samples[0]) for samples in predictions]
            else:
                futures[name] = [samples[0] for samples in predictions]
        return futures

    def _run_networks(self, window: EvaluationWindow, future: np.ndarray) -> dict[str, Any]:
        """Return whether `future` is classified as the label of `window`, and its I3D logits."""
        outputs: dict[str, Any] = {}
        device = get_default_device()
        if self.classifier is not None:
            # Real tracks have NaN joints. Predictions get those of the context, not the target's.
            clip = torch.tensor(future + 0 * window.last_frame, device=device)[None]
            predicted_label = self.classes[int(self.classifier.to(device)(clip).argmax())]
            outputs["action_accuracy"] = predicted_label == window.clip.label
        if self.i3d_path is not None:
            outputs["fvd"] = compute_i3d_logits(self.i3d_path, future, device)
        return outputs


def compute_network_metrics(
    evaluator: VideoEvaluator, context: EvaluationContext
) -> NetworkMetrics:
    """Compute the metrics that `context.settings.metrics` enables, for `evaluator.methods`."""
    settings = context.settings.metrics
    protocol = evaluator.protocol
    training_records = [
        record
        for record in context.dataset.select_records("train")
        if record.length >= protocol.horizon
    ]
    classes = sorted({record.label for record in training_records})
    unavailable = _find_unavailable_metrics(protocol, context, classes)
    i3d_path = None if "fvd" in unavailable else settings.i3d_file
    classifier = None
    if settings.action and "action_accuracy" not in unavailable:
        classifier = _train_classifier(protocol, context, records=training_records, classes=classes)
    if i3d_path is None and classifier is None:
        return NetworkMetrics({}, unavailable)

    scorer = NetworkScorer(
        evaluator=evaluator,
        i3d_path=i3d_path,
        classifier=classifier,
        classes=classes,
    )
    outputs = _collect_outputs(context, scorer, context.test_records)
    metrics = {
        key: float(np.mean(values))
        for key, values in outputs.items()
        if key.endswith("/action_accuracy")
    }
    real_rows = outputs.pop(f"{REAL_METHOD_NAME}/fvd", [])
    if len(real_rows) > 1:
        real_logits = np.stack(real_rows)
        for key, rows in outputs.items():
            if key.endswith("/fvd"):
                metrics[key] = compute_frechet_distance(real_logits, np.stack(rows))
        metrics[f"{MODEL_METHOD_NAME}/fvd_clips"] = len(real_logits)
        metrics |= _compute_real_fvd(context, scorer, real_logits)
    elif i3d_path is not None:
        unavailable["fvd"] = f"it requires at least 2 test windows, and there are {len(real_rows)}"
    return NetworkMetrics(metrics, unavailable)


def _find_unavailable_metrics(
    protocol: Protocol, context: EvaluationContext, training_classes: list[str]
) -> dict[str, str]:
    """Return the reason for each metric that `protocol` or `training_classes` rule out."""
    settings = context.settings.metrics
    reasons = {}
    supports_fvd = protocol.scores_pixels and protocol.horizon >= I3D_MIN_FRAME_COUNT
    if protocol.scores_pixels and settings.i3d_file is None:
        reasons["fvd"] = "it requires the I3D weights, as metrics.i3d_file=PATH"
    elif settings.i3d_file and not supports_fvd:
        reasons["fvd"] = (
            f"it requires a pixel protocol with a horizon of at least {I3D_MIN_FRAME_COUNT}, "
            f"not {protocol.name}"
        )
    untrained_classes = {record.label for record in context.test_records} - set(training_classes)
    if settings.action and (len(training_classes) < 2 or untrained_classes):
        reasons["action_accuracy"] = (
            "it requires at least 2 classes, and training clips of every test class"
        )
    return reasons


def _collect_outputs(
    context: EvaluationContext, scorer: NetworkScorer, records: list[ClipRecord]
) -> NetworkOutputs:
    """Run `scorer` on chunks of `records` in parallel, and concatenate the outputs in order."""
    outputs: NetworkOutputs = defaultdict(list)
    for chunk_outputs in map_window_chunks(
        scorer.score_chunk,
        title="Computing network metrics",
        executor=context.executor,
        protocol=scorer.evaluator.protocol,
        dataset=context.dataset,
        records=records,
    ):
        for key, values in chunk_outputs.items():
            outputs[key] += values
    return outputs


def _compute_real_fvd(
    context: EvaluationContext, scorer: NetworkScorer, test_logits: np.ndarray
) -> dict[str, float]:
    """Return the FVD between `test_logits` and as many real training windows.

    FVD is biased for small sample sizes, and this value measures that bias.
    """
    test_classes = sorted({record.label for record in context.test_records})
    candidates = context.dataset.select_records("train", test_classes)
    records = []
    window_count = 0
    for record in sorted(candidates, key=lambda record: compute_digest(record.name)):
        if window_count >= len(test_logits):
            break
        records.append(record)
        window_count += len(scorer.evaluator.protocol.get_window_starts(record.length))
    real_scorer = replace(scorer, evaluator=replace(scorer.evaluator, methods={}), classifier=None)
    outputs = _collect_outputs(context, real_scorer, records)
    training_rows = outputs[f"{REAL_METHOD_NAME}/fvd"][: len(test_logits)]
    if len(training_rows) < 2:
        return {}
    return {
        f"{REAL_METHOD_NAME}/fvd": compute_frechet_distance(test_logits, np.stack(training_rows)),
        f"{REAL_METHOD_NAME}/fvd_clips": len(training_rows),
    }


def _train_classifier(
    protocol: Protocol, context: EvaluationContext, *, records: list[ClipRecord], classes: list[str]
) -> ActionClassifier:
    """Train the action classifier on `records`, the real training clips of all `classes`.

    Held-out classes are included: the classifier only measures, and is not part of any model.
    """
    dataset = context.dataset
    array_name = get_array_name(protocol)
    build_task = partial(ClassifyingTask, dataset.shapes[array_name], len(classes))
    schedule = Schedule(
        step_count=context.settings.metrics.action_steps,
        batch_size=max(CLASSIFIER_BATCH_SIZE, context.executor.worker_count),
        seed=0,
    )
    job = TrainingJob(
        name="classifier",
        build_task=build_task,
        loader=ClipLoader(
            directory=dataset.directory,
            records=records,
            window_length=protocol.horizon,
            classes=classes,
            array_name=array_name,
        ),
        schedule=schedule,
        validate=None,
        validation_count=1,
        checkpoint_seconds=CLASSIFIER_CHECKPOINT_SECONDS,
    )
    inputs = StageInputs(
        data_fingerprint=dataset.fingerprint,
        array_name=array_name,
        window_length=protocol.horizon,
        version=CLASSIFIER_VERSION.key,
    )
    stage_directory = train_stage(
        TrainingStage(name=job.name, schedule=schedule, inputs=inputs, build_job=lambda: job),
        executor=context.executor,
        workspace=context.workspace,
        initial_worker_count=context.initial_worker_count,
    )
    classifier = build_task().classifier
    load_stored_state(classifier, load_stage_weights(stage_directory, "classifier"))
    return classifier
