"""Settings of the importers."""

import os
import re
from dataclasses import dataclass

from vpeg_dist.config.fields import Settings, define_setting
from vpeg_dist.utils.errors import VpegError, require

CROP_MODES = ("center", "pad", "stretch")


@dataclass
class ImportSettings(Settings):
    """The base class of every importer's settings."""

    source: str | None = define_setting(None, "The file or directory to import.")

    def __post_init__(self) -> None:
        """Expand `~` in `source`: settings constructed in Python do not pass through the loader."""
        if self.source:
            self.source = os.path.expanduser(self.source)


@dataclass
class MovingMnistSettings(ImportSettings):
    """Generated clips of digits that bounce inside a 64 px frame."""

    source: str | None = define_setting(
        None, "A directory of MNIST's idx files, plain or gzipped. Unset: 5,000 bundled digits."
    )
    digits: int = define_setting(1, "Digits per clip.", minimum=1, maximum=2)
    deterministic: bool = define_setting(
        False, "Reflect the velocity at a wall, instead of sampling a new one."
    )
    train_clips: int = define_setting(
        2400, "Clips in the training split.", minimum=1, maximum=10_000_000
    )
    train_frames: int = define_setting(60, "Frames per training clip.", minimum=2, maximum=10_000)
    test_clips: int = define_setting(1024, "Clips in the test split.", minimum=1, maximum=1_000_000)
    test_frames: int = define_setting(22, "Frames per test clip.", minimum=2, maximum=10_000)
    seed: int = define_setting(
        0, "Seed of the training clips. The test clips' seed is fixed.", minimum=0
    )


@dataclass
class Framing(Settings):
    """The conversion of images to square frames. A model stores it to preprocess new videos."""

    size: int = define_setting(
        64, "Side length of the square frames, in pixels.", minimum=16, maximum=1024
    )
    crop: str = define_setting(
        "center",
        "`center` crops the longer side, `pad` pads the shorter side with black, and `stretch` "
        "changes the aspect ratio.",
        choices=CROP_MODES,
    )
    channels: int = define_setting(3, "3 for RGB, or 1 for grayscale.", minimum=1, maximum=3)
    fps: float | None = define_setting(
        None,
        "The frame rate that video files are resampled to. Unset: their most common rate.",
        minimum=0.01,
        maximum=1000,
    )

    def validate(self) -> None:
        """Reject `channels=2`, which the field's limits allow."""
        super().validate()
        require(self.channels != 2, f"channels: must be 1 or 3, but is {self.channels}.")


@dataclass
class FileImportSettings(ImportSettings):
    """Settings of every importer that decodes source files in parallel."""

    workers: int | None = define_setting(
        None, "CPU cores used for decoding. Unset: all, if the source is large.", minimum=1
    )
    skip_unreadable: bool = define_setting(
        False, "List unreadable clips and continue, instead of failing."
    )


@dataclass
class UserDataSettings(FileImportSettings):
    """A source of [split/]class/ directories, or a CSV of path, class, optional split and group."""

    test_share: float = define_setting(
        0.2,
        "The fraction of each class's sources in the test split, where no split is given.",
        minimum=0,
        maximum=1,
    )
    seed: int = define_setting(0, "Seed of the generated split.", minimum=0)
    group_level: int | None = define_setting(
        None,
        "The directory level that names each clip's group, not counting split directories: 2 for "
        "`class/person/clip`.",
        minimum=1,
    )
    group_pattern: str | None = define_setting(
        None,
        "A regular expression whose match in each clip's path, or whose capture groups, name the "
        "clip's group: `person[0-9]+`.",
    )
    infer_groups: bool = define_setting(
        True, "Group the cuts of one video that are named as in UCF101 or HMDB51."
    )

    def validate(self) -> None:
        """Reject an invalid `group_pattern`, and its combination with `group_level`."""
        super().validate()
        if self.group_pattern is None:
            return
        require(self.group_level is None, "group_level and group_pattern are both set. Set one.")
        try:
            re.compile(self.group_pattern)
        except re.error as error:
            raise VpegError(
                f"group_pattern: '{self.group_pattern}' is not a regular expression: {error}."
            ) from None


@dataclass
class VideoSettings(Framing, UserDataSettings):
    """Video files, or directories of frames."""


@dataclass
class KeypointSettings(UserDataSettings):
    """Arrays [frames, joints, 2] in .npy or .npz files, with NaN or (0, 0) for missing joints."""

    min_confidence: float | None = define_setting(
        None, "Read a third column as confidences, and treat joints below this value as missing."
    )
    bones: list[int] = define_setting(
        [], "Joint pairs to connect in images: [0,1,1,2] is 0-1 and 1-2.", minimum=0
    )
    mirror: list[int] = define_setting(
        [], "For each joint, the index of its counterpart in a horizontal flip.", minimum=0
    )


@dataclass
class PennActionSettings(Framing, FileImportSettings):
    """Penn Action as published: `labels/NNNN.mat`, and optionally `frames/NNNN/*.jpg`."""

    size: int = define_setting(
        128, "Side length of the square frames, in pixels.", minimum=16, maximum=1024
    )
    crop: str = define_setting("pad", "As for `vpeg prepare videos`.", choices=CROP_MODES)
    frames: bool = define_setting(True, "Also import the `frames` directory, if it exists.")
    split_lists: str | None = define_setting(
        None, "A directory with Kim et al.'s *train_set.txt and *test_set.txt, to use their split."
    )

    def validate(self) -> None:
        """Also reject `fps`."""
        super().validate()
        require(
            self.fps is None,
            f"fps: must be unset, but is {self.fps}. Penn Action's labels refer to the original "
            "frames.",
        )


@dataclass
class BairSettings(Framing, FileImportSettings):
    """BAIR's `softmotion30_44k/{train,test}/*.tfrecords`."""

    view: str = define_setting("image_aux1", "The camera.", choices=("image_aux1", "image_main"))

    def validate(self) -> None:
        """Also reject `fps`."""
        super().validate()
        require(
            self.fps is None,
            f"fps: must be unset, but is {self.fps}. BAIR's records have no timestamps.",
        )


@dataclass
class KthSettings(Framing, FileImportSettings):
    """KTH's AVI files and its `00sequences.txt`."""

    channels: int = define_setting(1, "3 for RGB, or 1 for grayscale.", minimum=1, maximum=3)
    test_persons: list[int] = define_setting(
        [21, 22, 23, 24, 25], "IDs of the persons in the test split."
    )

    def validate(self) -> None:
        """Also reject `fps`."""
        super().validate()
        require(
            self.fps is None,
            f"fps: must be unset, but is {self.fps}. KTH's segments refer to the original frames.",
        )


@dataclass
class ShapeSettings(UserDataSettings):
    """Meshes or point clouds, as OFF, PLY, OBJ or PCD files."""

    points: int = define_setting(1024, "Points stored per shape.", minimum=256, maximum=65536)


@dataclass
class NgsimSettings(ImportSettings):
    """NGSIM's published columns, in feet, or car-following pairs, in meters."""

    source: str | None = define_setting(
        None, "A .csv, .txt or .parquet table, or a directory of such tables."
    )
