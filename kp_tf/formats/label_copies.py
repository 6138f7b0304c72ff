"""Finds faces that two label files describe, as in a backup of a directory of labels."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats.predictions import FACE_TAG
from kp_tf.formats.records import FaceRecord, FaceSet, SkippedLabel

# Two labels describe one face if their points' median distance is below this fraction of its size.
MAX_DISTANCE = 0.3


def remove_label_copies(face_set: FaceSet, root: Path, options: LabelOptions) -> FaceSet:
    """Skips a face that another file labels identically. Raises if the two labels differ."""
    faces_by_image = defaultdict(list)
    for face in face_set.faces:
        faces_by_image[face.image.name].append(face)
    copies, conflicts = {}, []
    for faces in faces_by_image.values():
        for first, second in combinations(faces, 2):
            if _get_file_key(first) == _get_file_key(second):
                continue
            if np.array_equal(first.points, second.points, equal_nan=True):
                copies[id(second)] = SkippedLabel(
                    second.location, f"duplicate of {first.location}", 1
                )
            elif _is_same_face(first, second):
                conflicts.append((_get_label_file(first), _get_label_file(second)))
    if conflicts:
        first_file, second_file = (Path(os.path.relpath(file, root)) for file in conflicts[0])
        pairs = zip(first_file.parent.parts, second_file.parts, strict=False)
        depth = next((index + 1 for index, (a, b) in enumerate(pairs) if a != b), 0)
        setting = options.format_setting("labels", "/".join(first_file.parts[:depth]))
        raise UserError(
            f"{root}: contains two label sets: {len(conflicts)} face(s) have different labels in "
            f"two files, such as {first_file} and {second_file}; "
            + (f"select one, as with {setting}" if depth else "move one of each pair elsewhere")
        )
    faces = [face for face in face_set.faces if id(face) not in copies]
    return replace(face_set, faces=faces, skipped=[*face_set.skipped, *copies.values()])


def _get_label_file(face: FaceRecord) -> str:
    return re.sub(r", line \d+$", "", face.location)


def _get_file_key(face: FaceRecord) -> str:
    """`NAME.pts` and `NAME.face1.pts` have one key."""
    return FACE_TAG.sub("", os.path.splitext(_get_label_file(face))[0])


def _is_same_face(first: FaceRecord, second: FaceRecord) -> bool:
    distances = np.linalg.norm(first.points - second.points, axis=1)
    if not first.box or np.isnan(distances).all():
        return False
    # The box of a single point has no size, so any second label conflicts with it.
    return not first.box.side or bool(np.nanmedian(distances) < MAX_DISTANCE * first.box.side)
