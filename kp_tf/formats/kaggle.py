"""Kaggle's Facial Keypoints Detection: training.csv, test.csv and IdLookupTable.csv."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from kp_tf.config.schema import ImageMode
from kp_tf.errors import UserError, suggest_name
from kp_tf.formats.csv_tables import HEADER_BYTES, Table, open_csv, read_columns
from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.layouts import KAGGLE, Layout

IMAGE_SIZE = 96
FEATURES = [f"{point}_{axis}" for point in KAGGLE.points for axis in "xy"]
# Rows with only these four points follow a different labeling convention. `BOTH_CONVENTIONS`
# appends an alternate keypoint for each of them to the standard 15.
SPARSE_POINTS = [0, 1, 10, 14]
BOTH_CONVENTIONS = Layout(
    (*KAGGLE.points, *(f"{KAGGLE.points[index]}_sparse" for index in SPARSE_POINTS)),
    (*(KAGGLE.mirror_pairs or ()), 16, 15, 17, 18),
    KAGGLE.eye_corners,
)


@dataclass(frozen=True)
class TextImage:
    """A grayscale image stored as space-separated pixel values."""

    name: str
    text: str

    def read_bytes(self) -> bytes:
        return self.text.encode()

    def decode(self, mode: ImageMode = "L") -> np.ndarray:
        try:
            pixels = np.fromstring(self.text, np.int64, sep=" ")
        except ValueError as error:
            raise UserError(f"{self.name}: Image must contain only integers") from error
        if pixels.size != IMAGE_SIZE * IMAGE_SIZE:
            raise UserError(
                f"{self.name}: Image has {pixels.size} pixels, not {IMAGE_SIZE * IMAGE_SIZE}"
            )
        if pixels.min() < 0 or pixels.max() > 255:
            raise UserError(f"{self.name}: Image has a pixel value outside 0 to 255")
        return pixels.astype(np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE)


def matches_format(file: Path) -> bool:
    """Returns whether a table has Kaggle's columns, and pixel values in place of image paths."""
    with open_csv(file, HEADER_BYTES) as stream:
        text = stream.read().lower()
    return FEATURES[0] in text.replace(" ", "_") and bool(re.search(r"(\b\d{1,3} ){500}", text))


def read_labels(file: Path) -> FaceSet:
    table = read_columns(file, [*FEATURES, "Image"])
    return _create_face_set(table, table.parse_numbers(FEATURES))


def read_test(directory: Path) -> tuple[FaceSet, pd.DataFrame]:
    """Returns the test faces, and the lookup table as `RowId` with indices `face` and `feature`."""
    test_file, lookup_file = _find_table(directory, "test"), _find_table(directory, "IdLookupTable")
    if not test_file or not lookup_file:
        raise UserError(f"{directory}: needs test.csv and IdLookupTable.csv, zipped or not")
    test = read_columns(test_file, ["ImageId", "Image"])
    image_ids = _parse_ids(test, "ImageId")
    for row in np.flatnonzero(image_ids.duplicated()):
        raise UserError(f"{test.locations[row]}: duplicate ImageId")

    lookup = read_columns(lookup_file, ["RowId", "ImageId", "FeatureName"])
    row_ids = _parse_ids(lookup, "RowId")
    faces = image_ids.get_indexer(_parse_ids(lookup, "ImageId"))
    names = [name.strip().lower() for name in lookup.columns["FeatureName"]]
    features = pd.Index(FEATURES).get_indexer(pd.Index(names))
    for row in np.flatnonzero(faces < 0):
        raise UserError(f"{lookup.locations[row]}: {test_file.name} has no such ImageId")
    for row in np.flatnonzero(features < 0):
        hint = suggest_name(names[row], FEATURES)
        raise UserError(f"{lookup.locations[row]}: unknown feature '{names[row]}'; {hint}")
    face_set = _create_face_set(test, np.full((len(image_ids), len(FEATURES)), np.nan))
    return face_set, pd.DataFrame({"RowId": row_ids, "face": faces, "feature": features})


def with_both_conventions(face_set: FaceSet) -> FaceSet:
    """Converts to `BOTH_CONVENTIONS`, moving sparse faces' points to the alternate keypoints."""
    if set(face_set.layout.points) != set(KAGGLE.points):
        raise UserError("data.two_conventions requires all 15 of Kaggle's points")
    faces = []
    for face in face_set.with_layout(KAGGLE).faces:
        points = np.full((len(BOTH_CONVENTIONS.points), 2), np.nan)
        indices, visibility = get_convention_indices(~np.isnan(face.points[:, 0])), None
        points[indices] = face.points
        if face.visibility is not None:
            visibility = np.full(len(points), np.nan)
            visibility[indices] = face.visibility
        faces.append(replace(face, points=points, visibility=visibility))
    return replace(face_set, faces=faces, layout=BOTH_CONVENTIONS)


def get_convention_indices(valid_mask: np.ndarray) -> np.ndarray:
    """Returns the 15 points' indices in `BOTH_CONVENTIONS`, for a face with this (15,) mask."""
    indices = np.arange(len(KAGGLE.points))
    if not np.delete(valid_mask, SPARSE_POINTS).any():
        indices[SPARSE_POINTS] = range(len(KAGGLE.points), len(BOTH_CONVENTIONS.points))
    return indices


def _find_table(directory: Path, name: str) -> Path | None:
    files = {file.name.lower(): file for file in directory.iterdir()}
    candidates = (f"{name}{suffix}".lower() for suffix in (".csv", ".zip", ".csv.zip"))
    return next((files[candidate] for candidate in candidates if candidate in files), None)


def _parse_ids(table: Table, column: str) -> pd.Index:
    ids = table.parse_numbers([column])[:, 0]
    for row in np.flatnonzero(ids != np.round(ids)):
        raise UserError(f"{table.locations[row]}: {column} must be an integer")
    return pd.Index(ids.astype(int))


def _create_face_set(table: Table, coordinates: np.ndarray) -> FaceSet:
    rows = zip(table.locations, table.columns["Image"], coordinates, strict=True)
    faces = [
        FaceRecord(TextImage(name, text), xy.reshape(-1, 2), name, location=name)
        for name, text, xy in rows
    ]
    return FaceSet(faces, KAGGLE)
