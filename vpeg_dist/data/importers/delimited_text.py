"""Reading of delimited text tables, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from vpeg_dist.utils.errors import VpegError, require

WHITESPACE = " "  # As a delimiter, any run of spaces and tabs.
DELIMITERS = (",", ";", "\t", "|", WHITESPACE)
MAX_HEADER_LINE = 1000
# Copied text and concatenated files contain zero-width spaces and byte order marks.
INVISIBLE_CHARACTERS = re.compile("[\u200b\u2060\ufeff]")


class Row(NamedTuple):
    """The stripped cells of a row that starts on the 1-based `line`."""

    line: int
    cells: list[str]


@dataclass(frozen=True, kw_only=True)
class TableSchema:
    """The columns to read from a table, by their lowercase names."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    aliases: dict[str, str]  # An alias counts only if no column has the name that it maps to.
    # The columns of numeric tables without a header, which are identified by their column count.
    headerless_layouts: tuple[Sequence[str], ...] = ()

    def find_missing_columns(self, header: Iterable[str]) -> list[str]:
        """Return the required columns that `header` lacks."""
        names = {self.aliases.get(name, name) for name in map(to_column_name, header)}
        return [column for column in self.required if column not in names]

    def resolve_columns(self, path: Path, header: Sequence[str]) -> dict[str, int]:
        """Return the index of each of the schema's columns in `header`, the header of `path`."""
        missing_columns = ", ".join(self.find_missing_columns(header))
        require(not missing_columns, f"{path} is missing the column {missing_columns}.")
        names = [to_column_name(cell) for cell in header]
        column_indices = {}
        for column in self.required + self.optional:
            indices = [index for index, name in enumerate(names) if name == column] or [
                index for index, name in enumerate(names) if self.aliases.get(name) == column
            ]
            candidates = " and ".join(f"'{header[index]}'" for index in indices)
            require(
                len(indices) <= 1,
                f"{path}: the columns {candidates} each specify {column}. Keep one of them.",
            )
            if indices:
                column_indices[column] = indices[0]
        return column_indices


@dataclass(frozen=True, kw_only=True)
class DelimitedTable:
    """A text table whose header has been located."""

    path: Path
    delimiter: str
    header: list[str]
    header_line: int  # 0 if the file has no header.
    column_indices: dict[str, int]
    preamble: list[Row]  # The rows above the header, such as a title.

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the rows below the header, except empty ones and repetitions of the header.

        A row may have fewer cells than the header. Any additional cells are empty.
        """
        column_count = len(self.header)
        with _open_text(self.path) as file:
            for row, lines in _split_rows(file, self.delimiter, self.path):
                if row.line <= self.header_line or row.cells == self.header:
                    continue
                if len(lines) > 1:
                    self._validate_multiline_row(row, lines)
                if any(row.cells[column_count:]):
                    raise VpegError(
                        f"{self.path}, line {row.line}: the row has {len(row.cells)} cells, but "
                        f"the table has {column_count} columns. Quote any cell that contains "
                        f"{self.delimiter!r}."
                    )
                if any(row.cells):
                    yield row

    def _validate_multiline_row(self, row: Row, lines: list[str]) -> None:
        """Raise `VpegError` if `row` spans `lines` because a stray quote has absorbed rows."""
        message = (
            f"{self.path}, line {row.line}: a quote is not closed on this line, so its cell "
            f"extends to line {row.line + len(lines) - 1}. Close or remove the quote."
        )
        try:
            list(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise VpegError(message) from None
        # Two stray quotes, such as ditto marks, form a valid cell out of complete rows.
        delimiter_counts = [line.count(self.delimiter) for line in lines if line.strip()]
        require(min(delimiter_counts) < len(self.header) - 1, message)
        for index in self.column_indices.values():
            require(len("".join(row.cells[index : index + 1]).splitlines()) <= 1, message)


def to_column_name(cell: str) -> str:
    """Convert the header `cell` to lowercase words joined by underscores."""
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def open_table(path: Path, schema: TableSchema) -> DelimitedTable:
    """Locate the header of the UTF-8 file at `path`.

    The header is the first row with the required columns of `schema`. It determines the delimiter.
    """
    with _open_text(path) as file:
        lines = list(islice(file, MAX_HEADER_LINE))
    missing_columns = list(schema.required)
    for delimiter in DELIMITERS:
        preamble: list[Row] = []
        for row in _split_leading_rows(lines, delimiter, path):
            layout = None if preamble else _find_headerless_layout(row, schema)
            header = layout or row.cells
            missing_from_row = schema.find_missing_columns(header)
            if not missing_from_row:
                return DelimitedTable(
                    path=path,
                    delimiter=delimiter,
                    header=header,
                    header_line=0 if layout else row.line,
                    column_indices=schema.resolve_columns(path, header),
                    preamble=preamble,
                )
            missing_columns = min(missing_columns, missing_from_row, key=len)
            preamble.append(row)
    message = (
        f"{path} is missing the column {', '.join(missing_columns)}: expected a header row with "
        f"the columns {', '.join(schema.required)} in the first {MAX_HEADER_LINE:,} lines"
    )
    if column_counts := " or ".join(str(len(layout)) for layout in schema.headerless_layouts):
        message += f", or no header and {column_counts} numbers per row"
    raise VpegError(f"{message}.")


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as UTF-8, and convert read errors to `VpegError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise VpegError(f"{path} is not a UTF-8 text file. Save it as CSV UTF-8.") from None
    except OSError as error:
        raise VpegError(f"{path} cannot be read: {error.strerror}.") from None


def _split_rows(
    lines: Iterable[str], delimiter: str, path: Path
) -> Iterator[tuple[Row, list[str]]]:
    """Yield each row in the `lines` of `path`, with the lines that it spans."""
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            text = line if line.isascii() else INVISIBLE_CHARACTERS.sub("", line)
            row_lines.append(" ".join(text.split()) if delimiter == WHITESPACE else text)
            yield row_lines[-1]

    line_number = 1
    try:
        for cells in csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=True):
            yield Row(line_number, list(map(str.strip, cells))), row_lines
            line_number += len(row_lines)
            row_lines = []
    except csv.Error as error:
        raise VpegError(
            f"{path}, line {line_number}: {error}. Check for a quote that is not closed."
        ) from None


def _split_leading_rows(lines: list[str], delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the non-empty rows of `lines`, up to any error that a wrong `delimiter` causes."""
    with suppress(VpegError):
        yield from (row for row, _ in _split_rows(lines, delimiter, path) if any(row.cells))


def _find_headerless_layout(row: Row, schema: TableSchema) -> list[str] | None:
    """Return the layout of `schema` that has as many columns as `row` has numbers, if any."""
    cells = [cell for cell in row.cells if cell]
    if not all(re.fullmatch(r"[-+.,\dEe]+|NA|NaN|nan", cell) for cell in cells):
        return None
    layouts = (list(layout) for layout in schema.headerless_layouts if len(layout) == len(cells))
    return next(layouts, None)
