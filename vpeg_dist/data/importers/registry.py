"""The importers that `vpeg prepare KIND` can run, by name."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vpeg_dist.config.importers import (
    BairSettings,
    KeypointSettings,
    KthSettings,
    MovingMnistSettings,
    NgsimSettings,
    PennActionSettings,
    ShapeSettings,
    VideoSettings,
)
from vpeg_dist.utils.registry import Registry, resolve_object

if TYPE_CHECKING:
    from vpeg_dist.data.importers.base import Importer


@dataclass(frozen=True)
class ImporterSpec:
    """An importer's settings dataclass, and its class or the `module:Class` path to import."""

    settings_class: type
    importer_class: str | type[Importer[Any]]

    def load_class(self) -> type[Importer[Any]]:
        """Return the importer class, importing its module if necessary."""
        return resolve_object(self.importer_class)


_PACKAGE = "vpeg_dist.data.importers"
IMPORTERS = Registry[ImporterSpec](
    "prepare",
    {
        "moving_mnist": ImporterSpec(
            MovingMnistSettings, f"{_PACKAGE}.moving_mnist:MovingMnistImporter"
        ),
        "penn_action": ImporterSpec(
            PennActionSettings, f"{_PACKAGE}.penn_action:PennActionImporter"
        ),
        "videos": ImporterSpec(VideoSettings, f"{_PACKAGE}.videos:VideoImporter"),
        "keypoints": ImporterSpec(KeypointSettings, f"{_PACKAGE}.keypoints:KeypointImporter"),
        "bair": ImporterSpec(BairSettings, f"{_PACKAGE}.bair:BairImporter"),
        "kth": ImporterSpec(KthSettings, f"{_PACKAGE}.kth:KthImporter"),
        "shapes": ImporterSpec(ShapeSettings, f"{_PACKAGE}.shapes:ShapeImporter"),
        "ngsim": ImporterSpec(NgsimSettings, f"{_PACKAGE}.ngsim:NgsimImporter"),
    },
)
