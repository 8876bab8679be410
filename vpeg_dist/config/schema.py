"""The top-level settings of `vpeg train`, `evaluate`, `predict` and `ui`."""

import re
from dataclasses import dataclass, field, replace

from vpeg_dist.config.energy import ControlSettings, ImplicitSettings, PointNetSettings
from vpeg_dist.config.fields import Settings, define_setting
from vpeg_dist.config.importers import MovingMnistSettings
from vpeg_dist.config.networks import FeatureSettings, NetworkSettings, PixelSettings
from vpeg_dist.config.protocols import DEFAULT_SAMPLE_COUNT, MAX_FRAME_COUNT, Protocol
from vpeg_dist.config.retrieval import ExampleSettings, MotionSettings
from vpeg_dist.config.training import (
    AugmentSettings,
    LossSettings,
    OptimizerSettings,
    SampleSettings,
)
from vpeg_dist.utils.errors import require

MAX_SEED = 2**32 - 1
# These settings are excluded from the digest that identifies a run.
UNHASHED_SETTING_KEYS = ("out", "workers", "checkpoint_seconds", "patience_seconds")


@dataclass
class EvaluationClasses(Settings):
    """The classes that are scored, and the classes that supply their examples."""

    test: list[str] | None = define_setting(None, "Classes to score. Unset: the training classes.")
    bank: list[str] | None = define_setting(
        None, "Classes whose training split forms the bank. Unset: `classes.test`."
    )


@dataclass
class TrainingClasses(EvaluationClasses):
    """The evaluation classes, and the classes that the model is trained on."""

    train: list[str] | None = define_setting(None, "Classes to train on. Unset: all.")


@dataclass
class ValidationSettings(Settings):
    """Validation runs the protocol on clips that are held out from the training split."""

    share: float = define_setting(
        0.1,
        "The fraction of each class's sources held out for validation; 0 disables validation.",
        minimum=0,
        maximum=0.5,
    )
    classes: list[str] | None = define_setting(
        None, "Hold out these training classes entirely instead, to measure generalization."
    )
    clips: int = define_setting(128, "Maximum number of clips to score.", minimum=1)
    times: int = define_setting(4, "Validations per run, the last at the final step.", minimum=1)


@dataclass
class MetricSettings(Settings):
    """Expensive metrics, which are disabled by default."""

    i3d_file: str | None = define_setting(
        None, "I3D as a TorchScript file, for FVD. Such a file runs code: use only one you trust."
    )
    action: bool = define_setting(
        False, "Train an action classifier on real clips, and report action accuracy."
    )
    action_steps: int = define_setting(600, "Training steps of the action classifier.", minimum=1)
    random_examples: bool = define_setting(
        False, "Also score and render the model's predictions from random examples."
    )


@dataclass
class RunSettings(Settings):
    """The settings that `vpeg train` and `vpeg evaluate` share."""

    data: str | None = define_setting(None, "A directory written by `vpeg prepare`.")
    out: str | None = define_setting(
        None, "A directory that receives result.json, the report and the images."
    )
    seed: int = define_setting(
        0, "Seed of the predictor and its samples.", minimum=0, maximum=MAX_SEED
    )
    workers: int | None = define_setting(
        None, "Number of workers. Unset: one per GPU, or one if there is no GPU.", minimum=1
    )
    context: int | None = define_setting(
        None, "Context frames. Unset: the protocol's.", minimum=1, maximum=MAX_FRAME_COUNT
    )
    horizon: int | None = define_setting(
        None, "Frames to predict. Unset: the protocol's.", minimum=1, maximum=MAX_FRAME_COUNT
    )
    metrics: MetricSettings = field(default_factory=MetricSettings)

    def apply_window_overrides(self, protocol: Protocol) -> Protocol:
        """Return `protocol` with the `context` and `horizon` settings applied, where set."""
        return Protocol(
            family=protocol.family,
            context=self.context or protocol.context,
            horizon=self.horizon or protocol.horizon,
        )


