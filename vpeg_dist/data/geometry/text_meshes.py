"""Parsers of OFF and OBJ files, which return vertices [N, 3] and polygons of vertex indices."""

import re

import numpy as np

from vpeg_dist.utils.errors import VpegError, require

# The keyword is optional, and ModelNet omits the line break after it.
OFF_KEYWORD_PATTERN = re.compile(r"\A\s*(?:ST)?C?N?OFF")


def parse_off(content: bytes) -> tuple[np.ndarray, list[list[int]]]:
    """Parse an OFF file, whose rows must match the counts in its header."""
    text = OFF_KEYWORD_PATTERN.sub("", _decode_without_comments(content))
    lines = [line for line in text.splitlines() if line.strip()]
    counts = lines[0].split() if lines else []
    require(
        len(counts) >= 2 and all(map(str.isdecimal, counts)),
        "it has no header with the vertex and face counts of a 3-D text OFF file",
    )
    vertex_count, face_count, edge_count = map(int, [*counts, "0"][:3])
    row_count = len(lines) - 1
    # The edge count is often nonzero in files that list no edges.
    require(
        row_count - vertex_count - face_count in (0, edge_count),
        f"its header specifies {vertex_count} vertices and {face_count} faces, but it has "
        f"{row_count} rows; it is truncated or the header is incorrect",
    )
    vertices = _to_vertices([line.split()[:3] for line in lines[1 : 1 + vertex_count]])
    polygons = []
    for line in lines[1 + vertex_count : 1 + vertex_count + face_count]:
        length, *cells = line.split()
        if not 0 <= int(length) <= len(cells):
            raise VpegError(f"the face '{line[:80]}' is truncated")
        polygons.append(list(map(int, cells[: int(length)])))  # A color may follow the indices.
    return vertices, polygons


def parse_obj(content: bytes) -> tuple[np.ndarray, list[list[int]]]:
    """Parse the `v` and `f` statements of an OBJ file, in all of its objects."""
    text = re.sub(r"\\\r?\n(?=[ \t]*[-+.0-9])", " ", _decode_without_comments(content))
    vertex_rows: list[list[str]] = []
    polygons = []
    for line in text.splitlines():
        keyword, *cells = line.split() or [""]
        if keyword == "v":
            vertex_rows.append(cells[:3])
        elif keyword == "f":
            # A positive index is one-based. A negative one is relative to the latest vertex.
            indices = (int(cell.partition("/")[0]) for cell in cells)
            polygons.append(
                [index + len(vertex_rows) if index < 0 else index - 1 for index in indices]
            )
        elif keyword == "surf":
            raise VpegError("it has free-form surfaces; export it as a polygon mesh")
    is_truncated = polygons and len(polygons[-1]) < 3 and not text.endswith("\n")
    require(not is_truncated, "its last face is truncated")
    return _to_vertices(vertex_rows), polygons


def _decode_without_comments(content: bytes) -> str:
    """Decode `content`. Only comments and names, which are unused, can be other than ASCII."""
    return re.sub(r"#[^\r\n]*", "", content.decode("utf-8-sig", errors="replace"))


def _to_vertices(rows: list[list[str]]) -> np.ndarray:
    for number, row in enumerate(rows, 1):
        if len(row) != 3:
            raise VpegError(f"vertex {number} has {len(row)} coordinates; expected 3")
    return np.array(rows, dtype=np.float64).reshape(-1, 3)
