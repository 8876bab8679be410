"""Parser of text and binary PLY files, whose data must match their header."""

import re
from typing import Any, NamedTuple

import numpy as np

from vpeg_dist.utils.errors import VpegError, require

BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
# NumPy's other type names, such as uint8 and float32, have the same meaning in PLY.
TYPE_CODES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}
INDEX_PROPERTY_NAMES = ("vertex_indices", "vertex_index")


class Property(NamedTuple):
    """A column of an element. It holds lists if `length_type` is set."""

    name: str
    value_type: np.dtype
    length_type: np.dtype | None


class Element(NamedTuple):
    """The declaration of a table, such as `vertex` or `face`."""

    name: str
    row_count: int
    properties: list[Property]


def parse_ply(content: bytes) -> tuple[np.ndarray, Any]:
    """Return the vertices [N, 3], and a sequence of polygons of vertex indices."""
    header_end = re.search(rb"(?<=[\r\n])end_header[ \t]*(\r?\n|\r|\Z)", content)
    if header_end is None:
        raise VpegError("it has no complete PLY header")
    header = content[: header_end.start()].decode(errors="replace")
    elements, is_text = _parse_header(header)
    body = content[header_end.end() :]
    if is_text:  # Text is read as binary data in which every type is float64.
        body = np.array(body.split(), dtype=np.float64).tobytes()
    tables = {}
    offset = 0
    for element in elements:
        tables[element.name], offset = _read_element(body, offset, element)
    require(not body[offset:].strip(), "it has more data than its header specifies")

    vertex_table = tables.get("vertex", {})
    require(set("xyz") <= set(vertex_table), "it has no vertices with the properties x, y and z")
    vertices = np.column_stack([vertex_table[axis] for axis in "xyz"])
    face_table = tables.get("face", {})
    names = [name for name in INDEX_PROPERTY_NAMES if name in face_table] or list(face_table)
    require(len(names) <= 1, f"its faces have the properties {names}; expected vertex_indices")
    return vertices, face_table[names[0]] if names else []


def _parse_header(header: str) -> tuple[list[Element], bool]:
    """Return the elements that `header` declares, and whether their data is text."""
    format_match = re.search(rf"[\r\n]format\s+({'|'.join(BYTE_ORDERS)})\s", header)
    if format_match is None:
        raise VpegError(f"its header has no format; expected one of {', '.join(BYTE_ORDERS)}")
    is_text = format_match[1] == "ascii"

    def to_dtype(name: str) -> np.dtype:
        code = "f8" if is_text else TYPE_CODES.get(name, name)
        return np.dtype(code).newbyteorder(BYTE_ORDERS[format_match[1]])  # type: ignore[arg-type]

    elements: list[Element] = []
    for line in header.splitlines():
        match line.split():
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name, int(count), []))
            case ["property", "list", length_type, value_type, name] if elements:
                column = Property(name, to_dtype(value_type), to_dtype(length_type))
                elements[-1].properties.append(column)
            case ["property", value_type, name] if elements:
                elements[-1].properties.append(Property(name, to_dtype(value_type), None))
            case ["element" | "property", *_]:
                raise VpegError(f"its header line '{line[:80]}' is invalid")
    return elements, is_text


def _read_element(body: bytes, offset: int, element: Element) -> tuple[dict[str, Any], int]:
    """Return the columns of `element`, which starts at `offset`, and the offset of its end."""
    if not element.row_count or not element.properties:
        return {}, offset
    # Usually every row has the list lengths of the first, so one structured array holds them all.
    first_row, _ = _read_row(body, offset, element)
    fields: list[Any] = []
    lengths = {}
    for column, values in zip(element.properties, first_row, strict=True):
        if column.length_type is not None:
            lengths[f"{column.name} length"] = len(values)
            fields.append((f"{column.name} length", column.length_type))
        fields.append((column.name, column.value_type, np.shape(values)))
    row_type = np.dtype(fields)
    end = offset + element.row_count * row_type.itemsize
    if end <= len(body):
        table = np.frombuffer(body, row_type, count=element.row_count, offset=offset)
        if all((table[name] == length).all() for name, length in lengths.items()):
            return {column.name: table[column.name] for column in element.properties}, end
    if not lengths:
        raise _build_truncation_error(element)
    rows = []
    for _ in range(element.row_count):
        row, offset = _read_row(body, offset, element)
        rows.append(row)
    names = [column.name for column in element.properties]
    return dict(zip(names, zip(*rows, strict=True), strict=True)), offset


def _read_row(body: bytes, offset: int, element: Element) -> tuple[list[Any], int]:
    """Return the values of the row of `element` at `offset`, and the offset of its end."""

    def read_values(dtype: np.dtype, count: int) -> np.ndarray:
        nonlocal offset
        start = offset
        offset += count * dtype.itemsize
        if not start <= offset <= len(body):
            raise _build_truncation_error(element)
        return np.frombuffer(body, dtype, count=count, offset=start)

    row = []
    for column in element.properties:
        if column.length_type is None:
            row.append(read_values(column.value_type, 1)[0])
        else:
            row.append(read_values(column.value_type, int(read_values(column.length_type, 1)[0])))
    return row, offset


def _build_truncation_error(element: Element) -> VpegError:
    return VpegError(
        f"it is truncated: its header specifies {element.row_count} '{element.name}' rows"
    )
