"""WIDER FACE's lists: an image name, its face count, then one line per box."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import Line, map_entries, read_head, read_lines
from kp_tf.formats.records import FaceRecord, FaceSet, SkippedLabel, Split
from kp_tf.formats.splits import infer_split
from kp_tf.geometry import Box
from kp_tf.layouts import NO_POINTS

# The box is followed by blur, expression, illumination, invalid, occlusion and pose.
INVALID_COLUMN = 7
EMPTY_POINTS = np.empty((0, 2))


def matches_format(file: Path) -> bool:
    return bool(re.match(r"\s*.+\.[a-zA-Z]{3,4}\s*\n\s*\d+\s*\n", read_head(file)))


def read_labels(file: Path) -> FaceSet:
    """Reads a list. The validation list is the test split, because test labels are not public."""
    split: Split = "train" if infer_split(file.stem) in ("train", None) else "test"
    subset = "WIDER_train" if split == "train" else "WIDER_val"
    directories = [file.parents[1] / subset / "images", file.parent / "images", file.parent]
    skipped = []

    def parse_image(location: str, name: str, box_lines: list[Line]) -> list[FaceRecord]:
        image = find_image(location, name, directories)
        faces, group = [], image.name
        for line, text in box_lines:
            box, is_invalid = _parse_box(line, text)
            if box.width > 0 and box.height > 0:
                faces.append(
                    FaceRecord(image, EMPTY_POINTS, group, box, split, is_invalid, location=line)
                )
            else:
                skipped.append(SkippedLabel(line, "has an empty box", 1))
        return faces or [FaceRecord(image, EMPTY_POINTS, group, split=split, location=location)]

    images = map_entries(parse_image, _split_by_image(read_lines(file)))
    faces = [face for image_faces in images for face in image_faces]
    return FaceSet(faces, NO_POINTS, has_explicit_splits=True, skipped=skipped)


def _split_by_image(lines: list[Line]) -> Iterator[tuple[str, str, list[Line]]]:
    """Yields each image's location, name and box lines."""
    index = 0
    while index < len(lines):
        location, count = lines[min(index + 1, len(lines) - 1)]
        if not count.isdecimal() or len(count) > 6 or index + 2 + int(count) > len(lines):
            raise UserError(
                f"{location}: expected the number of boxes that follow, found '{count[:40]}'"
            )
        yield *lines[index], lines[index + 2 : index + 2 + int(count)]
        index += 2 + int(count)
        # In the official files, a line of zeros follows a count of 0.
        if not int(count) and index < len(lines) and set(lines[index][1].split()) == {"0"}:
            index += 1


def _parse_box(location: str, text: str) -> tuple[Box, bool]:
    """Returns the box and whether it is flagged as invalid."""
    try:
        values = list(map(float, text.split()))
        return Box(*values[:4]), any(values[INVALID_COLUMN : INVALID_COLUMN + 1])
    except ValueError, TypeError:
        raise UserError(
            f"{location}: expected left, top, width and height, found '{text[:40]}'"
        ) from None
