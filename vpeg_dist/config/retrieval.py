"""Settings that determine how windows are compared and which are retrieved as examples."""

from dataclasses import dataclass

from vpeg_dist.config.fields import Settings, define_setting


@dataclass
class MotionSettings(Settings):
    """The coordinate frame of retrieval and of the predictors."""

    frame: str = define_setting(
        "body",
        "`body` centers and scales each window by its last context pose, for invariance to "
        "position and size. `image` keeps positions, for scenes with fixed walls and objects.",
        choices=("body", "image"),
    )
    unit: float = define_setting(
        32.0, "With `image`: half the image width, in pixels.", minimum=1e-6
    )


@dataclass
class ExampleSettings(Settings):
    """Example retrieval (Eq. 3)."""

    k: int = define_setting(40, "Examples retrieved per query.", minimum=1, maximum=1024)
    key: str = define_setting(
        "state",
        "`state` compares the last pose and recent displacements. `differences`, as in the paper, "
        "compares only first differences, or the pose if there is one context frame.",
        choices=("state", "differences"),
    )
    lags: list[int] = define_setting(
        [1, 2, 4], "The lag of each displacement, in frames.", minimum=1
    )
    lag_weights: list[float] = define_setting(
        [2.0, 1.4, 0.8], "The weight of each displacement.", minimum=0
    )
    unknown_cost: float = define_setting(
        0.07, "The distance assigned to a key component that is missing in an example.", minimum=0
    )
    mirror: bool = define_setting(False, "Add a mirrored copy of each bank clip.")
    same_class: bool = define_setting(True, "Search only the query's class, if its label is given.")
    every: int | None = define_setting(
        None,
        "Frames predicted per retrieval, and therefore per training window. "
        "Unset: the whole horizon.",
        minimum=1,
    )
    recall: float = define_setting(
        1.0,
        "Below 1, large banks use an approximate index, tuned to retrieve this fraction of the "
        "exact nearest neighbors.",
        minimum=0.1,
        maximum=1,
    )
    shards: int | None = define_setting(
        None,
        "Number of index shard actors. Unset: one per GPU, or as many as the bank's size requires.",
        minimum=1,
        maximum=4096,
    )
