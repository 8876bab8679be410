"""The versions of the video family's stages. storage/versions.py says when to raise one."""

from vpeg_dist.storage.versions import StageVersion

DISENTANGLER_VERSION = StageVersion("515699d225b9c99c")
FEATURES_VERSION = StageVersion("fc76a7498d7344cf")
MOTION_PREDICTOR_VERSION = StageVersion("a4edc053604b9d56")
PIXEL_PREDICTOR_VERSION = StageVersion("2e1556d723d89b95")
CLASSIFIER_VERSION = StageVersion("3c827d813a9a9ad2")
