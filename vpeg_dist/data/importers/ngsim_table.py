"""Reading and validation of NGSIM tables, from delimited text or Parquet."""

import re
from itertools import batched
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from vpeg_dist.data.importers.delimited_text import TableSchema, open_table
from vpeg_dist.utils.errors import VpegError, require

# The columns of the published text files, which have no header: the freeways', then the streets'.
TEXT_FILE_COLUMNS = [
    *("vehicle_id", "frame_id", "total_frames", "global_time", "local_x", "local_y"),
    *("global_x", "global_y", "v_length", "v_width", "v_class", "v_vel", "v_acc"),
    *("lane_id", "preceding", "following", "space_headway", "time_headway"),
]
STREET_FILE_COLUMNS = [
    *TEXT_FILE_COLUMNS[:14],
    *("o_zone", "d_zone", "int_id", "section_id", "direction", "movement"),
    *TEXT_FILE_COLUMNS[14:],
]
ID_COLUMNS = ("vehicle_id", "frame_id", "lane_id", "preceding")
NGSIM_SCHEMA = TableSchema(
    required=(*ID_COLUMNS, "local_x", "local_y"),
    optional=("global_time", "location", "direction", "pair_id", "preceding_local_y"),
    aliases={"preceeding": "preceding"},
    headerless_layouts=(TEXT_FILE_COLUMNS, STREET_FILE_COLUMNS),
)
TEXT_DTYPE = "string[pyarrow]"
CHUNK_ROW_COUNT = 10_000
MAX_MAGNITUDE = 1e15  # Integers up to this are exact in float64.


def read_ngsim_table(path: Path) -> pd.DataFrame:
    """Read the columns of `NGSIM_SCHEMA` from `path`, in the file's units.

    The index holds the line numbers, or a Parquet file's row numbers. `location` and `pair_id` are
    non-empty text, `direction` may be NaN, and the other columns are finite floats.
    """
    table = _read_parquet(path) if path.suffix.lower() == ".parquet" else _read_text(path)
    require(len(table), f"{path} has no rows of data.")
    # An empty optional column specifies nothing.
    for column in ("location", "pair_id"):
        if column in table:
            table[column] = _to_text(table[column])
            if (table[column] == "").all():
                del table[column]
            else:
                validate_rows(path, table[column], table[column] != "", "expected a name")
    layout_column = "preceding_local_y" if "pair_id" in table else "global_time"
    require(layout_column in table, f"{path} is missing the column {layout_column}.")
    decimal_mark = _find_decimal_mark(path, table)
    for column in [*NGSIM_SCHEMA.required, layout_column]:
        numbers = _parse_numbers(table[column], decimal_mark)
        is_valid = numbers.abs() < MAX_MAGNITUDE
        expectation = f"expected a finite number with the decimal mark '{decimal_mark}'"
        validate_rows(path, table[column], is_valid, expectation)
        if column in ID_COLUMNS:
            validate_rows(path, table[column], numbers % 1 == 0, "expected an integer")
        table[column] = numbers
    has_direction = "direction" in table
    table["direction"] = (
        _parse_numbers(table["direction"], decimal_mark) if has_direction else np.nan
    )
    return table


def validate_rows(path: Path, column: pd.Series, is_valid: pd.Series, expectation: str) -> None:
    """Raise a `VpegError` that names the first cell of `column` for which `is_valid` is false."""
    invalid_cells = column[~is_valid]
    if len(invalid_cells):
        number = invalid_cells.index.min()
        raise VpegError(
            f"{path}, {column.index.name} {number}: {column.name} is '{column[number]}'; "
            f"{expectation}."
        )


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise VpegError(f"{path} cannot be read as an NGSIM table: {error}") from None
    column_indices = NGSIM_SCHEMA.resolve_columns(path, [str(name) for name in table.columns])
    table = table.iloc[:, list(column_indices.values())].set_axis(list(column_indices), axis=1)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row")).dropna(how="all")


def _read_text(path: Path) -> pd.DataFrame:
    """Read the cells of `path` as text, in chunks: the published table has 11 million rows."""
    table = open_table(path, NGSIM_SCHEMA)
    column_count = max(index for index, name in enumerate(table.header) if name) + 1
    for row in table.preamble:
        require(
            sum(cell.isdigit() for cell in row.cells) < len(ID_COLUMNS),
            f"{path}, line {row.line}: a row of data is above the header, which is on line "
            f"{table.header_line}. Move the header to the top.",
        )
    select_cells = itemgetter(*table.column_indices.values())
    chunks = []
    for rows in batched(table.iterate_rows(), CHUNK_ROW_COUNT, strict=False):
        for row in rows:
            # An omitted cell shifts the following ones into the wrong columns.
            if len(row.cells) < column_count:
                raise VpegError(
                    f"{path}, line {row.line}: the row has {len(row.cells)} cells, but the table "
                    f"has {column_count} columns."
                )
        chunks.append(
            pd.DataFrame(
                data=[select_cells(row.cells) for row in rows],
                index=pd.Index([row.line for row in rows], name="line"),
                columns=list(table.column_indices),
                dtype=TEXT_DTYPE,
            )
        )
    return pd.concat(chunks) if chunks else pd.DataFrame()


def _to_text(column: pd.Series) -> pd.Series:
    """Convert `column` to stripped text, in which missing values are empty."""
    return column.astype(TEXT_DTYPE).fillna("").str.strip()


def _find_decimal_mark(path: Path, table: pd.DataFrame) -> str:
    """Return the decimal mark of `table`, which is "." or ",".

    No road is 1,000 ft wide, so a mark in `local_x` is never a thousands separator.
    """
    lateral_text = _to_text(table["local_x"])
    has_comma = lateral_text.str.contains(",", regex=False)
    if lateral_text.str.contains(".", regex=False).any():
        validate_rows(path, lateral_text, ~has_comma, "other rows have a decimal point")
        return "."
    if has_comma.any():
        return ","
    longitudinal_text = _to_text(table["local_y"])
    if not longitudinal_text.str.contains(".", regex=False).any():
        validate_rows(
            path=path,
            column=longitudinal_text,
            is_valid=~longitudinal_text.str.contains(",", regex=False),
            expectation="the comma may be a decimal mark or a thousands separator. Save the "
            "table with decimal points and no thousands separators",
        )
    return "."


def _parse_numbers(column: pd.Series, decimal_mark: str) -> pd.Series:
    """Convert `column` to floats, with NaN for cells that are not numbers.

    A thousands separator is accepted only between groups of three digits.
    """
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float)
    text = _to_text(column).str.replace("\u2212", "-", regex=False)
    separator = "[" + ("," if decimal_mark == "." else ".") + " '\u2019\u00a0\u202f]"
    mark = re.escape(decimal_mark)
    integer_part = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+)"
    pattern = f"[-+]?(?:{integer_part}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    text = text.where(text.str.fullmatch(pattern), "nan")
    text = text.str.replace(separator, "", regex=True).str.replace(",", ".", regex=False)
    return text.astype("float64[pyarrow]").astype(float)
