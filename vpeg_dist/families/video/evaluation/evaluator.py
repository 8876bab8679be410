"""Evaluation of a video model against the baselines, on a dataset's test split."""

import copy
import re
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.dataset import ClipRecord, Dataset
from vpeg_dist.evaluation.report import CURVE_AXES, MODEL_METHOD_NAME, Result, build_metrics_table
from vpeg_dist.families.base import EvaluationContext
from vpeg_dist.families.video.evaluation.chunks import WindowChunk, map_window_chunks
from vpeg_dist.families.video.evaluation.gallery import save_gallery
from vpeg_dist.families.video.evaluation.methods import (
    STATIC_METHODS,
    ForecastMethod,
    FrameMethod,
    PredictionMethod,
    build_baseline_methods,
)
from vpeg_dist.families.video.evaluation.network_metrics import compute_network_metrics
from vpeg_dist.families.video.evaluation.scoring import (
    WINDOW_LIMIT_METRIC,
    ScoreTable,
    VideoEvaluator,
)
from vpeg_dist.families.video.inference.codec import FrameCodec
from vpeg_dist.families.video.inference.guided_model import GuidedVideoModel
from vpeg_dist.families.video.inference.pixel_model import PixelVideoModel
from vpeg_dist.families.video.predictors.base import MotionPredictor
from vpeg_dist.families.video.predictors.energy_critic import RankedPredictor
from vpeg_dist.families.video.predictors.training_free import MedoidRankedPredictor
from vpeg_dist.training.devices import get_default_device
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.utils.errors import require

RANDOM_EXAMPLES_METHOD_NAME = "random_examples"


@dataclass(kw_only=True)
class _Comparison:
    """The methods to score for one model, and the report's description of its bank."""

    methods: dict[str, PredictionMethod]
    codec: FrameCodec | None = None
    bank_classes: list[str] = field(default_factory=list)
    bank_source_count: int = 0
    label_recipients: list[str] = field(default_factory=list)  # What reads a test clip's label.
    index_metrics: dict[str, float] = field(default_factory=dict)


def score_records(
    executor: LocalExecutor, evaluator: VideoEvaluator, dataset: Dataset, records: list[ClipRecord]
) -> ScoreTable:
    """Run `evaluator` on chunks of `records` of `dataset`, and return the scores in their order."""
    table = ScoreTable(evaluator.protocol)
    for chunk_table in map_window_chunks(
        partial(_score_chunk, evaluator),
        title="Scoring",
        executor=executor,
        protocol=evaluator.protocol,
        dataset=dataset,
        records=records,
    ):
        table.append_table(chunk_table)
    require(
        table.sources,
        f"None of the {len(records)} test clips has a window with enough visible joints for the "
        f"protocol {evaluator.protocol.name}.",
    )
    return table


def _score_chunk(evaluator: VideoEvaluator, chunk: WindowChunk) -> ScoreTable:
    evaluator.move_to_device(get_default_device())
    return evaluator.score_windows(chunk.read_windows(evaluator))


def evaluate_video_model(
    model: GuidedVideoModel | PixelVideoModel, context: EvaluationContext
) -> Result:
    """Score `model` and the baselines on `context.test_records`, and save the model's images."""
    protocol = Protocol.parse_name(context.protocol_name)
    # The model classes cannot build their own methods: inference does not import evaluation.
    if isinstance(model, GuidedVideoModel):
        comparison = _build_guided_comparison(model, protocol, context)
    else:
        methods = {MODEL_METHOD_NAME: FrameMethod(model.predictor), **STATIC_METHODS}
        comparison = _Comparison(methods=methods)
    evaluator = VideoEvaluator(
        protocol=protocol,
        methods=comparison.methods,
        codec=comparison.codec,
        sample_count=context.sample_count,
        seed=context.settings.seed,
    )
    table = score_records(
        context.executor, evaluator, dataset=context.dataset, records=context.test_records
    )
    network_metrics = compute_network_metrics(evaluator, context)
    _save_galleries(evaluator, context)

    test_classes = sorted(set(table.labels))
    metrics = table.compute_metrics() | network_metrics.metrics | comparison.index_metrics
    metrics["test/windows"] = len(table.sources)
    curve_names = [name for name in CURVE_AXES if protocol.reports_ssim or "ssim" not in name]
    headings = _build_headings(protocol, context.sample_count)
    clip_lengths = [record.length for record in context.test_records]
    result: Result = {
        "predictor": model.settings.predictor,
        "protocol": protocol.name,
        "samples": context.sample_count,
        "test_classes": test_classes,
        "test_sources": len(set(table.sources)),
        "unseen_classes": [label for label in test_classes if label not in model.card.classes],
        "bank_classes": comparison.bank_classes,
        "bank_sources": comparison.bank_source_count,
        "labels_given_to": comparison.label_recipients,
        "max_clip_windows": protocol.max_clip_window_count,
        "capped_clips": protocol.count_capped_clips(clip_lengths),
        "metrics": metrics,
        "unavailable": network_metrics.unavailable,
        **{name: table.compute_curves(name) for name in curve_names},
        "table": build_metrics_table(metrics, headings, model.settings.predictor),
    }
    facts = _summarize_result(result, model.settings)
    facts += _describe_clips(protocol, context, model.card.scores)
    return result | {"facts": facts}


