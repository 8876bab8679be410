"""Parsing of YAML settings, in which every scalar remains a string."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from vpeg_dist.utils.errors import VpegError, require

MAX_FILE_BYTES = 1 << 20
MAX_VALUE_COUNT = 100_000  # After the expansion of aliases, which can be exponential.
MAX_NESTING_DEPTH = 50
MERGE_KEY = "<<"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x85\u2028\u2029\ud800-\udfff]")


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the YAML mapping at `path`."""
    require(os.path.isfile(path), f"{path} does not exist.")
    byte_count = path.stat().st_size
    require(
        byte_count <= MAX_FILE_BYTES,
        f"{path} has {byte_count:,} bytes, over the 1 MB limit for a settings file.",
    )
    try:
        content = parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise VpegError(f"{path} cannot be read: {error.strerror}.") from None
    require(
        isinstance(content, dict),
        f"{path} contains a {type(content).__name__}; expected a mapping of keys and values.",
    )
    return content


def parse_yaml(document: str | bytes, source_name: str) -> Any:
    """Parse `document` into dicts, lists and strings. Error messages start with `source_name`."""
    try:
        root = yaml.compose(document, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise VpegError(
            f"{source_name} is not valid YAML: {error.reason} at position {error.position}. "
            "Save it as plain UTF-8 text."
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        # PyYAML does not wrap the errors of an out-of-range escape sequence, or of deep nesting.
        description = " ".join(str(error).split())
        raise VpegError(f"{source_name} is not valid YAML: {description}") from None
    return None if root is None else _NodeConverter(source_name).convert_node(root, depth=0)


class _NodeConverter:
    """Convert YAML nodes to values. PyYAML's constructors ignore all but a key's last value."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._value_count = 0

    def convert_node(self, node: yaml.Node, depth: int) -> Any:
        """Return the value of `node`, which is nested in `depth` collections."""
        self._value_count += 1
        if self._value_count > MAX_VALUE_COUNT:
            self._reject_node(node, f"the settings expand to over {MAX_VALUE_COUNT:,} values")
        if depth > MAX_NESTING_DEPTH:
            self._reject_node(node, f"values are nested over {MAX_NESTING_DEPTH} levels deep")
        if node.tag.startswith("!"):
            self._reject_node(node, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, depth + 1) for item in node.value]
        if _get_quote_style(node) == '"' and CONTROL_CHARACTERS.search(node.value):
            self._reject_node(
                node,
                f"{node.value!r} contains a control character. A backslash between double quotes "
                "starts an escape sequence, so use single quotes",
            )
        return node.value

    def _convert_mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        line_by_key: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                self._reject_node(key_node, "a key is a list or a mapping; expected a name")
            key = key_node.value
            value = self.convert_node(value_node, depth + 1)
            if value in ("Null", "NULL") and _get_quote_style(value_node) is None:
                value = "null"
            if mapping.setdefault(key, value) != value:
                self._reject_node(
                    key_node, f"the key '{key}' is already set on line {line_by_key[key]}"
                )
            line_by_key.setdefault(key, key_node.start_mark.line + 1)
        merged = mapping.pop(MERGE_KEY, [])
        # The mapping's own keys take precedence, then those of earlier merged mappings.
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                self._reject_node(node, f"the merge key {MERGE_KEY} requires mappings")
            for key, value in defaults.items():
                mapping.setdefault(key, value)
        return mapping

    def _reject_node(self, node: yaml.Node, cause: str) -> NoReturn:
        raise VpegError(f"{self._source_name}, line {node.start_mark.line + 1}: {cause}.")


def _get_quote_style(node: yaml.Node) -> str | None:
    """Return the quote or block indicator of `node`, or None if it has neither."""
    return node.style if isinstance(node, yaml.ScalarNode) else None
