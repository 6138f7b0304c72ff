"""CSV with one row per face: its image, and points such as `x0,y0` or `nose_x,nose_y`, or a box."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats.columns import (
    BoxColumns,
    PointColumns,
    find_box_columns,
    find_corner_columns,
    find_point_columns,
    is_label_header,
)
from kp_tf.formats.conventions import has_xs_then_ys
from kp_tf.formats.csv_tables import UNNAMED_COLUMN, HeaderRule, Table, read_header, read_table
from kp_tf.formats.image_search import find_image, list_subdirectories
from kp_tf.formats.parsing import parse_faces
from kp_tf.formats.predictions import OutputSchema, Prediction, Writer, is_page, skip_later_pages
from kp_tf.formats.records import FaceRecord, FaceSet, Split, decode_visibility_flags, get_group_key
from kp_tf.formats.splits import assign_splits, infer_split, read_split_column
from kp_tf.geometry import Box
from kp_tf.images.loading import IMAGE_SUFFIXES
from kp_tf.layouts import NO_POINTS, get_layout_by_count, get_layout_by_names

IMAGE_COLUMNS = (
    *("file", "filename", "file_name", "path", "filepath", "file_path"),
    *("image", "image_name", "image_path", "image_file", "image_id", "photo"),
    *("img", "name", "id", UNNAMED_COLUMN),
)
HEADER = HeaderRule(is_label_header, "point columns such as x0,y0 or nose_x,nose_y, or box columns")
# Two points are a box's corners if its median height is within this factor of its width.
MAX_ASPECT_RATIO = 2
LOCATION_COLUMNS = ["file", "face", "frame"]
# Readers would take columns that end in `_x` and `_y` for two more points, and a visibility of 0
# for a missing point.
PUPIL_COLUMNS = [f"{side}_pupil_{axis}_px" for side in ("right", "left") for axis in "xy"]
MIN_WRITTEN_VISIBILITY = 0.001
COCO_FLAGS = {"1": 1, "1.0": 1, "2": 2, "2.0": 2}
NOT_VISIBLE = re.compile(r"(?i)\s*(0+([.,]0*)?|-1([.,]0*)?|false|no|n|hidden)\s*")


def matches_format(file: Path) -> bool:
    return bool(read_header(file, HEADER))


def has_only_boxes(file: Path) -> bool:
    header = read_header(file, HEADER)
    box = find_box_columns(header)
    return bool(box and not is_label_header([name for name in header if name not in box.names]))


def read_labels(file: Path, options: LabelOptions | None = None) -> FaceSet:
    table, options = read_table(file, HEADER), options or LabelOptions()
    image_column = _find_image_column(table, file)
    image_names, groups, people = (
        [cell.strip() for cell in table.columns.get(name, [""] * len(table.locations))]
        for name in (image_column, "group", "person")
    )
    splits = read_split_column(table, excluded=[image_column, "person"])
    directories = {split: _list_image_directories(file, split) for split in set(splits)}
    box = _find_face_box_columns(table, image_names[0], directories[splits[0]])
    box_names = box.names if box else []
    columns = find_point_columns([name for name in table.columns if name not in box_names], file)
    values = table.parse_numbers([*columns.coordinates, *box_names])
    coordinates, boxes = np.hsplit(values, [len(columns.coordinates)])
    points = _arrange_points(coordinates, columns, options, file)
    flags = np.zeros(points.shape[:2])
    for index, name in columns.visibility.items():
        flags[:, index] = [COCO_FLAGS.get(cell.strip(), 0) for cell in table.columns[name]]
        points[[bool(NOT_VISIBLE.fullmatch(cell)) for cell in table.columns[name]], index] = np.nan
    if box and box.has_corners:
        boxes[:, 2:] -= boxes[:, :2]
    elif box and box.is_centered:
        boxes[:, :2] -= boxes[:, 2:] / 2

    def parse_face(location: str, row: int) -> FaceRecord:
        image = find_image(location, image_names[row], directories[splits[row]])
        group = groups[row] or people[row] or get_group_key(image.path)
        face_box = Box(*boxes[row].tolist()) if box and not np.isnan(boxes[row]).any() else None
        split, visibility = splits[row] or "train", flags[row] if columns.visibility else None
        return FaceRecord(image, points[row], group, face_box, split, visibility=visibility)

    faces = parse_faces(parse_face, zip(table.locations, range(len(values)), strict=True))
    decode_visibility_flags(faces)
    if any(splits):
        unmarked = [face for face, split in zip(faces, splits, strict=True) if not split]
        assign_splits(unmarked, file.parent)
    frames = zip(image_names, table.columns.get("frame", [""] * len(faces)), strict=True)
    is_predicted = list(table.columns)[:3] == LOCATION_COLUMNS
    pages = [is_predicted and is_page(name) and bool(cell.strip("0. ")) for name, cell in frames]
    faces, skipped = skip_later_pages(faces, list(zip(table.locations, pages, strict=True)))
    names = _get_point_names(table, columns)
    layout = get_layout_by_names(names, file) if names else NO_POINTS
    return FaceSet(faces, layout, has_explicit_splits=any(splits), skipped=skipped)


def _list_image_directories(file: Path, split: Split | None) -> list[Path]:
    """Includes the directory of the row's or the file's split: `test/` for `test_frames.csv`."""
    directories = [file.parent, file.parent / "images", file.with_suffix("")]
    if split := split or infer_split(file.stem):
        children = [child for root in directories[:2] for child in list_subdirectories(root)]
        matches = [child for child in children if infer_split(child.name) == split]
        directories += [path for match in matches for path in (match, match / "images")]
    return directories


def _arrange_points(
    coordinates: np.ndarray, columns: PointColumns, options: LabelOptions, file: Path
) -> np.ndarray:
    """Converts (rows, 2 * points) to (rows, points, 2)."""
    if options.xs_then_ys:
        return np.stack(np.hsplit(coordinates, 2), axis=-1)
    is_numbered = all(map(str.isdecimal, columns.names))
    if options.check_labels and is_numbered and has_xs_then_ys(coordinates):
        raise UserError(
            f"{file}: the columns likely hold all x values, then all y values; "
            f"add {options.format_setting('xs_then_ys', True)}"
        )
    return coordinates.reshape(len(coordinates), len(columns.names), 2).copy()


def _get_point_names(table: Table, columns: PointColumns) -> list[str]:
    """Names are lowercase, except in the writer's files, where they are the model's own."""
    titles = [table.titles[name].removesuffix("_x") for name in columns.coordinates[::2]]
    if {f"{title}_confidence" for title in titles} <= set(table.titles.values()):
        return [re.sub("^'(?=[=+@-])", "", title) for title in titles]
    return columns.names


def _find_image_column(table: Table, file: Path) -> str:
    """Prefers columns whose first value has an image suffix, then the known column names."""
    first_row = {name: cells[0].strip().lower() for name, cells in table.columns.items()}
    suffixed = [name for name, cell in first_row.items() if cell.endswith(tuple(IMAGE_SUFFIXES))]
    named = [name for name in IMAGE_COLUMNS if name in (suffixed or table.columns)]
    if not named and len(suffixed) != 1:
        raise UserError(f"{file}: cannot identify the image column; name it 'file'")
    return (named or suffixed)[0]


def _find_face_box_columns(
    table: Table, first_image: str, directories: list[Path]
) -> BoxColumns | None:
    """Uses the values for the columns that may also be points.

    x1, y1, x2, y2 are a box if they are the top left and bottom right of a face-shaped rectangle.
    x, y, width, height are not if the size is the image's.
    """
    box = find_box_columns(list(table.columns))
    if not box and (corners := find_corner_columns(list(table.columns))):
        values = table.parse_numbers(corners.names)
        sizes = (values[:, 2:] - values[:, :2])[~np.isnan(values).all(axis=1)]
        is_ordered = (sizes > 0).all(axis=1)
        if len(sizes) and is_ordered.mean() > 0.9:
            ratio = np.median(sizes[is_ordered, 1] / sizes[is_ordered, 0])
            return corners if 1 / MAX_ASPECT_RATIO < ratio < MAX_ASPECT_RATIO else None
    if box and box.names[0] in ("x", "x1", "x_1") and not box.has_corners:
        (size,) = table.parse_numbers(box.names[2:], row_count=1)
        if tuple(size) == find_image(table.locations[0], first_image, directories).read_size():
            return None
    return box


@contextmanager
def open_writer(stream: IO[str], directory: Path, schema: OutputSchema) -> Iterator[Writer]:
    """Writes one row per face, with image paths relative to `directory`."""
    # Numbered columns are read back as the layout that their count identifies.
    default_names = get_layout_by_count(len(schema.layout.points)).points
    has_names = schema.is_subset or schema.layout.points != default_names
    names = [_escape_formula(name, "'") for name in schema.layout.points]

    def list_columns(*fields: str) -> list[str]:
        return [
            f"{name}_{field}" if has_names else f"{field}{index}"
            for index, name in enumerate(names)
            for field in fields
        ]

    record = schema.mean_face.record
    columns = [*LOCATION_COLUMNS, *Box._fields, "score", *list_columns("x", "y")]
    columns += [*list_columns("confidence"), *_get_measurements(record, None)]
    columns += PUPIL_COLUMNS if "pupils" in record else []
    columns += list_columns("visibility") if "visibility" in record else []
    writer = csv.writer(stream)
    writer.writerow(columns)

    def write(prediction: Prediction) -> None:
        path = escape_path(prediction.source.get_path_from(directory))
        for record in (face.record for face in prediction.faces):
            values = [*record["box"], record["score"], *chain(*record["points"])]
            values += [*record["confidence"], *_get_measurements(record, prediction.time).values()]
            values += chain(*record.get("pupils", ()))
            values += (max(value, MIN_WRITTEN_VISIBILITY) for value in record.get("visibility", ()))
            writer.writerow([path, record["face"], prediction.frame, *values])

    yield write


def escape_path(path: str) -> str:
    """Returns an equivalent path that a spreadsheet does not evaluate as a formula."""
    return _escape_formula(path, "./")


def _get_measurements(record: dict[str, Any], time: float | None) -> dict[str, float | None]:
    """Returns the scalar columns that follow the confidences, in order."""
    keys = ("eye_openness", "mouth_openness", "time", "left_eye_openness", "right_eye_openness")
    values = record | {"time": time}
    return record.get("pose", {}) | {key: values[key] for key in keys if key in values}


def _escape_formula(cell: str, prefix: str) -> str:
    """Prepends `prefix` to a cell that a spreadsheet would evaluate as a formula."""
    return prefix + cell if cell.startswith(tuple("=+-@\t\r")) else cell
