"""DeepLabCut's `CollectedData_*.csv`: a multi-row header, then one row per image."""

import csv
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.annotations import ImageAnnotation, PointShape, assemble_faces
from kp_tf.formats.csv_tables import create_table, open_csv
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import map_entries, read_head
from kp_tf.formats.records import FaceSet
from kp_tf.images.loading import ImageFile

# Matches the header up to the first row. Predictions for a video have a frame number there.
HEADER = re.compile(
    r'(?im)^[ "]*scorer[ "]*([,;\t]).*\n[\s,;]*(?:"?individuals[ "]*\1.*\n[\s,;]*)?'
    r'"?bodyparts[ "]*\1.*\n[\s,;]*"?coords[ "]*\1.*\n(?!\s*\d+\1)'
)
# In a multi-animal project, this individual has the points that belong to no animal.
SCENE_INDIVIDUAL = "single"
# A row's location, label file, image path and one shape per individual.
Row = tuple[str, Path, str, list[PointShape]]


def matches_format(file: Path) -> bool:
    return file.suffix.lower() != ".zip" and bool(HEADER.search(read_head(file, 2**18)))


def read_labels(*files: Path) -> FaceSet:
    """Reads the tables of a project's videos. Each individual with a labeled point is a face."""
    rows = [row for file_rows in map_entries(_read_rows, zip(files)) for row in file_rows]
    names = dict.fromkeys(name for *_, shapes in rows for shape in shapes for name in shape.names)
    return assemble_faces(_parse_image, rows, files[0], list(names))


def _read_rows(file: Path) -> list[Row]:
    match = HEADER.search(read_head(file, 2**18))
    with open_csv(file) as stream:
        reader = csv.reader(stream, delimiter=match[1] if match else ",", skipinitialspace=True)
        rows = {
            f"{file}, line {reader.line_num}": row for row in reader if any(map(str.strip, row))
        }
    header: dict[str, list[str]] = {}
    while rows and "coords" not in header:
        cells = [cell.strip() for cell in rows.pop(next(iter(rows)))]
        header[cells[0].lower()] = cells
    if not header.keys() >= {"bodyparts", "coords"}:
        raise UserError(f"{file}: expected the header rows scorer, bodyparts and coords")
    axes, parts = [cell.lower() for cell in header["coords"]], header["bodyparts"]
    individuals = header.get("individuals", [""] * len(axes))
    columns: dict[str, dict[str, int]] = defaultdict(dict)
    for index in (index for index, axis in enumerate(axes) if axis == "x"):
        if axes[index + 1 : index + 2] != ["y"] or min(len(parts), len(individuals)) <= index:
            raise UserError(f"{file}: column {index + 1} needs a body part and a following y")
        if columns[individuals[index]].setdefault(parts[index], index) != index:
            raise UserError(f"{file}: has the body part '{parts[index]}' twice")
    if not columns:
        raise UserError(f"{file}: its coords row has no x and y")
    if len(columns) > 1:
        columns.pop(SCENE_INDIVIDUAL, None)

    # The image path is one cell, or one cell per path component.
    paths = ["/".join(cell.strip() for cell in row[: axes.index("x")]) for row in rows.values()]
    shapes: list[list[PointShape]] = [[] for _ in rows]
    for individual, indices in columns.items():
        fields = {f"{name} {axes[i + d]}": i + d for name, i in indices.items() for d in (0, 1)}
        values = create_table(file, rows, fields, len(axes)).parse_numbers(list(fields))
        for row_shapes, points in zip(shapes, values.reshape(len(rows), -1, 2), strict=True):
            if not np.isnan(points).all():
                row_shapes.append(PointShape("face", points.tolist(), individual, list(indices)))
    return list(zip(rows, [file] * len(rows), paths, shapes, strict=True))


def _parse_image(location: str, file: Path, path: str, shapes: list[PointShape]) -> ImageAnnotation:
    return ImageAnnotation(location, _find_frame(location, file, path), shapes, [], (None, None))


def _find_frame(location: str, file: Path, path: str) -> ImageFile:
    """`path` is relative to the project. A moved or renamed directory has its frames beside it."""
    parts = PureWindowsPath(path).parts
    if parts[-2:-1] != (file.parent.name,):
        with suppress(UserError):
            return find_image(location, path, file.parents[:4])
    return find_image(location, parts[-1] if parts else "", [file.parent])
