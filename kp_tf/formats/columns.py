"""Identifies the point and box columns of a table by their lowercase names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kp_tf.errors import UserError

# The field is a suffix or a prefix of the column: nose_x, x_nose, x0 and 0x, but not "index".
POINT_FIELD = (
    r"(?P<name>.+?)(?:[ ._-]+|(?<=\d))(?P<field>{0})"
    r"|(?P<field2>{0})(?:[ ._-]+|(?=\d)|$)(?P<name2>.*)"
)
COORDINATE = re.compile(POINT_FIELD.format("[xy]"))
VISIBILITY = re.compile(POINT_FIELD.format("visibility|visible|vis|v"))
BOX_PREFIX = re.compile(r"^((bounding_?box|bbox|box|bb|face|head|rect(angle)?|roi|crop)[ ._-]+)+")
# A box's field after or before any other name, as in `region_w` or `w_region`.
BOX_FIELD = re.compile(
    POINT_FIELD.format("[xy]_?m(?:in|ax)|[xywh]|width|height|left|top|right|bottom")
)
FACE_PART = re.compile("eye|brow|nose|mouth|lip|ear|chin|pupil|iris")
# Box column names without separators, as two corners or as a corner and a size.
CORNER_BOXES = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("left", "top", "right", "bottom"),
    ("x1", "y1", "x2", "y2"),
)
SIZED_BOXES = tuple(
    (*corner, *size)
    for corner in (("left", "top"), ("xmin", "ymin"), ("x", "y"), ("x1", "y1"))
    for size in (("width", "height"), ("w", "h"))
)
CENTERED_BOXES = tuple(
    (*center, *size)
    for center in (("cx", "cy"), ("xc", "yc"), ("xcenter", "ycenter"), ("centerx", "centery"))
    for size in (("width", "height"), ("w", "h"))
)
# Two numbered points that may be a box's corners.
NUMBERED_CORNERS = (("x1", "y1", "x2", "y2"), ("x0", "y0", "x1", "y1"))


class PointColumns(NamedTuple):
    """Point names, their columns as x, y, x, y, ..., and visibility columns by point index."""

    names: list[str]
    coordinates: list[str]
    visibility: dict[int, str]


class BoxColumns(NamedTuple):
    """Columns for a corner or the center, then the opposite corner or else the size."""

    names: list[str]
    has_corners: bool
    is_centered: bool = False


def is_label_header(cells: Sequence[str]) -> bool:
    """Returns whether a row names point or box columns."""
    coordinate_count = sum(bool(COORDINATE.fullmatch(cell)) for cell in cells)
    return coordinate_count > 1 or bool(_find_index_columns(cells) or find_box_columns(cells))


def find_box_columns(header: Sequence[str]) -> BoxColumns | None:
    """Returns the box columns, if any. See `find_corner_columns` for x1, y1, x2, y2."""
    columns = {name: _remove_separators(BOX_PREFIX.sub("", name)) for name in header}
    prefixed = {key: name for name, key in columns.items() if BOX_PREFIX.match(name)}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(BOX_FIELD.fullmatch, header)):
        name, field = _get_name_and_field(match)
        if not (FACE_PART.search(name) or name.isdecimal()):
            groups[name][_remove_separators(field)] = match[0]
    for fields in (prefixed, {key: name for name, key in columns.items()}, *groups.values()):
        for keys in (*SIZED_BOXES[:2], *CORNER_BOXES, *SIZED_BOXES[2:], *CENTERED_BOXES):
            is_point = keys[0] == "x1" and fields is not prefixed and fields.keys() & {"x0", "x2"}
            if fields.keys() >= set(keys) and not is_point:
                names = [fields[key] for key in keys]
                return BoxColumns(names, keys in CORNER_BOXES, keys in CENTERED_BOXES)
    return None


def find_corner_columns(header: Sequence[str]) -> BoxColumns | None:
    """Returns the columns of exactly two numbered points. Their values show if they are a box."""
    fields = {_remove_separators(BOX_PREFIX.sub("", name)): name for name in header}
    numbered = {key for key in fields if re.fullmatch(r"[xy]\d+", key)}
    keys = next((keys for keys in NUMBERED_CORNERS if numbered == set(keys)), None)
    return BoxColumns([fields[key] for key in keys], has_corners=True) if keys else None


def find_point_columns(header: Sequence[str], location: object) -> PointColumns:
    """Returns the points in numeric order, else in column order. `header` excludes the box."""
    points: dict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(COORDINATE.fullmatch, header)):
        name, axis = _get_name_and_field(match)
        if points[name].setdefault(axis, match[0]) != match[0]:
            raise UserError(f"{location}: column '{match[0]}' duplicates '{points[name][axis]}'")
    if not points and (indexed := _find_index_columns(header)):
        if len(indexed) % 2:
            raise UserError(f"{location}: has {len(indexed)} numbered columns; expected x, y pairs")
        return PointColumns(list(map(str, range(len(indexed) // 2))), indexed, {})
    numbered = set(filter(str.isdecimal, points))
    box_like = points.keys() & {"min", "max", "box", "bbox"}
    if box_like or (numbered == {"1", "2"} and len(points) > 2):
        columns = (", ".join(points[name].values()) for name in sorted(box_like or numbered))
        raise UserError(
            f"{location}: {', '.join(columns)} could be points or a box; name points as in "
            "nose_x,nose_y, and a box left,top,width,height or xmin,ymin,xmax,ymax"
        )
    for name, axes in points.items():
        if len(axes) < 2:
            raise UserError(f"{location}: point '{name}' has only the column '{axes.popitem()[1]}'")
    names = sorted(points, key=int) if len(numbered) == len(points) else list(points)
    matches = filter(None, map(VISIBILITY.fullmatch, header))
    visibility = {_get_name_and_field(match)[0]: match[0] for match in matches}
    return PointColumns(
        names,
        [points[name][axis] for name in names for axis in "xy"],
        {index: visibility[name] for index, name in enumerate(names) if name in visibility},
    )


def _remove_separators(name: str) -> str:
    return re.sub("[ ._-]", "", name)


def _get_name_and_field(match: re.Match[str]) -> tuple[str, str]:
    name = re.sub("[ .-]+", "_", match["name"] or match["name2"] or "0")
    return name, match["field"] or match["field2"]


def _find_index_columns(header: Sequence[str]) -> list[str]:
    """Returns columns that are numbered consecutively from 0, as pandas does, or from 1."""
    numbers = [cell for cell in header if cell.isdecimal()]
    ranges = ([str(start + index) for index in range(len(numbers))] for start in (0, 1))
    return numbers if len(numbers) > 1 and numbers in ranges and header[0] != "1" else []
