"""The groups of users' clips, from the import settings or from conventional file names."""

import re

from vpeg_dist.config.importers import UserDataSettings
from vpeg_dist.data.importers.item import SourceItem
from vpeg_dist.utils.errors import VpegError, require

UCF101_PATTERN = re.compile(r"(v_[^/]+_g[0-9]+)_c[0-9]+")
# VIDEO_CLASS, then the body part, camera motion, people count, viewpoint, quality and cut number.
HMDB51_PATTERN = re.compile(
    r"(?:^|/)([^/]+)_[fhlu]_[cn]m_np[0-9]+_(?:fr|ba|le|ri)_(?:goo|med|bad)_[0-9]+"
)


def find_configured_group(name: str, directory_names: list[str], settings: UserDataSettings) -> str:
    """Return the group that `settings` gives the clip `name`, or "" if they give none.

    `directory_names` are the directories in `name`, other than split directories.
    """
    if (level := settings.group_level) is not None:
        require(
            level <= len(directory_names),
            f"group_level: {level} exceeds the {len(directory_names)} directory level(s) of "
            f"'{name}', not counting split directories.",
        )
        return directory_names[level - 1]
    if settings.group_pattern is None:
        return ""
    match = re.search(settings.group_pattern, name)
    group = "/".join(filter(None, match.groups() or [match[0]])) if match else ""
    require(group, f"group_pattern: '{settings.group_pattern}' does not match '{name}'.")
    return group


def infer_groups(items: list[SourceItem]) -> None:
    """Give the cuts of one video the same source, in place. None of `items` has a group yet.

    Cuts that the user assigns to different splits raise `VpegError`.
    """
    has_splits = any(item.split for item in items)
    first_items: dict[str, SourceItem] = {}
    for item in items:
        if match := UCF101_PATTERN.search(item.name):
            item.source = match[1]
        elif match := HMDB51_PATTERN.search(item.name):
            # HMDB51's official splits separate videos only within each class.
            item.source = match[1] if has_splits else match[1].removesuffix(f"_{item.label}")
        if item.split and (first := first_items.setdefault(item.source, item)).split != item.split:
            raise VpegError(
                f"source: '{first.name}' ({first.split}) and '{item.name}' ({item.split}) are "
                f"named as cuts of the video '{item.source}', which would leak test data into "
                "training. Put them in one split, or set infer_groups=false if they are unrelated."
            )
