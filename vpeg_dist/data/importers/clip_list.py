"""Reading of CSV files that list users' clips."""

import os
import re
import unicodedata
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from vpeg_dist.data.importers.delimited_text import (
    DelimitedTable,
    Row,
    TableSchema,
    open_table,
    to_column_name,
)
from vpeg_dist.utils.errors import require

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_LIST_BYTES = 1 << 30
LIST_SCHEMA = TableSchema(
    required=("path", "class"),
    optional=("split", "group"),
    aliases={"file": "path", "filename": "path", "file_name": "path", "label": "class"},
)
SPLIT_VALUE_PATTERN = re.compile(r"(train|test)(ing)?|val(id|idation)?", re.IGNORECASE)
SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL)!)")


class ListedClip(NamedTuple):
    """One row of a clip list. Its text is as written, without surrounding whitespace."""

    line: int
    path: Path  # An existing file or directory.
    name: str  # The path cell, with forward slashes.
    label: str
    split_name: str  # Possibly empty.
    group: str  # Possibly empty.


def read_clip_list(path: Path) -> list[ListedClip]:
    """Read the clips that the file at `path` lists. Their paths are relative to its directory."""
    require(
        path.suffix.lower() in LIST_SUFFIXES, f"source: {path} is not a directory or a CSV file."
    )
    require(path.stat().st_size <= MAX_LIST_BYTES, f"source: {path} exceeds the limit of 1 GiB.")
    table = open_table(path, LIST_SCHEMA)
    for row in table.preamble:
        name = _get_cell(row, table.column_indices["path"])
        require(
            not name or not os.path.exists(_resolve_clip_path(path, name)),
            f"{path}, line {row.line}: {name} is listed above the header, which is on line "
            f"{table.header_line}. Move the header to the top.",
        )
    rows = list(table.iterate_rows())
    _validate_unused_columns(table, rows)
    clips = [_parse_row(table, row) for row in rows]
    line_by_path: dict[Path, int] = {}
    for clip in clips:
        first_line = line_by_path.setdefault(clip.path.resolve(), clip.line)
        require(
            first_line == clip.line,
            f"{path}, line {clip.line}: {clip.path} is already listed on line {first_line}.",
        )
    _validate_spellings(path, "class", {clip.line: clip.label for clip in clips})
    _validate_spellings(path, "group", {clip.line: clip.group for clip in clips})
    return clips


def _get_cell(row: Row, index: int) -> str:
    """Return the cell of `row` at `index`. Trailing empty cells may be omitted."""
    cell = row.cells[index] if index < len(row.cells) else ""
    # Exports write ="007" so that a spreadsheet keeps the leading zeros.
    return re.sub(r'^="([^"]*)"$', r"\1", cell)


def _resolve_clip_path(list_path: Path, name: str) -> Path:
    return list_path.parent / os.path.expanduser(name.replace("\\", "/"))


def _parse_row(table: DelimitedTable, row: Row) -> ListedClip:
    location = f"{table.path}, line {row.line}"
    cells = {column: _get_cell(row, index) for column, index in table.column_indices.items()}
    for column in LIST_SCHEMA.required:
        require(cells[column], f"{location}: the {column} column is empty.")
    for column, cell in cells.items():
        require(
            not SPREADSHEET_ERROR_PATTERN.fullmatch(cell),
            f"{location}: the {column} column contains the spreadsheet error {cell}.",
        )
    clip_path = _resolve_clip_path(table.path, cells["path"])
    require(os.path.exists(clip_path), f"{location}: {clip_path} does not exist.")
    return ListedClip(
        line=row.line,
        path=clip_path,
        name=cells["path"].replace("\\", "/"),
        label=cells["class"],
        split_name=cells.get("split", ""),
        group=cells.get("group", ""),
    )


def _validate_spellings(path: Path, column: str, cell_by_line: dict[int, str]) -> None:
    """Reject two cells of `column` that differ only in case, width, spacing or a final period.

    Single characters are exempt: "A" and "a" are distinct classes of handwriting.
    """
    first_occurrences: dict[str, tuple[int, str]] = {}
    for line, cell in cell_by_line.items():
        spelling = unicodedata.normalize("NFC", cell)
        key = " ".join(unicodedata.normalize("NFKC", cell).casefold().rstrip(".").split())
        first_line, first_spelling = first_occurrences.setdefault(key, (line, spelling))
        require(
            spelling == first_spelling or len(key) <= 1,
            f"{path}, line {line}: the {column} {spelling!r} is nearly identical to "
            f"{first_spelling!r} on line {first_line}. Use one spelling, or distinct names.",
        )


def _validate_unused_columns(table: DelimitedTable, rows: list[Row]) -> None:
    """Reject a split or group column under another name: ignoring it would leak test clips."""
    absent_columns = [name for name in LIST_SCHEMA.optional if name not in table.column_indices]
    for index, header_cell in enumerate(table.header):
        if index in table.column_indices.values():
            continue
        matches = get_close_matches(to_column_name(header_cell), absent_columns, cutoff=0.75)
        values = {_get_cell(row, index) for row in rows} - {""}
        if "split" in absent_columns and all(map(SPLIT_VALUE_PATTERN.fullmatch, values)):
            matches = ["split"]
        column = matches[0] if matches else ""
        require(
            not (column and values),
            f"{table.path}: column {index + 1}, '{header_cell}', appears to specify each clip's "
            f"{column}. Rename it to {column}, or add an empty {column} column to ignore it.",
        )
