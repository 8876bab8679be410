"""The video predictors, by their value of the setting `predictor`. This module imports no torch."""

from dataclasses import dataclass
from typing import Any

from vpeg_dist.utils.registry import Registry, resolve_object

PACKAGE = "vpeg_dist.families.video"


@dataclass(frozen=True)
class PredictorSpec:
    """A predictor's class, or its import path, and which interface that class implements."""

    network: type | str
    predicts_pixels: bool = False  # A `FramePredictor`. Otherwise it is a `MotionPredictor`.

    def load_class(self) -> Any:
        """Import and return the predictor's class."""
        return resolve_object(self.network)


PREDICTORS = Registry(
    "predictor",
    {
        "anchored": PredictorSpec(f"{PACKAGE}.predictors.anchored:AnchoredPredictor"),
        "paper": PredictorSpec(f"{PACKAGE}.predictors.paper:PaperPredictor"),
        "unguided": PredictorSpec(f"{PACKAGE}.predictors.unguided:UnguidedPredictor"),
        "keypoint_vae": PredictorSpec(f"{PACKAGE}.predictors.keypoint_vae:KeypointVae"),
        "svg_lp": PredictorSpec(f"{PACKAGE}.baselines.svg_lp:SvgLp", predicts_pixels=True),
        "dfn": PredictorSpec(f"{PACKAGE}.baselines.dfn:Dfn", predicts_pixels=True),
        "cdna": PredictorSpec(f"{PACKAGE}.baselines.cdna:Cdna", predicts_pixels=True),
        "sv2p": PredictorSpec(f"{PACKAGE}.baselines.cdna:Sv2p", predicts_pixels=True),
    },
)
