"""The stages of a predictor of motion features: disentangle, encode, index and train."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vpeg_dist.data.dataset import ClipRecord, Dataset
from vpeg_dist.families.pipeline import JobComponents, TrainingPipeline
from vpeg_dist.families.video import versions
from vpeg_dist.families.video.encoding import encode_dataset
from vpeg_dist.families.video.inference.builders import build_catalog
from vpeg_dist.families.video.inference.codec import FrameCodec
from vpeg_dist.families.video.inference.guided_model import GuidedVideoModel
from vpeg_dist.families.video.networks.appearance import find_vgg_layers
from vpeg_dist.families.video.networks.disentangler import build_disentangler
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.families.video.predictors.base import MotionPredictor, PredictorDimensions
from vpeg_dist.families.video.predictors.energy_critic import MotionEnergy, RankedPredictor
from vpeg_dist.families.video.tasks.disentangling import DisentanglingTask
from vpeg_dist.families.video.tasks.prediction import PredictionConfig, PredictionTask
from vpeg_dist.families.video.validation import MotionPredictorValidator, validate_disentangler
from vpeg_dist.nn.stored_names import load_stored_state
from vpeg_dist.retrieval.catalog import BankCatalog
from vpeg_dist.storage.hashing import compute_file_digest
from vpeg_dist.storage.workspace import build_directory_once, get_stage_directory
from vpeg_dist.training.loaders import FramePairLoader, WindowLoader
from vpeg_dist.training.stage_cache import load_stage_weights
from vpeg_dist.training.stage_inputs import StageInputs
from vpeg_dist.training.trainer import Schedule
from vpeg_dist.utils.errors import VpegError, require


def read_vgg_weights(path: Path) -> dict[str, Tensor]:
    """Read the convolutions of a VGG from the safetensors file `path`."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise VpegError(f"features.vgg_file: {path} is not a .safetensors file: {error}") from None
    weights = {key: value for key, value in tensors.items() if key.startswith("features.")}
    require(
        find_vgg_layers(weights),
        f"features.vgg_file: {path} has no VGG convolutions named features.N.weight.",
    )
    return weights


