"""Settings of the video networks."""

from dataclasses import dataclass

from vpeg_dist.config.fields import Settings, define_setting

AUTOENCODERS = ("dcgan", "vgg")


@dataclass
class FeatureSettings(Settings):
    """The source of the motion features, and the training of the disentangler."""

    kind: str = define_setting(
        "given",
        "`given` uses the dataset's keypoints; `learnt` detects keypoints in its frames.",
        choices=("given", "learnt"),
    )
    points: int = define_setting(
        1, "Keypoints to learn, or half the size of a feature vector.", minimum=1, maximum=256
    )
    decoder: str = define_setting(
        "warp",
        "`warp` translates one image layer with each keypoint, for rigid objects on a black "
        "background. `translator` blends generated pixels through a mask, for any other video. "
        "`dcgan` and `vgg` are SVG's networks, whose features are a vector.",
        choices=("warp", "translator", *AUTOENCODERS),
    )
    width: int = define_setting(8, "Channels of the first convolution.", minimum=4, maximum=1024)
    span: int = define_setting(
        8, "Length of the window that a training pair is sampled from, in frames.", minimum=2
    )
    augment: bool = define_setting(
        False, "Apply a random flip, translation, zoom and color change to each training pair."
    )
    steps: int = define_setting(500, "Training steps.", minimum=1)
    batch: int = define_setting(
        8, "Frame pairs per step, summed over all workers.", minimum=1, maximum=65536
    )
    optimiser: str = define_setting("adam", "As `optimiser.kind`.", choices=("adam", "muon"))
    lr: float = define_setting(0.05, "Peak learning rate.", minimum=0)
    seed: int = define_setting(
        0, "The disentangler's seed. It is separate from `seed`, so runs can share one.", minimum=0
    )
    adversarial: float = define_setting(
        0.0, "Weight of the adversarial loss from a patch discriminator.", minimum=0
    )
    vgg_file: str | None = define_setting(
        None, "VGG weights as .safetensors, in torchvision's layout. They add a perceptual loss."
    )
    perceptual: float = define_setting(0.01, "Weight of the perceptual loss.", minimum=0)

    @property
    def is_vector(self) -> bool:
        """Whether the features are SVG's latent vector, whose pairs are not image coordinates."""
        return self.kind == "learnt" and self.decoder in AUTOENCODERS


@dataclass
class PixelSettings(Settings):
    """The baselines that predict pixels directly."""

    width: int = define_setting(16, "Channels of the first convolution.", minimum=4, maximum=1024)
    encoder: str = define_setting(
        "dcgan", "`svg_lp`: the encoder and decoder architecture.", choices=AUTOENCODERS
    )
    features: int = define_setting(
        64, "`svg_lp`: the size of a frame's feature vector.", minimum=1, maximum=4096
    )
    kernel: int = define_setting(
        9, "Kernel size of the predicted motion filters; must be odd.", minimum=1, maximum=31
    )
    reach: int = define_setting(
        3,
        "`cdna`, `sv2p`: kernel size of the convolutional LSTMs; must be odd.",
        minimum=1,
        maximum=9,
    )


@dataclass
class NetworkSettings(Settings):
    """The predictor's size and architecture."""

    width: int = define_setting(
        64, "Width of the hidden layers; must be a multiple of 4.", minimum=4, maximum=8192
    )
    depth: int = define_setting(2, "Number of blocks or LSTM layers.", minimum=1, maximum=64)
    noise: int = define_setting(4, "Size of the noise vector z.", minimum=1, maximum=1024)
    conditional: bool = define_setting(
        False, "Condition the predictor on the class label, for classes that it was trained on."
    )
    adjust: bool = define_setting(
        True,
        "`anchored`: adjust examples by ridge regression, and smooth each with similar examples. "
        "Both blur motion that takes only a few distinct values.",
    )
    noise_once: bool = define_setting(False, "`paper`: sample z once, instead of at every step.")
    variational: bool = define_setting(False, "`paper`: use Eq. 5-6 instead of Eq. 7-8.")