def _build_guided_comparison(
    model: GuidedVideoModel, protocol: Protocol, context: EvaluationContext
) -> _Comparison:
    """Return `model`, the training-free baselines on its bank, and its ablations."""
    catalog = model.catalog
    test_classes = {record.label for record in context.test_records}
    forecaster = model.create_forecaster(context.executor.open_bank(catalog))
    methods = {
        MODEL_METHOD_NAME: ForecastMethod(forecaster),
        **build_baseline_methods(
            context.executor,
            catalog,
            protocol=protocol,
            sample_count=context.sample_count,
            test_classes=test_classes,
        ),
    }
    if forecaster.bank is not None and context.settings.metrics.random_examples:
        random_forecaster = replace(forecaster, random_examples=True)
        methods[RANDOM_EXAMPLES_METHOD_NAME] = ForecastMethod(random_forecaster)
    if isinstance(forecaster.predictor, RankedPredictor):
        # Without ranking, the sample of the nearest example comes first.
        unranked = _copy_without_critic(forecaster.predictor)
        medoid_ranked = MedoidRankedPredictor(unranked)
        methods["unranked"] = ForecastMethod(replace(forecaster, predictor=unranked))
        methods["medoid"] = ForecastMethod(replace(forecaster, predictor=medoid_ranked))
    index_metrics = {}
    if forecaster.bank is not None and catalog.examples.recall < 1:
        index_metrics["index/recall"] = forecaster.bank.measure_recall()
    has_windows = catalog.windows.counts.any(axis=1)
    return _Comparison(
        methods=methods,
        codec=model.codec,
        bank_classes=catalog.labels,
        bank_source_count=len(np.unique(catalog.clip_sources[has_windows])),
        label_recipients=_list_label_recipients(model, context.dataset, test_classes),
        index_metrics=index_metrics,
    )


def _list_label_recipients(
    model: GuidedVideoModel, dataset: Dataset, test_classes: set[str]
) -> list[str]:
    """Return the parts of an evaluation whose predictions depend on the test clips' labels."""
    catalog = model.catalog
    if len({*dataset.classes, *model.card.classes, *catalog.labels}) == 1:
        return []
    recipients = []
    if model.settings.network.conditional and not test_classes.isdisjoint(model.card.classes):
        recipients.append("the network")
    if catalog.examples.same_class and not test_classes.isdisjoint(catalog.labels):
        if model.predictor.example_count:
            recipients.append("the model's retrieval")
        recipients.append("the baselines' retrieval")
    return recipients


def _copy_without_critic(ranked: RankedPredictor) -> MotionPredictor:
    """Return a shallow copy of the initializer of `ranked`, with the same example count."""
    predictor = copy.copy(ranked.initializer)
    predictor.example_count = ranked.example_count
    return predictor


def _save_galleries(evaluator: VideoEvaluator, context: EvaluationContext) -> None:
    """Save the model's gallery, and in a subdirectory the one with random examples, if scored."""
    directories = {
        MODEL_METHOD_NAME: context.image_directory,
        RANDOM_EXAMPLES_METHOD_NAME: context.image_directory / RANDOM_EXAMPLES_METHOD_NAME,
    }
    for method_name, directory in directories.items():
        if method_name in evaluator.methods:
            save_gallery(
                directory,
                evaluator=evaluator,
                method_name=method_name,
                dataset=context.dataset,
                records=context.test_records,
            )


def _build_headings(protocol: Protocol, sample_count: int) -> dict[str, str]:
    """Return the table heading of each metric of `protocol`, in column order."""
    replacements = {
        "_best": f", best of {sample_count}",
        "_mean": ", mean",
        "_first": ", first sample",
        "psnr": "PSNR",
        "ssim": "SSIM",
    }
    headings = {
        metric: re.sub("|".join(replacements), lambda match: replacements[match[0]], metric)
        for metric in [*protocol.score_columns, f"{protocol.metric}_first"]
    }
    return headings | {"fvd": "FVD", "action_accuracy": "action accuracy"}


def _summarize_result(result: Result, settings: TrainSettings) -> list[str]:
    """Return sentences that describe the test set, bank and training behind `result`."""
    metrics = result["metrics"]
    bank_classes = result["bank_classes"]
    lines = [
        f"{result['protocol']}: {metrics['test/windows']:,} windows of "
        f"{result['test_sources']:,} test sources ({', '.join(result['test_classes'])}), after "
        f"{settings.steps:,} steps of {settings.batch}."
    ]
    if bank_classes:
        lines.append(f"Bank: {result['bank_sources']:,} sources ({', '.join(bank_classes)}).")
    if "index/recall" in metrics:
        lines[-1] += (
            f" Its approximate index has a measured recall of {metrics['index/recall']:.3f}."
        )
    if unseen_classes := result["unseen_classes"]:
        lines.append(f"Unseen by the weights: {', '.join(unseen_classes)}.")
        if unseen_in_bank := [name for name in unseen_classes if name in bank_classes]:
            lines[-1] += f" In the bank, by training split only: {', '.join(unseen_in_bank)}."
    if recipients := result["labels_given_to"]:
        lines.append(f"The test clips' labels were given to {' and '.join(recipients)}.")
    if "test/fvd" in metrics:
        lines.append(
            f"FVD is over {metrics['test/fvd_clips']:,} windows. The row `real` is its floor, from "
            f"{metrics.get('real/fvd_clips', 0):,} real training windows."
        )
    for metric, reason in result["unavailable"].items():
        lines.append(f"{metric} is unavailable: {reason}.")
    return lines


def _describe_clips(
    protocol: Protocol, context: EvaluationContext, model_scores: dict[str, float]
) -> list[str]:
    """Return sentences about the window limits that apply, and about a dataset without groups."""
    lines = []
    if line := protocol.describe_window_limit([record.length for record in context.test_records]):
        lines.append(line)
    if limit := model_scores.get(f"val/{WINDOW_LIMIT_METRIC}"):
        lines.append(f"Validation scored at most {limit:,.0f} evenly spaced windows in each clip.")
    records = context.dataset.records
    if len({record.source for record in records}) == len(records):
        lines.append(
            "Every clip is its own source: the dataset does not group clips by person or recording."
        )
    return lines
