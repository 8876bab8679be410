"""Settings of the predictor's training: samples, losses, optimizer and augmentation."""

from dataclasses import dataclass

from vpeg_dist.config.fields import Settings, define_setting


@dataclass
class SampleSettings(Settings):
    """The futures that are sampled for each training query."""

    n: int = define_setting(
        20, "Samples per query in training (the paper's N).", minimum=1, maximum=1024
    )


@dataclass
class LossSettings(Settings):
    """Loss weights, the first four from Eq. 14. A loss whose weight is 0 is not computed."""

    reconstruction: float = define_setting(1.0, "Weight of the best-of-N loss (Eq. 10).", minimum=0)
    variance: float = define_setting(
        0.0, "Weight of the loss that matches the examples' variance (Eq. 11).", minimum=0
    )
    discriminator: float = define_setting(
        0.0, "Weight of the discriminator's hinge loss (Eq. 12).", minimum=0
    )
    generator: float = define_setting(
        0.0, "Weight of the predictor's adversarial loss (Eq. 13).", minimum=0
    )
    energy: float = define_setting(
        0.2, "Weight of the energy score, which keeps every sample plausible.", minimum=0
    )
    likelihood: float = define_setting(
        0.0,
        "Weight of a mixture's likelihood. Above 0, samples are drawn with learned probabilities.",
        minimum=0,
    )
    divergence: float = define_setting(
        0.01, "Weight of the KL term of Eq. 6, and of the baselines that have one.", minimum=0
    )
    squared: bool = define_setting(False, "Use squared distances in Eq. 10, as the paper does.")
    per_step: bool = define_setting(
        False, "Select the best sample at each step in Eq. 10, as the paper does."
    )


@dataclass
class OptimizerSettings(Settings):
    """The learning rate warms up over the first 5% of steps, then decays linearly to zero."""

    kind: str = define_setting(
        "muon",
        "`muon` optimizes the hidden weight matrices, and leaves the other parameters to Adam.",
        choices=("muon", "adam"),
    )
    lr: float = define_setting(0.006, "Peak learning rate.", minimum=0)
    momentum: float = define_setting(0.9, "Adam's first beta.", minimum=0, maximum=0.999)
    weight_decay: float = define_setting(0.01, "Decoupled weight decay.", minimum=0)
    clip: float = define_setting(1.0, "Maximum gradient norm.", minimum=1e-9)


@dataclass
class AugmentSettings(Settings):
    """Transformations that apply identically to a training query, its future and its examples."""

    rotate: float = define_setting(
        0.0, "Maximum rotation in either direction, in degrees.", minimum=0, maximum=180
    )
    reflect: bool = define_setting(False, "Mirror half of the queries.")
    speeds: list[float] = define_setting(
        [1.0], "Playback speeds, each with a separate bank.", minimum=0.1, maximum=10
    )
