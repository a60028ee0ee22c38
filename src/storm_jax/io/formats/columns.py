"""Read selected columns of a large table with pyarrow, and validate their values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from _storm_common.errors import InputError, format_values
from _storm_common.tables import Header, find_column_index, is_blank_row, read_header

_MISSING_NUMBERS = ["", "NA", "NaN", "nan", "N/A", "#N/A"]
_BLOCK_BYTE_COUNT = 1 << 24


def find_header_name(header: Header, names: Iterable[str]) -> str | None:
    """Return the first of `names` that is in the header, preferring an exact match of case."""
    for name in names:
        if name in header.names:
            return name
        if (index := find_column_index(header.names, [name])) is not None:
            return header.names[index]
    return None


def read_columns(path: Path, text: Sequence[str], numbers: Sequence[str]) -> pd.DataFrame:
    """Read the columns `text` as categoricals and `numbers` as float32, under those names."""
    header = read_header(path)
    names = header.get_field_names()
    name_by_index = {}
    for name in (*text, *numbers):
        spelling = find_header_name(header, [name])
        if spelling is None or names.count(spelling) > 1:
            raise InputError(
                f"Expected one column {name!r} in {path}; its columns are "
                f"{format_values(header.names, 24)}."
            )
        name_by_index[names.index(spelling)] = name
    return read_fields_by_index(path, header, name_by_index, text_count=len(text))


def read_fields_by_index(
    path: Path, header: Header, name_by_index: Mapping[int, str], text_count: int
) -> pd.DataFrame:
    """Like `read_columns`. The first `text_count` entries of `name_by_index` are text."""
    import pyarrow as pa
    from pyarrow import csv

    field_names = header.get_field_names()
    types = {
        str(index): pa.dictionary(pa.int32(), pa.string()) if rank < text_count else pa.float32()
        for rank, index in enumerate(name_by_index)
    }
    read_options = csv.ReadOptions(
        use_threads=False,  # Only the serial reader reports row numbers.
        block_size=_BLOCK_BYTE_COUNT,
        skip_rows=header.line_number,
        column_names=list(map(str, range(len(field_names)))),
    )
    parse_options = csv.ParseOptions(
        delimiter=header.separator, invalid_row_handler=_skip_blank_row
    )
    convert_options = csv.ConvertOptions(
        column_types=types, include_columns=list(types), null_values=_MISSING_NUMBERS
    )
    if not header.first_row:
        raise InputError(f"Expected rows below the header of {path}; there are none.")
    try:
        with pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None) as stream:
            table = csv.read_csv(stream, read_options, parse_options, convert_options)
    except (pa.ArrowInvalid, OSError) as error:
        cause = re.sub(
            r"CSV column #(\d+)", lambda match: f"column {field_names[int(match[1])]!r}", str(error)
        )
        raise InputError(
            f"Expected a complete table in {path}, with a point for decimals. {cause}"
        ) from error
    frame = table.to_pandas(split_blocks=True, self_destruct=True)
    for column in frame.columns[:text_count]:
        frame[column] = _trim_categories(frame[column])
    frame.columns = list(name_by_index.values())
    frame.index += header.line_number + 1
    is_blank = frame.iloc[:, 0] == ""
    if is_blank.any():  # A spreadsheet saves an empty row as separators.
        frame = frame[~(is_blank & frame.iloc[:, text_count:].isna().all(axis=1))]
    return frame


def require_rows(
    table: pd.DataFrame, column: str, is_valid: Bool[Any, " rows"], expected: str, path: Path
) -> None:
    """Report the first row of a table from `read_columns` in which `is_valid` is False."""
    if not np.all(is_valid):
        row = int(np.argmin(is_valid))
        value = table[column].iloc[row]
        text = "no value" if pd.isna(value) or value == "" else str(value).removesuffix(".0")
        raise InputError(
            f"Expected {expected} in column {column!r} of {path}; row {table.index[row]} has "
            f"{text}."
        )


def require_counts(table: pd.DataFrame, columns: Iterable[str], path: Path) -> None:
    for column in columns:
        values = table[column].to_numpy()
        is_count = (values >= 0) & (values < np.inf) & (values == np.floor(values))
        require_rows(table, column, is_count, "a non-negative integer", path)


def require_names(table: pd.DataFrame, columns: Iterable[str], path: Path) -> None:
    for column in columns:
        require_rows(table, column, table[column] != "", "a name", path)


def _skip_blank_row(row: Any) -> str:
    return "skip" if is_blank_row(row.text) else "error"


def _trim_categories(column: pd.Series) -> pd.Categorical:
    codes, categories = pd.factorize(column.cat.categories.str.strip(' "').astype(object))
    return pd.Categorical.from_codes(codes.astype(np.int32)[column.cat.codes], categories)
