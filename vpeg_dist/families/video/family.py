"""The registry entry of video and motion prediction."""

from typing import TYPE_CHECKING, Any

from vpeg_dist.config.protocols import Objective, Protocol
from vpeg_dist.config.schema import EvaluateSettings, TrainSettings
from vpeg_dist.families.base import EvaluationContext, EvaluationWindows, Family
from vpeg_dist.families.registry import FAMILIES, load_family
from vpeg_dist.families.video import versions
from vpeg_dist.families.video.settings_validation import is_pixel_predictor, validate_video_settings
from vpeg_dist.storage.versions import StageVersion
from vpeg_dist.utils.errors import require

if TYPE_CHECKING:
    from vpeg_dist.data.dataset import ClipRecord, Dataset
    from vpeg_dist.families.model import TrainedModel
    from vpeg_dist.families.pipeline import TrainingPipeline
    from vpeg_dist.families.selection import ClipSelection


class VideoFamily(Family):
    """Predictors of motion features, with an example bank, and predictors of pixels."""

    evaluation_version = StageVersion("video-evaluation")

    def get_objective(self, settings: TrainSettings) -> Objective:
        return settings.resolved_protocol.objective

    def get_window_length(self, settings: TrainSettings) -> int:
        return settings.resolved_protocol.window_length

    def get_training_window_length(self, settings: TrainSettings) -> int:
        return settings.resolved_protocol.context + settings.segment_length

    def get_stage_versions(self, settings: TrainSettings) -> list[StageVersion]:
        if is_pixel_predictor(settings):
            return [versions.PIXEL_PREDICTOR_VERSION, versions.CLASSIFIER_VERSION]
        return [
            versions.DISENTANGLER_VERSION,
            versions.FEATURES_VERSION,
            versions.MOTION_PREDICTOR_VERSION,
            versions.CLASSIFIER_VERSION,
        ]

    def get_pipeline_class(self, settings: TrainSettings) -> type[TrainingPipeline]:
        from vpeg_dist.families.video.guided_pipeline import GuidedPipeline
        from vpeg_dist.families.video.pixel_pipeline import PixelPipeline

        return PixelPipeline if is_pixel_predictor(settings) else GuidedPipeline

    def get_model_class(self, settings: TrainSettings) -> type[TrainedModel]:
        from vpeg_dist.families.video.inference.guided_model import GuidedVideoModel
        from vpeg_dist.families.video.inference.pixel_model import PixelVideoModel

        return PixelVideoModel if is_pixel_predictor(settings) else GuidedVideoModel

    def evaluate_model(self, model: Any, context: EvaluationContext) -> dict[str, Any]:
        from vpeg_dist.families.video.evaluation.evaluator import evaluate_video_model

        return evaluate_video_model(model, context)

    def validate_settings(self, settings: TrainSettings) -> None:
        validate_video_settings(settings)

    def validate_dataset(self, settings: TrainSettings, dataset: Dataset) -> None:
        importer_name = dataset.manifest["origin"].get("kind")
        suitable_tasks = [
            task
            for task in FAMILIES.names
            if importer_name and load_family(task).importer_name == importer_name
        ]
        require(
            not suitable_tasks,
            f"data: {dataset.directory} holds no video. Try the recipe "
            f"{' or '.join(suitable_tasks)}.",
        )
        has_given_features = settings.features.kind == "given"
        array_name = "keypoints" if has_given_features else "frames"
        require(
            array_name in dataset.shapes,
            f"data: {dataset.directory} has no {array_name}, which features.kind="
            f"{settings.features.kind} needs. Try the recipe "
            f"{'videos' if has_given_features else 'penn_keypoints'}.",
        )
        shape = dataset.shapes[array_name]
        joint_count = shape[0] if has_given_features else settings.features.points
        require(
            joint_count > 1 or not has_given_features,
            f"data: the tracks of {dataset.directory} have 1 point, and at least 2 are required: "
            f"{settings.resolved_protocol.name} divides errors by the size of a pose's bounding "
            "box, which is 0 for a single point.",
        )
        require(
            joint_count > 1 or settings.motion.frame == "image" or is_pixel_predictor(settings),
            "motion.frame: `body` needs at least 2 keypoints, and there is 1. Use `image`.",
        )
        if is_pixel_predictor(settings) or settings.features.is_vector:
            height, width, _ = shape
            require(
                height == width and width.bit_count() == 1,
                f"data: {dataset.directory} has frames of {width} x {height}, and these networks "
                "need a side that is a power of two. Prepare it with size=64 or size=128.",
            )

    def validate_clips(
        self, settings: TrainSettings, dataset: Dataset, clips: ClipSelection
    ) -> None:
        from vpeg_dist.families.selection import require_clip_length
        from vpeg_dist.families.video import clip_validation

        if is_pixel_predictor(settings):
            return
        if settings.features.kind == "learnt":
            pair_window_length = settings.features.span
            advice = "Lower features.span."
            require_clip_length("training", clips.training, pair_window_length, advice)
        clip_validation.validate_training_clips(settings, dataset, clips)
        clip_validation.validate_test_clips(
            clip_validation.build_bank_clips(settings, dataset.directory, clips.bank),
            protocol=settings.resolved_protocol,
            dataset=dataset,
            records=clips.test,
            bank_classes=settings.classes.bank,
        )

    def validate_evaluation(
        self,
        model: Any,
        settings: EvaluateSettings,
        dataset: Dataset,
        test_records: list[ClipRecord],
    ) -> None:
        from vpeg_dist.families.video import clip_validation

        if is_pixel_predictor(model.settings):
            return
        bank_classes = settings.classes.bank
        keeps_bank = settings.classes.test is None and bank_classes is None
        if keeps_bank and model.settings.classes.bank is not None:
            bank_classes = model.catalog.labels
        windows = self.resolve_evaluation_windows(model.settings, settings)
        clip_validation.validate_test_clips(
            clip_validation.build_bank_clips(
                model.settings, model.catalog.directory, model.catalog.records
            ),
            protocol=Protocol.parse_name(windows.protocol_name),
            dataset=dataset,
            records=test_records,
            bank_classes=bank_classes,
        )

    def has_scorable_window(
        self, settings: TrainSettings, dataset: Dataset, records: list[ClipRecord]
    ) -> bool:
        from vpeg_dist.families.video import clip_validation

        return clip_validation.has_scorable_window(settings.resolved_protocol, dataset, records)

    def get_validation_window_limit(
        self, settings: TrainSettings, records: list[ClipRecord]
    ) -> int | None:
        clip_lengths = [record.length for record in records]
        protocol = settings.resolved_protocol.to_validation_protocol(clip_lengths)
        return protocol.max_clip_window_count if protocol.count_capped_clips(clip_lengths) else None

    def resolve_evaluation_windows(
        self, model_settings: TrainSettings, settings: EvaluateSettings
    ) -> EvaluationWindows:
        trained_protocol = model_settings.resolved_protocol
        protocol = settings.apply_window_overrides(
            Protocol.parse_name(settings.protocol) if settings.protocol else trained_protocol
        )
        require(
            protocol.scores_pixels == trained_protocol.scores_pixels,
            f"protocol: {protocol.name} does not score "
            f"{'frames' if trained_protocol.scores_pixels else 'keypoints'}, which this model "
            "predicts.",
        )
        return EvaluationWindows(protocol.name, protocol.window_length)
