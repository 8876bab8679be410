"""Recognition of the directory names and list cells that specify a split."""

import re
from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from vpeg_dist.utils.errors import VpegError

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
# Words that can also name a class or a person, so their siblings decide.
CONTEXTUAL_ALIASES = {
    "trainval": "train",
    "tests": "test",
    "holdout": "test",
    "heldout": "test",
    "eval": "val",
    "evaluation": "val",
    "validate": "val",
    "dev": "val",
    "devel": "val",
    "development": "val",
}
SPLIT_BY_WORD = SPLIT_ALIASES | CONTEXTUAL_ALIASES
GENERIC_WORD = (
    r"(?:(?:(?:data|sub)?set|data|split|fold|batch|list|file|sample|video|vid|clip|frame|image|img"
    r"|seq|sequence|keypoint)s?|v?[0-9]++)"
)
# A split word among generic words and numbers, in a name without separators.
SPLIT_NAME_PATTERN = re.compile(
    rf"{GENERIC_WORD}{{0,3}}({'|'.join(SPLIT_BY_WORD)}){GENERIC_WORD}{{0,4}}"
)

type DirectoryPath = tuple[str, ...]


class SplitWord(NamedTuple):
    """A word for `split` in a name, whose other words, if they are not generic, are `remainder`."""

    split: str
    remainder: tuple[str, ...]
    is_contextual: bool


def parse_split_name(name: str) -> str | None:
    """Return the split that all of `name` denotes, as `test_set` and `train2017` do, or None."""
    word = _find_split_word(name)
    return word.split if word and not word.remainder else None


def _find_split_word(name: str) -> SplitWord | None:
    """Return the first word of `name` that denotes a split, if there is one."""
    if match := SPLIT_NAME_PATTERN.fullmatch(re.sub(r"[\W_]", "", name.casefold())):
        return SplitWord(SPLIT_BY_WORD[match[1]], (), match[1] in CONTEXTUAL_ALIASES)
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    for index, word in enumerate(words):
        if word in SPLIT_BY_WORD:
            return SplitWord(SPLIT_BY_WORD[word], (*words[:index], *words[index + 1 :]), True)
    return None


class SplitDirectories:
    """The directories under `root` that specify a split.

    Args:
        root: The source directory, for error messages.
        directories: The directory of each clip, relative to `root`.
    """

    def __init__(self, root: Path, directories: Iterable[DirectoryPath]) -> None:
        self._root = root
        self._children: dict[DirectoryPath, set[str]] = defaultdict(set)
        unique_directories = dict.fromkeys(directories)
        for directory in unique_directories:
            for depth, name in enumerate(directory):
                self._children[directory[:depth]].add(name)
        self._words = {
            parent: {name: word for name in sorted(names) if (word := _find_split_word(name))}
            for parent, names in self._children.items()
        }
        self._splits = {
            parent: self._select_splits(parent, words) for parent, words in self._words.items()
        }
        for directory in unique_directories:
            if self.get_split(directory) is None:
                for depth, name in enumerate(directory):
                    self._reject_ambiguous_name(directory[:depth], name)
        self._reject_train_class()

    def get_split(self, directory: DirectoryPath) -> str | None:
        """Return the split that `directory` or an ancestor specifies. They must agree."""
        name_by_split = {
            split: name
            for depth, name in enumerate(directory)
            if (split := self._splits[directory[:depth]].get(name))
        }
        if len(name_by_split) > 1:
            raise VpegError(
                f"source: {self._root.joinpath(*directory)} is in the split directories "
                f"{' and '.join(map(repr, name_by_split.values()))}; expected one split. Rename "
                "one of them, or list the clips in a CSV."
            )
        return next(iter(name_by_split), None)

    def remove_splits(self, directory: DirectoryPath) -> list[str]:
        """Return the names in `directory` that do not specify a split."""
        return [
            name
            for depth, name in enumerate(directory)
            if name not in self._splits[directory[:depth]]
        ]

    def _select_splits(self, parent: DirectoryPath, words: dict[str, SplitWord]) -> dict[str, str]:
        """Return the split of each child of `parent` that certainly specifies one, by name."""
        splits = {name: word.split for name, word in words.items() if not word.remainder}
        has_certain_name = any(not word.is_contextual for word in words.values())
        has_only_splits = len(splits) == len(self._children[parent])
        return splits if has_certain_name or has_only_splits else {}

    def _reject_ambiguous_name(self, parent: DirectoryPath, name: str) -> None:
        """Raise `VpegError` if `name`, which is not recognized as a split, probably is one."""
        if self._resembles_split(parent, name):
            raise VpegError(
                f"source: {self._root.joinpath(*parent, name)} may be a split directory, given its "
                "name and siblings. Rename it to train, test or val if it is one; otherwise rename "
                "it, or list the clips in a CSV."
            )

    def _resembles_split(self, parent: DirectoryPath, name: str) -> bool:
        words = self._words[parent]
        splits = self._splits[parent]
        word = words.get(name)
        if word and (splits or not word.remainder):
            return True
        if splits:
            is_misspelled = any(sorted(name.casefold()) == sorted(alias) for alias in SPLIT_ALIASES)
            is_similar = get_close_matches(name.casefold(), SPLIT_ALIASES, cutoff=0.85)
            # At the top level the name would become a class, in place of the classes inside it.
            hides_classes = not parent and any(
                self._has_common_children(parent, name, other) for other in splits
            )
            return bool(is_misspelled or is_similar or hides_classes)
        has_only_split_words = len(words) == len(self._children[parent])
        return word is not None and any(
            other.remainder == word.remainder
            or (has_only_split_words and self._has_common_children(parent, name, other_name))
            for other_name, other in words.items()
            if other.split != word.split
        )

    def _has_common_children(self, parent: DirectoryPath, first: str, second: str) -> bool:
        return not self._children[*parent, first].isdisjoint(self._children[*parent, second])

    def _reject_train_class(self) -> None:
        """Raise `VpegError` for a `train` directory that is structured like its sibling classes."""
        splits = self._splits.get((), {})
        names = list(splits)
        is_single_train = list(splits.values()) == ["train"]
        if is_single_train and len(self._children[()]) > 1 and not self._children[(names[0],)]:
            raise VpegError(
                f"source: {self._root / names[0]} may be a class or a split directory. Rename it "
                "if it is a class; otherwise put its clips in class directories."
            )
