"""The single training stage of a predictor of pixels."""

from dataclasses import asdict
from functools import partial

from vpeg_dist.families.pipeline import JobComponents, TrainingPipeline
from vpeg_dist.families.video.inference.pixel_model import PixelVideoModel
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.families.video.tasks.pixel_prediction import PixelPredictionTask
from vpeg_dist.families.video.validation import PixelPredictorValidator
from vpeg_dist.families.video.versions import PIXEL_PREDICTOR_VERSION
from vpeg_dist.nn.stored_names import load_stored_state
from vpeg_dist.training.loaders import ClipLoader
from vpeg_dist.training.stage_cache import load_stage_weights
from vpeg_dist.training.stage_inputs import StageInputs


class PixelPipeline(TrainingPipeline):
    """Trains a `FramePredictor` on windows of frames."""

    def train_model(self) -> PixelVideoModel:
        settings = self.settings
        inputs = StageInputs(
            predictor=settings.predictor,
            protocol=settings.resolved_protocol.name,
            window_length=self.family.get_training_window_length(settings),
            sections=StageInputs(
                network=asdict(settings.network),
                pixels=asdict(settings.pixels),
                loss=asdict(settings.loss),
                optimiser=asdict(settings.optimiser),
            ),
            version=PIXEL_PREDICTOR_VERSION.key,
        )
        stage_directory = self.run_stage(
            "predictor",
            schedule=self.schedule,
            inputs=inputs,
            build_components=self._build_components,
        )
        model = PixelVideoModel(settings, self.build_card(stage_directory, "frames"))
        load_stored_state(model.predictor, load_stage_weights(stage_directory, "predictor"))
        return model

    def _build_components(self) -> JobComponents:
        settings = self.settings
        return JobComponents(
            build_task=partial(
                PixelPredictionTask,
                predictor_class=PREDICTORS.get_entry(settings.predictor).load_class(),
                frame_shape=self.dataset.shapes["frames"],
                network=settings.network,
                pixels=settings.pixels,
                context_length=settings.resolved_protocol.context,
                loss=settings.loss,
                optimizer=settings.optimiser,
            ),
            loader=ClipLoader(
                directory=self.dataset.directory,
                records=self.clips.training,
                window_length=self.family.get_training_window_length(settings),
                classes=self.clips.classes,
            ),
            validate=PixelPredictorValidator(
                settings=settings, directory=self.dataset.directory, records=self.clips.validation
            ),
        )
