"""Settings of the three energy-based models."""

from dataclasses import dataclass

from vpeg_dist.config.fields import Settings, define_setting


@dataclass
class PointNetSettings(Settings):
    """Generative PointNet."""

    points: int = define_setting(
        192, "Points per shape in a training step.", minimum=16, maximum=65536
    )
    widths: list[int] = define_setting(
        [32, 64, 128], "Widths of the per-point layers.", minimum=1, maximum=8192
    )
    head: list[int] = define_setting(
        [128, 64], "Widths of the layers after mean pooling.", minimum=1, maximum=8192
    )
    chain: int = define_setting(24, "Langevin steps.", minimum=1, maximum=10_000)
    step_size: float = define_setting(
        0.01, "The Langevin step size, delta.", minimum=1e-6, maximum=1
    )
    gain: float = define_setting(
        2000.0, "f is the network's output times this gain times the point count.", minimum=0
    )


@dataclass
class ImplicitSettings(Settings):
    """The energy-based implicit function."""

    points: int = define_setting(
        256, "Surface points per shape in a training step.", minimum=16, maximum=65536
    )
    draws: int = define_setting(
        384, "Importance samples per shape in a training step.", minimum=16, maximum=65536
    )
    latent: int = define_setting(48, "Size of a shape's latent code z.", minimum=1, maximum=4096)
    width: int = define_setting(
        96, "Width of the energy network; the encoder is twice as wide.", minimum=4, maximum=4096
    )
    depth: int = define_setting(4, "Layers of the energy network.", minimum=1, maximum=32)
    grid: int = define_setting(8, "Cells per axis of the coarsest grid.", minimum=2, maximum=64)
    refinements: int = define_setting(
        2, "Rounds of subdividing the cells with the most probability mass.", minimum=0, maximum=6
    )
    jitter: float = define_setting(
        0.02, "Scale of the noise added to the points, which bounds the likelihood.", minimum=1e-4
    )


@dataclass
class ControlSettings(Settings):
    """Energy-based inverse optimal control."""

    cost: str = define_setting(
        "mlp",
        "`linear` is a weighted sum of driving features. `mlp`, `cnn` and `lstm` add a network.",
        choices=("linear", "mlp", "cnn", "lstm"),
    )
    solver: str = define_setting(
        "langevin",
        "The solver that synthesizes trajectories in training. Prediction uses `ilqr` if it is "
        "selected, and otherwise `descent`.",
        choices=("langevin", "descent", "ilqr"),
    )
    chain: int = define_setting(8, "Solver steps in training.", minimum=1, maximum=10_000)
    width: int = define_setting(32, "Width of the networks.", minimum=1, maximum=4096)
    initialiser: bool = define_setting(
        True, "Initialize the solver with a generator that is trained on the solver's output."
    )
    speed_limit: float = define_setting(29.0, "The speed limit, in meters per second.", minimum=0)
