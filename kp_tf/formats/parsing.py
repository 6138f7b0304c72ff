"""Text, JSON and XML parsing for the readers.

A `location` is the prefix of an error message, such as "labels.txt, line 3".
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from pydantic import BaseModel, ValidationError

from kp_tf.errors import InputErrors, UserError, collect_errors, get_error_lines
from kp_tf.formats.records import FaceRecord

HEAD_BYTES = 2**14
# The location and stripped text of a line.
Line = tuple[str, str]
MAX_LISTED_ERRORS = 3
# The parts of a message that differ between errors of one cause: values, numbers and paths.
VARIABLE_TEXT = re.compile(r"\S+ is '.*|'[^']*'|\S*[\d./\\]\S*|[,;(].*")


class LabelErrors(InputErrors):
    """Errors in labels. More than `MAX_LISTED_ERRORS` of one cause are one line with a count."""

    def __init__(self, errors: Iterable[UserError | OSError]) -> None:
        self.details: dict[str, None] = dict.fromkeys(
            line
            for error in errors
            for line in (
                error.details if isinstance(error, LabelErrors) else get_error_lines(error)
            )
        )
        lines_by_cause = defaultdict(list)
        for line in self.details:
            cause = VARIABLE_TEXT.sub("", line.partition(": ")[2])
            lines_by_cause[tuple(cause.split()[:3])].append(line)
        summaries = []
        for lines in lines_by_cause.values():
            if len(lines) > MAX_LISTED_ERRORS:
                others = format_locations([line.partition(": ")[0] for line in lines[1:]])
                lines = [f"{lines[0]} ({len(lines)} errors of this type, also in {others})"]
            summaries += lines
        super().__init__(map(UserError, summaries))


def format_locations(locations: Sequence[str], limit: int = MAX_LISTED_ERRORS) -> str:
    """Lists the first `limit` locations, without directories or repeated file names."""
    parts, previous_file = [], None
    for location in locations[:limit]:
        file, _, position = location.partition(", ")
        repeats_file = file == previous_file and position
        parts.append(position if repeats_file else location.replace(file, Path(file).name, 1))
        previous_file = file
    return ", ".join(parts) + (", ..." if len(locations) > limit else "")


def decode_text(content: bytes) -> str:
    """Decodes by the byte-order mark, or else with the first encoding that succeeds."""
    if not content:
        return ""
    from bs4 import UnicodeDammit  # Slow to import, and prediction rarely needs it.

    encodings = ["utf-8", "windows-1252", "latin-1"]
    return UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""


def read_text(file: Path) -> str:
    return decode_text(file.read_bytes())


def read_head(file: Path, max_bytes: int = HEAD_BYTES) -> str:
    """Returns the start of a file with normalized newlines, for format detection."""
    with file.open("rb") as stream:
        return "\n".join([*decode_text(stream.read(max_bytes)).splitlines(), ""])


def read_lines(file: Path) -> list[Line]:
    """Returns the non-blank lines."""
    lines = enumerate(map(str.strip, read_text(file).splitlines()), 1)
    return [(f"{file}, line {number}", text) for number, text in lines if text]


def read_xml(file: Path) -> Element:
    from defusedxml import ElementTree  # Not part of the prediction-only install.

    try:
        return ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file}: invalid XML ({error})") from error


def parse_json[Schema: BaseModel](
    text: str, schema: type[Schema], format_name: str, location: object
) -> Schema:
    try:
        return schema.model_validate_json(text)
    except ValidationError as error:
        raise convert_validation_error(error, format_name, location) from None


def convert_validation_error(
    error: ValidationError, format_name: str, location: object
) -> UserError:
    """Returns a one-line error with the key path and message of the first violation."""
    first = error.errors()[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"][:3])
    location = f"{location}, {path.removeprefix('.')}" if path else location
    return UserError(f"{location}: invalid {format_name} ({first['msg']})")


def parse_point(location: str, fields: Sequence[str]) -> tuple[float, float]:
    try:
        x, y = map(float, fields)
    except ValueError:
        raise UserError(f"{location}: expected x and y, found '{' '.join(fields)[:40]}'") from None
    if math.isinf(x) or math.isinf(y):
        raise UserError(f"{location}: coordinates must be finite")
    return x, y


def parse_points(location: str, fields: Sequence[str]) -> np.ndarray:
    """Parses alternating x and y fields into (points, 2)."""
    return np.array([parse_point(location, fields[i : i + 2]) for i in range(0, len(fields), 2)])


def check_point_count(file: Path, count: int, expected_count: int) -> None:
    if count != expected_count or not count:
        raise UserError(f"{file}: has {count} points, but its header declares {expected_count}")


def map_entries[Result](
    function: Callable[..., Result], entries: Iterable[Sequence[Any]]
) -> list[Result]:
    """Returns `function(*entry)` for each entry. Raises all errors together, as `LabelErrors`."""
    results = []
    errors: list[UserError | OSError] = []
    for entry in entries:
        with collect_errors(errors):
            results.append(function(*entry))
    if errors:
        raise LabelErrors(errors)
    return results


def parse_faces(
    parse_face: Callable[..., FaceRecord], entries: Iterable[Sequence[Any]]
) -> list[FaceRecord]:
    """Returns `parse_face(*entry)` for each entry, whose first item is its location.

    Raises:
        LabelErrors: If an entry is invalid or the point counts differ. The images are then decoded
            too, so that one run reports every bad file.
    """
    faces = []
    errors: list[UserError | OSError] = []
    for entry in entries:
        with collect_errors(errors):
            faces.append(parse_face(*entry))
            faces[-1].location = str(entry[0])
    counts = Counter(len(face.points) for face in faces)
    expected = max(counts, key=counts.__getitem__, default=0)
    errors += [
        UserError(
            f"{face.location}: has {len(face.points)} points, but other faces have {expected}"
        )
        for face in faces
        if len(face.points) != expected
    ]
    if not errors:
        return faces
    for image in {face.image.name: face.image for face in faces}.values():
        with collect_errors(errors):
            image.decode()
    raise LabelErrors(errors)