@dataclass
class TrainSettings(RunSettings):
    """Settings of `vpeg train`. The registries and the model family complete their validation."""

    name: str = define_setting("vpeg", "The name of the registered model.")
    task: str = define_setting("video", "The type of model to train.")
    protocol: str = define_setting("penn-5-16", "The protocol of validation and testing.")
    predictor: str = define_setting("anchored", "The predictor's architecture.")
    critic: str | None = define_setting(
        None,
        "`energy` refines and ranks samples. Unset: `discriminator` if its loss weight is above 0.",
        choices=("none", "discriminator", "energy"),
    )
    steps: int = define_setting(2000, "Training steps of the predictor.", minimum=1)
    batch: int = define_setting(
        12, "Queries per step, summed over all workers.", minimum=1, maximum=65536
    )
    precision: str = define_setting(
        "auto", "`auto` selects bf16 if the hardware supports it.", choices=("auto", "bf16", "fp32")
    )
    checkpoint_seconds: float = define_setting(
        30.0, "Minimum interval between checkpoints.", minimum=0
    )
    patience_seconds: float = define_setting(
        300.0,
        "Timeout for the replacement of a lost node, after which training continues without it.",
        minimum=0,
    )
    classes: TrainingClasses = field(default_factory=TrainingClasses)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    motion: MotionSettings = field(default_factory=MotionSettings)
    examples: ExampleSettings = field(default_factory=ExampleSettings)
    samples: SampleSettings = field(default_factory=SampleSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    pixels: PixelSettings = field(default_factory=PixelSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    optimiser: OptimizerSettings = field(default_factory=OptimizerSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    gpointnet: PointNetSettings = field(default_factory=PointNetSettings)
    ebif: ImplicitSettings = field(default_factory=ImplicitSettings)
    ebioc: ControlSettings = field(default_factory=ControlSettings)
    moving_mnist: MovingMnistSettings = field(default_factory=MovingMnistSettings)

    @property
    def resolved_protocol(self) -> Protocol:
        """The parsed `protocol`, with `context` and `horizon` applied."""
        return self.apply_window_overrides(Protocol.parse_name(self.protocol))

    @property
    def effective_loss(self) -> LossSettings:
        """`loss`, with the discriminator and generator weights enabled or disabled by `critic`."""
        if self.critic == "none":
            return replace(self.loss, discriminator=0, generator=0)
        if self.critic is None or self.loss.discriminator:
            return self.loss
        return replace(self.loss, discriminator=1, generator=self.loss.generator or 0.01)

    @property
    def segment_length(self) -> int:
        """The number of frames that are predicted from one retrieval."""
        return self.examples.every or self.resolved_protocol.horizon

    def validate(self) -> None:
        """Reject a malformed `protocol` or `name`."""
        Protocol.parse_name(self.protocol)
        require(
            re.fullmatch(r"\w[\w.\- ]{0,99}", self.name),
            f"name: '{self.name}' must be up to 100 letters, digits, spaces, '_', '.' or '-'.",
        )


@dataclass
class InferenceSampleSettings(Settings):
    """The futures that are sampled for each window at inference time."""

    n: int = define_setting(
        DEFAULT_SAMPLE_COUNT,
        "Samples per window. The protocols specify 20.",
        minimum=1,
        maximum=1024,
    )


@dataclass
class InferenceExampleSettings(Settings):
    """An override of the example count K at inference time."""

    k: int | None = define_setting(
        None, "Examples per query, for `anchored`. Unset: as in training.", minimum=1, maximum=1024
    )


@dataclass
class EvaluateSettings(RunSettings):
    """Settings of `vpeg evaluate`."""

    model: str | None = define_setting(None, "A model's URI or directory.")
    protocol: str | None = define_setting(
        None, "The protocol of testing. Unset: the one that the model was trained for."
    )
    classes: EvaluationClasses = field(default_factory=EvaluationClasses)
    samples: InferenceSampleSettings = field(default_factory=InferenceSampleSettings)
    examples: InferenceExampleSettings = field(default_factory=InferenceExampleSettings)

    def validate(self) -> None:
        """Require `model` and `data`."""
        require(self.model, "model: is required, as in model=models:/NAME@champion.")
        require(self.data, "data: is required. Set data=DIR to the output of `vpeg prepare`.")


@dataclass
class PredictSettings(Settings):
    """Settings of `vpeg predict`."""

    model: str | None = define_setting(None, "A model's URI or directory.")
    input: str | None = define_setting(
        None, "A video, a directory of frames, or a .npy or .npz file of one clip or a batch."
    )
    start: int | None = define_setting(
        None,
        "Index of the first context frame, at the model's frame rate. Unset: the context ends the "
        "input.",
        minimum=0,
    )
    out: str | None = define_setting(
        None, "A .mp4, a .gif, a .png filmstrip, or .npy or .npz arrays."
    )
    horizon: int | None = define_setting(
        None, "Frames to predict. Unset: the protocol's.", minimum=1
    )
    samples: InferenceSampleSettings = field(default_factory=InferenceSampleSettings)
    seed: int = define_setting(0, "Seed of the samples.", minimum=0, maximum=MAX_SEED)
    label: str | None = define_setting(None, "The class of the input clips, if it is known.")
    bank: str | None = define_setting(
        None,
        "A replacement bank: a directory of videos or tracks, or a prepared dataset, whose "
        "training split is used.",
    )
    classes: list[str] | None = define_setting(None, "The classes of `bank` to use. Unset: all.")

    def validate(self) -> None:
        """Require `model`, `input` and `out`, and require `bank` if `classes` is set."""
        for key in ("model", "input", "out"):
            require(getattr(self, key), f"{key}: is required. Use model=URI input=FILE out=FILE.")
        require(
            self.bank or not self.classes,
            f"classes: {self.classes} selects classes of `bank`, so it requires bank=DIR.",
        )


@dataclass
class UiSettings(Settings):
    """Settings of `vpeg ui`."""

    port: int = define_setting(5000, "MLflow's port.", minimum=1, maximum=65535)
    tensorboard_port: int = define_setting(6006, "TensorBoard's port.", minimum=1, maximum=65535)