@dataclass(kw_only=True)
class GuidedPipeline(TrainingPipeline):
    """Trains a `MotionPredictor`, and first a disentangler unless keypoints are given."""

    # A pipeline whose predictor is fine-tuned, and whose disentangler is reused.
    initial_pipeline: GuidedPipeline | None = None

    @property
    def min_batch_size(self) -> int:
        if self.settings.features.kind == "learnt":
            return min(self.settings.batch, self.settings.features.batch)
        return self.settings.batch

    def estimate_bank_bytes(self) -> int:
        settings = self.settings
        if settings.features.kind == "learnt":
            joint_count = settings.features.points
        else:
            joint_count = self.dataset.shapes["keypoints"][0]
        build = partial(
            build_catalog, settings, self.dataset.directory, skeleton=self.dataset.skeleton
        )
        training_catalog = build(self.clips.training, speeds=settings.augment.speeds)
        # The test bank is loaded twice: for the model, and for the baselines.
        test_bytes = 2 * build(self.clips.bank).estimate_bytes(joint_count)
        return training_catalog.estimate_bytes(joint_count) + test_bytes

    def train_model(self) -> GuidedVideoModel:
        """Train the predictor, and return it with its codec and its bank."""
        array_name = "keypoints" if self.codec is None else "frames"
        return GuidedVideoModel(
            settings=self.settings,
            card=self.build_card(self.predictor_stage, array_name),
            dimensions=self._prediction_config.dimensions,
            predictor=self._load_predictor(),
            codec=self.codec,
            catalog=self.build_catalog(self.clips.bank),
        )

    @cached_property
    def disentangler_stage(self) -> Path | None:
        """The output directory of the trained disentangler, or None if keypoints are given."""
        features = self.settings.features
        if features.kind == "given":
            return None
        if self.initial_pipeline is not None:
            return self.initial_pipeline.disentangler_stage
        vgg_weights = vgg_digest = None
        if features.vgg_file:
            vgg_weights = read_vgg_weights(Path(features.vgg_file))
            vgg_digest = compute_file_digest(Path(features.vgg_file))
        return self.run_stage(
            "disentangler",
            schedule=Schedule(
                step_count=features.steps,
                batch_size=features.batch,
                seed=features.seed,
                precision=self.settings.precision,
            ),
            inputs=StageInputs(
                settings=StageInputs(features=asdict(features) | {"vgg_file": vgg_digest}),
                version=versions.DISENTANGLER_VERSION.key,
            ),
            build_components=partial(self._build_disentangler_components, vgg_weights),
        )

    def _build_disentangler_components(
        self, vgg_weights: dict[str, Tensor] | None
    ) -> JobComponents:
        features = self.settings.features
        loader = FramePairLoader(
            directory=self.dataset.directory,
            records=self.clips.training,
            window_length=features.span,
        )
        frame_shape = self.dataset.shapes["frames"]
        return JobComponents(
            build_task=partial(DisentanglingTask, frame_shape, features, vgg_weights),
            loader=loader,
            validate=partial(validate_disentangler, replace(loader, records=self.clips.validation)),
        )

    @cached_property
    def codec(self) -> FrameCodec | None:
        """The trained disentangler, or None if keypoints are given."""
        if self.disentangler_stage is None:
            return None
        network = build_disentangler(self.dataset.shapes["frames"], self.settings.features)
        load_stored_state(network, load_stage_weights(self.disentangler_stage, "disentangler"))
        return FrameCodec(network)

    @cached_property
    def features(self) -> Dataset:
        """The motion features of the training split, which is all that training or a bank reads."""
        if "frames" not in self.dataset.shapes:
            return self.dataset
        encoder_name = self.disentangler_stage.name if self.disentangler_stage else "given"
        inputs = (self.dataset.fingerprint, encoder_name, versions.FEATURES_VERSION.key)
        directory = get_stage_directory(self.workspace, "features", *inputs)
        return Dataset(build_directory_once(directory, self._encode_training_split))

    def _encode_training_split(self, output_directory: Path) -> None:
        encode_dataset(
            executor=self.executor,
            codec=self.codec,
            directory=self.dataset.directory,
            records=self.dataset.select_records("train"),
            output_directory=output_directory,
        )

    def build_catalog(
        self, records: list[ClipRecord], speeds: Sequence[float] = (1.0,)
    ) -> BankCatalog:
        """Describe a bank of the motion features of `records`, which are training clips."""
        names = {record.name for record in records}
        return build_catalog(
            self.settings,
            self.features.directory,
            records=[record for record in self.features.records if record.name in names],
            skeleton=self.dataset.skeleton,
            speeds=list(speeds),
        )

    @cached_property
    def _training_catalog(self) -> BankCatalog:
        return self.build_catalog(self.clips.training, self.settings.augment.speeds)

    @cached_property
    def _prediction_config(self) -> PredictionConfig:
        settings = self.settings
        joint_count, coordinate_count = self.features.shapes["keypoints"]
        return PredictionConfig(
            predictor_class=PREDICTORS.get_entry(settings.predictor).load_class(),
            dimensions=PredictorDimensions(
                context_length=settings.resolved_protocol.context,
                segment_length=settings.segment_length,
                joint_count=joint_count,
                coordinate_count=coordinate_count,
                example_count=settings.examples.k,
                sample_count=settings.samples.n,
                class_count=len(self.clips.classes),
            ),
            network=settings.network,
            loss=settings.effective_loss,
            optimizer=settings.optimiser,
            augment=settings.augment,
            mirror_partners=self._training_catalog.mirror_partners,
            uses_energy_critic=settings.critic == "energy",
        )

    @cached_property
    def predictor_stage(self) -> Path:
        """The output directory of the trained predictor."""
        return self.run_stage(
            "predictor",
            schedule=self.schedule,
            inputs=self._get_predictor_inputs(),
            build_components=self._build_predictor_components,
        )

    def _get_predictor_inputs(self) -> StageInputs:
        settings = self.settings
        config = self._prediction_config
        task_inputs = {  # These keys are hashed.
            "predictor": settings.predictor,
            "shape": config.dimensions.to_stored(),
            "network": asdict(config.network),
            "loss": asdict(config.loss),
            "optimiser": asdict(config.optimizer),
            "augment": asdict(config.augment),
            "partners": config.mirror_partners,
            "energy_critic": config.uses_energy_critic,
        }
        # The shard count changes an approximate index's answers, but not an exact one's.
        shard_count = settings.examples.shards if settings.examples.recall < 1 else None
        initial = self.initial_pipeline
        return StageInputs(
            settings=StageInputs(
                features_fingerprint=self.features.fingerprint,
                task=task_inputs,
                retrieval=StageInputs(
                    examples=asdict(replace(settings.examples, shards=shard_count)),
                    motion=asdict(settings.motion),
                ),
                initial_weights=initial.predictor_stage.name if initial else None,
                protocol=settings.resolved_protocol.name,
            ),
            version=versions.MOTION_PREDICTOR_VERSION.key,
        )

    def _build_predictor_components(self) -> JobComponents:
        settings = self.settings
        catalog = self._training_catalog
        training_bank = validation_bank = initial_state = None
        if self._build_predictor().example_count:
            training_bank = self.executor.open_bank(catalog)
            if self.clips.validation:
                validation_catalog = self.build_catalog(self.clips.validation_bank)
                validation_bank = self.executor.open_bank(validation_catalog)
            if settings.examples.recall < 1:
                recall = training_bank.measure_recall()
                self.on_metrics("index", {"step": 0, "training_recall": recall})
        if self.initial_pipeline is not None:
            initial_state = load_stage_weights(self.initial_pipeline.predictor_stage, "predictor")
        return JobComponents(
            build_task=partial(PredictionTask, self._prediction_config, initial_state),
            loader=WindowLoader(
                directory=catalog.directory,
                records=catalog.records,
                window_length=catalog.windows.window_length,
                speeds=catalog.speeds,
                context_length=catalog.context_length,
                motion=settings.motion,
                classes=self.clips.classes,
                bank=training_bank,
                example_count=settings.examples.k,
            ),
            validate=MotionPredictorValidator(
                settings=settings,
                directory=self.dataset.directory,
                records=self.clips.validation,
                codec=self.codec,
                bank=validation_bank,
                classes=self.clips.classes,
            ),
        )

    def _build_predictor(self) -> MotionPredictor:
        config = self._prediction_config
        return config.predictor_class(config.dimensions, config.network)

    def _load_predictor(self) -> MotionPredictor:
        """Return the trained predictor, ranked by its energy critic if it has one."""
        config = self._prediction_config
        predictor = self._build_predictor()
        load_stored_state(predictor, load_stage_weights(self.predictor_stage, "predictor"))
        if not config.uses_energy_critic:
            return predictor
        critic = MotionEnergy(config.dimensions, config.network.width)
        load_stored_state(critic, load_stage_weights(self.predictor_stage, "critic"))
        return RankedPredictor(predictor, critic)
