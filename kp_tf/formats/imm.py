"""The IMM Face Database: one `.asf` file per image, in fractions of the image size."""

import re
from pathlib import Path

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.image_search import find_image_for_label
from kp_tf.formats.parsing import check_point_count, parse_faces, parse_point, read_lines
from kp_tf.formats.records import FaceRecord, FaceSet, Split, get_group_key
from kp_tf.layouts import get_layout_by_count

VALIDATION_SUBJECTS = range(33, 41)


def read_labels(*files: Path) -> FaceSet:
    faces = parse_faces(_parse_face, zip(files))
    return FaceSet(faces, get_layout_by_count(len(faces[0].points)))


def _parse_face(file: Path) -> FaceRecord:
    image = find_image_for_label(file)
    lines = [(location, text) for location, text in read_lines(file) if not text.startswith("#")]
    if not lines or not lines[0][1].isdecimal():
        raise UserError(f"{file}: an .asf file must start with its point count")
    # A point's line starts with its contour's index and type. The last line is the image name.
    points = [
        parse_point(location, text.split()[2:4])
        for location, text in lines[1:]
        if re.match(r"\d+\s+\d+\s", text)
    ]
    check_point_count(file, len(points), int(lines[0][1]))
    subject = re.match(r"(\d+)-\d", file.name)
    split: Split = "validation" if subject and int(subject[1]) in VALIDATION_SUBJECTS else "train"
    group = f"person {int(subject[1])}" if subject else get_group_key(file)
    return FaceRecord(image, np.array(points) * image.read_size(), group, split=split)
