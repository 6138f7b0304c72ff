"""Parses CSV files, zipped or not, with the delimiters and number formats of spreadsheets."""

import csv
import io
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from kp_tf.errors import UserError
from kp_tf.files import open_archive
from kp_tf.formats.parsing import LabelErrors, decode_text

MAX_HEADER_LINE, HEADER_BYTES = 20, 2**18
MISSING_VALUES = {"", "?", "-", "na", "nan", "n/a", "#n/a", "null", "none"}
# Replaces an empty name of the first column, which is how pandas writes its index.
UNNAMED_COLUMN = "(first column)"
# A coordinate from 1,000 to 19,999 with the thousands separator {}.
THOUSANDS = r"[-+]?(?:[1-9]|1\d)\{}\d\d\d"
# A camel case name with a point's or a box's field, such as `leftEyeX`, `xNose` or `roiWidth`.
CAMEL_CASE_COLUMN = re.compile(
    r".*[a-z](X|Y|W|H|Width|Height|Left|Top|Right|Bottom|V|Vis|Visible|Visibility)|[xy][A-Z][a-z].*"
)


class HeaderRule(NamedTuple):
    """A predicate on a row's lowercase cells that identifies the header, and its description."""

    matches: Callable[[Sequence[str]], bool]
    description: str


@dataclass(frozen=True)
class Table:
    """Each column's text, with "" for missing values, and each row's location for errors.

    `titles` has the header's own spelling of each column name.
    """

    columns: dict[str, list[str]]
    locations: list[str]
    titles: dict[str, str] = field(default_factory=dict)

    def parse_numbers(self, names: Sequence[str], row_count: int | None = None) -> np.ndarray:
        """Returns (rows, len(names)) floats, NaN where missing, for the first `row_count` rows."""
        cells = np.array([self.columns[name][:row_count] for name in names], object)
        cells = cells.reshape(len(names), len(self.locations[:row_count])).T
        valid_mask = cells != ""
        (rows, columns), texts = valid_mask.nonzero(), cells[valid_mask].tolist()

        def describe_cell(index: int) -> str:
            location, name = self.locations[rows[index]], names[columns[index]]
            return f"{location}: {name} is '{texts[index][:40]}'"

        values = np.array(list(map(_parse_number, _normalize_separators(texts, describe_cell))))
        invalid = np.flatnonzero(~np.isfinite(values))
        if invalid.size:
            first_per_row = invalid[np.unique(rows[invalid], return_index=True)[1]]
            raise LabelErrors(UserError(f"{describe_cell(i)}, not a number") for i in first_per_row)
        numbers = np.full(cells.shape, np.nan)
        numbers[valid_mask] = values
        return numbers


def read_table(file: Path, rule: HeaderRule, names: Sequence[str] = ()) -> Table:
    """Reads the columns `names`, ignoring case, or else all columns under lowercase names."""
    with open_csv(file) as stream:
        header_line, delimiter, header, titles = _find_header(stream, rule, file)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        rows = {
            f"{file}, line {header_line + reader.line_num}": row
            for row in reader
            if any(map(str.strip, row))
        }
    indices = {}
    for name in names or filter(None, header):
        if (count := header.count(name.lower())) != 1:
            problem = "duplicate" if count else "missing"
            raise UserError(f"{file}, line {header_line}: {problem} column '{name}'")
        indices[name] = header.index(name.lower())
    table = create_table(file, rows, indices, len(header))
    return replace(table, titles=dict(zip(header, titles, strict=True)))


def create_table(
    file: Path, rows: dict[str, list[str]], indices: dict[str, int], column_count: int
) -> Table:
    """Returns the columns at `indices` of `rows`, whose keys are their locations."""
    if not rows:
        raise UserError(f"{file}: has no rows after its header")
    last_index = max(indices.values())
    errors = [
        UserError(f"{location}: has {len(row)} cells, but the header has {column_count}")
        for location, row in rows.items()
        if len(row) <= last_index or any(map(str.strip, row[column_count:]))
    ]
    if errors:
        raise LabelErrors(errors)
    columns = {name: [_clean_cell(row[i]) for row in rows.values()] for name, i in indices.items()}
    return Table(columns, list(rows))


