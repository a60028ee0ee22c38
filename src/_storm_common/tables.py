"""Read and write text tables, in the dialects that pipelines and spreadsheets produce."""

import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from _storm_common.errors import InputError
from _storm_common.paths import PathLike, validate_path

_SEPARATORS = "\t;,"
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_LEADING_QUOTED_FIELD = re.compile(r'^("[^"]*")+')
_UNCLOSED_FIELD = re.compile(r'(^|[\t;,])"[^"\t;,][^"]*\Z')
_MAX_PREAMBLE_LINE_COUNT = 1000
_CHUNK_FIELD_COUNT = 10_000_000


class Header(NamedTuple):
    names: list[str]
    separator: str
    line_number: int
    """Counted from 1. Comments, a title and blank lines can precede the header."""
    first_row: list[str]
    """The fields of the row below the header, or none if there is no such row."""

    def get_field_names(self) -> list[str]:
        """Return a name for each field of a row. R writes no name for its column of row names."""
        has_row_names = any(self.first_row[len(self.names) :])
        names = ["", *self.names] if has_row_names else self.names
        return names + [""] * (len(self.first_row) - len(names))


def read_header(path: PathLike) -> Header:
    """Find the header of a table, without reading its body."""
    with closing(iterate_lines(path)) as numbered_lines:
        lines: list[tuple[int, str]] = []
        for line_number, line in islice(numbered_lines, _MAX_PREAMBLE_LINE_COUNT):
            lines.append((line_number, line))
            if _has_several_fields(line) and not _is_comment(line):
                if len(lines) > 1 and _is_commented_header(lines[-2][1], line):
                    lines = [(lines[-2][0], lines[-2][1].replace("#", "", 1)), lines[-1]]
                else:
                    lines = lines[-1:]
                break
        remaining = chain(lines, numbered_lines)
        line_number, line = _read_record(remaining)
        first_line = _read_record(remaining)[1]
    separator = _detect_separator(line)
    names = _drop_trailing_blanks(next(_parse_rows([line], separator, path)))
    first_row = next(_parse_rows([first_line], separator, path), [])
    return Header(names, separator, line_number, first_row)


def read_header_and_rows(path: PathLike) -> tuple[list[str], Iterator[list[str]]]:
    """Read the column names, and each row's fields. Short rows are padded with empty fields."""
    header = read_header(path)
    lines = [line for number, line in iterate_lines(path) if number > header.line_number]
    return header.names, _parse_rows(lines, header.separator, path, len(header.names))


def read_table(path: PathLike) -> pd.DataFrame:
    """Read a table with a header. Every value stays text, so a gene named NA is not missing."""
    names, rows = read_header_and_rows(path)
    width, values = len(names), []
    for row_number, row in enumerate(rows, start=2):
        if any(row[width:]):
            raise InputError(
                f"Expected {width} fields in each row of {path}, as in its first row, which must "
                f"be the header; row {row_number} (starting {row[0]!r}) has more."
            )
        values.append(row[:width])
    return pd.DataFrame(np.array(values, dtype=object).reshape(-1, width), columns=names)


def read_fields(path: PathLike) -> list[list[str]]:
    """Read the rows of a file that has no header and no fixed width, skipping leading comments.

    Between tabs a quote is ordinary text, as in the description of a gene set.
    """
    lines = list(dropwhile(_is_comment, read_lines(path)))
    if not lines:
        raise InputError(f"Expected a table in {path}; the file has only comments.")
    separator = _detect_separator(lines[0])
    if separator == "\t":
        return [[field.strip().strip('"') for field in line.split("\t")] for line in lines]
    return list(map(_drop_trailing_blanks, _parse_rows(lines, separator, path)))


def read_lines(path: PathLike) -> list[str]:
    return [line for _, line in iterate_lines(path)]


def iterate_lines(path: PathLike) -> Generator[tuple[int, str], None, None]:
    """Yield line numbers and lines, skipping lines that contain only separators."""
    is_empty = True
    with open_text(path) as file:
        for line_number, line in enumerate(file, start=1):
            if not is_blank_row(line):
                is_empty = False
                yield line_number, line.rstrip("\n")
    if is_empty:
        raise InputError(f"Expected a table in {path}; the file is empty.")


