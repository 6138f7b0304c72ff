"""Writes label files of synthetic five-point faces, on blank 200x160 images."""

import json
import re
import shlex

import numpy as np
import pytest
import yaml
from PIL import Image

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats import read_faces

SIZE = np.array([200, 160])
NAMES = ["right_eye", "left_eye", "nose", "mouth_right", "mouth_left"]
COLUMNS = [f"{name}_{axis}" for name in NAMES for axis in "xy"]
FACE = np.array([[20, 20], [60, 20], [40, 42], [25, 62], [55, 62]], float)
FACES = FACE + np.random.default_rng(0).integers(0, 40, (6, 1, 2))


def write_blank_image(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", tuple(SIZE)).save(file, "PNG")


def write_text(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text if isinstance(text, str) else json.dumps(text))


def write_rows(file, rows):
    write_text(file, "".join(",".join(map(str, row)) + "\n" for row in rows))


def write_table(directory, values=FACES, columns=COLUMNS, **extra_columns):
    rows = [["file", *columns, *extra_columns]]
    for index, row in enumerate(values):
        write_blank_image(directory / f"{index}.png")
        rows.append(
            [f"{index}.png", *row.flat, *(cells[index] for cells in extra_columns.values())]
        )
    write_rows(directory / "labels.csv", rows)
    return directory


def write_points(file, points):
    lines = "".join(f"{x} {y}\n" for x, y in points)
    write_text(file, f"version: 1\nn_points: {len(points)}\n{{\n{lines}}}\n")


def write_labelme(file, image_path, faces=(FACE,), shapes=()):
    points = [
        {"label": name, "points": [list(point + 0.5)], "shape_type": "point"}
        for face in faces
        for name, point in zip(NAMES, face, strict=True)
    ]
    write_text(file, {"shapes": [*shapes, *points], "imagePath": image_path})


def write_yolo(directory, entries, names, flags=(2,) * 5):
    write_text(directory / "data.yaml", f"{entries}\nkpt_shape: [5, 3]\n")
    row = " ".join(map(str, np.c_[(FACE + 0.5) / SIZE, flags].flat))
    for name in names:
        write_blank_image(directory / name)
        label_file = (directory / name.replace("images/", "labels/")).with_suffix(".txt")
        write_text(label_file, f"0 0.2 0.25 0.3 0.4 {row}\n")


def read_points(source, **options):
    return np.array([face.points for face in read_faces(source, LabelOptions(**options)).faces])


def read_splits(source):
    return [face.split for face in read_faces(source).faces]


def read_suggested_options(source, message):
    """Returns the settings that the one-line error of `read_faces(source)` suggests."""
    with pytest.raises(UserError, match=message) as error:
        read_faces(source)
    assert "\n" not in str(error.value)
    (setting,) = shlex.split(re.search("--set (.*)", str(error.value))[1])
    key, value = setting.removeprefix("data.").split("=")
    return {key: yaml.safe_load(value)}