def read_columns(file: Path, names: Sequence[str]) -> Table:
    """Reads the columns `names`. The header is the first multi-column row with the last name."""

    def is_header(cells: Sequence[str]) -> bool:
        return names[-1].lower() in cells and len(set(cells) - {""}) > 1

    return read_table(file, HeaderRule(is_header, f"a column '{names[-1]}'"), names)


def read_header(file: Path, rule: HeaderRule) -> list[str]:
    """Returns the lowercase column names."""
    with open_csv(file, HEADER_BYTES) as stream:
        return _find_header(stream, rule, file)[2]


@contextmanager
def open_csv(file: Path, max_bytes: int = -1) -> Iterator[IO[str]]:
    """Opens a CSV file, or the only one in a zip archive, as text."""
    try:
        # Buffered as UTF-8, because StringIO uses four bytes per character.
        buffer = io.BytesIO(decode_text(_read_bytes(file, max_bytes)).encode())
        yield io.TextIOWrapper(buffer, encoding="utf-8")
    except (ValueError, zipfile.BadZipFile, zlib.error, csv.Error) as error:
        raise UserError(f"{file}: invalid CSV ({error})") from error


def _read_bytes(file: Path, max_bytes: int) -> bytes:
    if file.suffix.lower() != ".zip":
        with file.open("rb") as stream:
            return stream.read(max_bytes)
    with open_archive(file) as archive:
        names = list(filter(re.compile(r"(?i)(^|/)[^./][^/]*\.csv$").search, archive.namelist()))
        if len(names) != 1:
            raise UserError(f"{file}: has {len(names)} CSV files; unzip it and pass the directory")
        with archive.open(names[0]) as member:
            return member.read(max_bytes)


def _find_header(
    stream: IO[str], rule: HeaderRule, file: Path
) -> tuple[int, str, list[str], list[str]]:
    """Consumes `stream` through the header. Returns its line, delimiter, names and titles."""
    for number, line in enumerate(islice(stream, MAX_HEADER_LINE), 1):
        for delimiter in ",;\t|":
            titles = [cell.strip().strip('"') for cell in line.split(delimiter)]
            names = list(map(_normalize_title, titles))
            if rule.matches(names):
                return number, delimiter, [names[0] or UNNAMED_COLUMN, *names[1:]], titles
    raise UserError(f"{file}: found no header with {rule.description}")


def _normalize_title(title: str) -> str:
    if CAMEL_CASE_COLUMN.fullmatch(title):
        title = re.sub("(?<=[a-z])(?=[A-Z])", "_", title)
    return "_".join(title.lower().split())


def _clean_cell(text: str) -> str:
    # The slice avoids lowercasing a cell that contains an entire image.
    return "" if text.strip()[:5].lower() in MISSING_VALUES else text


def _parse_number(text: str) -> float:
    try:
        return math.nan if "_" in text else float(text)
    except ValueError:
        return math.nan


def _normalize_separators(texts: list[str], describe_cell: Callable[[int], str]) -> list[str]:
    """Removes thousands separators, and replaces decimal commas by points."""
    joined, texts = "\n".join(texts), texts.copy()
    decimal_separators: list[str] = []
    ambiguous_separators: list[str] = []
    for separator in (separator for separator in ".," if separator in joined):
        # A number's last separator is decimal, unless it could separate thousands.
        numbers = re.findall(rf"(?m)^.*\{separator}\d*\s*?$", joined)
        thousands = re.compile(THOUSANDS.format(separator))
        is_decimal = any(not thousands.fullmatch(number.strip()) for number in numbers)
        (decimal_separators if is_decimal else ambiguous_separators).append(separator)
    for separator in ambiguous_separators:
        thousands = re.compile(rf"\s*{THOUSANDS.format(separator)}(?!\d)")
        for index in [index for index, text in enumerate(texts) if thousands.match(text)]:
            if not decimal_separators:
                raise UserError(
                    f"{describe_cell(index)}, which could be thousands or a fraction; save it "
                    "without thousands separators, or with another number of decimals"
                )
            texts[index] = texts[index].replace(separator, "", 1)
    return [text.replace(",", ".") for text in texts] if "," in decimal_separators else texts