@contextmanager
def open_text(path: PathLike) -> Iterator[IO[str]]:
    """Open a UTF-8 file, which may be gzipped. Decoding errors become InputErrors."""
    path = validate_path(path)
    if path.is_dir():
        raise InputError(f"Expected a text table at {path}; it is a directory.")
    open_file = gzip.open if path.suffix.lower() == ".gz" else Path.open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"Expected UTF-8 text in {path}; save it as that. ({error})") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Expected a complete text file at {path}: {error}.") from error


def is_blank_row(line: str) -> bool:
    return not line.strip(_SEPARATORS + ' "\r\n')


def find_column(table: pd.DataFrame, names: Iterable[str]) -> pd.Series | None:
    """Find the column with the first of `names` that occurs, ignoring case and punctuation."""
    index = find_column_index(table.columns, names)
    return None if index is None else table.iloc[:, index]


def find_column_index(header: Iterable[object], names: Iterable[str]) -> int | None:
    keys = [normalize_name(name) for name in header]
    return next((keys.index(key) for key in map(normalize_name, names) if key in keys), None)


def normalize_name(name: object) -> str:
    """Reduce a column name to its letters and digits, in lower case."""
    return "".join(filter(str.isalnum, str(name).lower()))


def parse_numbers(table: pd.DataFrame, path: PathLike) -> Float[np.ndarray, "rows columns"]:
    """Convert a text table to floats. The error names the first value that is not a number."""
    try:
        return table.to_numpy(dtype=object).astype(float)
    except ValueError:
        is_invalid = table.apply(pd.to_numeric, errors="coerce").isna() & table.notna()
        row, column = np.argwhere(is_invalid.to_numpy())[0]
        raise InputError(
            f"Expected a number, with a point for decimals, in column {table.columns[column]!r} "
            f"of {path}; row {row + 2} has {table.iat[row, column]!r}."
        ) from None


def write_csv(table: pd.DataFrame, path: PathLike) -> None:
    """Write the columns without the index, escaping text that a spreadsheet would evaluate."""
    text = table.select_dtypes(exclude=["number", "bool"]).astype(object).map(_escape_formula)
    escaped = table.assign(**{name: text[name].to_numpy() for name in text})
    escaped.rename(columns=_escape_formula).to_csv(path, index=False)


def _parse_rows(
    lines: Sequence[str], separator: str, path: PathLike, min_width: int = 1
) -> Iterator[list[str]]:
    """Yield each row's trimmed fields, padded to a common width."""
    width = max(min_width, max((line.count(separator) + 1 for line in lines), default=1))
    # pandas takes the width from the header, and refuses longer rows.
    numbered_header = separator.join(map(str, range(width)))
    try:
        with pd.read_csv(
            io.BytesIO("\n".join([numbered_header, *lines]).encode()),
            sep=separator,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            chunksize=max(1, _CHUNK_FIELD_COUNT // width),
        ) as chunks:
            for chunk in chunks:
                yield from ([field.strip() for field in row] for row in chunk.to_numpy())
    except pd.errors.ParserError as error:
        raise InputError(f"Expected a table in {path}, but reading failed: {error}") from error


def _read_record(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    """Read the next line, joined with those that continue a quoted field, and its last number."""
    line_number, line = next(lines, (0, ""))
    while _UNCLOSED_FIELD.search(line) and (continuation := next(lines, None)):
        line_number, line = continuation[0], f"{line}\n{continuation[1]}"
    return line_number, line


def _drop_trailing_blanks(fields: list[str]) -> list[str]:
    while len(fields) > 1 and not fields[-1]:
        fields.pop()
    return fields


def _detect_separator(line: str) -> str:
    return "\t" if "\t" in line else max(_SEPARATORS, key=line.count)


def _is_comment(line: str) -> bool:
    return line.lstrip(' "').startswith("#")


def _has_several_fields(line: str) -> bool:
    """A title has one field, which a spreadsheet may quote and pad with empty fields."""
    unquoted = _LEADING_QUOTED_FIELD.sub("", line)
    return not is_blank_row(unquoted.partition(_detect_separator(unquoted))[2])


def _is_commented_header(line: str, first_row: str) -> bool:
    """Whether `line` has the width of `first_row`. In prose, a space follows each comma."""
    separator = _detect_separator(first_row)
    same_width = line.count(separator) == first_row.count(separator)
    return same_width and _has_several_fields(line) and f"{separator} " not in line


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
