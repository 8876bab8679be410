"""The model families, by their value of the setting `task`."""

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.families.base import Family
from vpeg_dist.utils.registry import Registry, resolve_object

# Each entry is a `Family` subclass, or its import path.
FAMILIES = Registry[type[Family] | str](
    "task",
    {
        "video": "vpeg_dist.families.video.family:VideoFamily",
        "gpointnet": "vpeg_dist.families.shapes.family:PointNetFamily",
        "ebif": "vpeg_dist.families.shapes.family:ImplicitFamily",
        "ebioc": "vpeg_dist.families.driving.family:DrivingFamily",
    },
)


def load_family(task: str) -> Family:
    """Return the family that is registered as `task`."""
    family_class: type[Family] = resolve_object(FAMILIES.get_entry(task))
    return family_class()


def get_family(settings: TrainSettings) -> Family:
    """Return the family that `settings.task` names."""
    return load_family(settings.task)
