"""WFLW's lists. Each line has 98 points, optionally a box and six attributes, then the image."""

from pathlib import Path

from kp_tf.errors import UserError
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import parse_faces, parse_points, read_head, read_lines
from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.formats.splits import infer_split
from kp_tf.geometry import Box
from kp_tf.layouts import WFLW

POINT_COUNT = len(WFLW.points)
FIELD_COUNTS = (2 * POINT_COUNT, 2 * POINT_COUNT + 4 + 6)


def matches_format(file: Path) -> bool:
    fields = read_head(file).strip().partition("\n")[0].split()
    return len(fields) - 1 in FIELD_COUNTS and not fields[-1][-1].isdigit()


def read_labels(file: Path) -> FaceSet:
    if not (lines := read_lines(file)):
        raise UserError(f"{file}: is empty")
    directories = [*(root / "WFLW_images" for root in reversed(file.parents[:3])), file.parent]
    split = infer_split(file.stem) or "train"

    def parse_face(location: str, text: str) -> FaceRecord:
        *fields, name = text.split()
        if len(fields) not in FIELD_COUNTS:
            raise UserError(
                f"{location}: has {len(fields)} fields before the image name; "
                f"a WFLW list has {FIELD_COUNTS[0]} or {FIELD_COUNTS[1]}"
            )
        pairs, image = parse_points(location, fields), find_image(location, name, directories)
        box = Box.from_points(pairs[POINT_COUNT:][:2]) if len(pairs) > POINT_COUNT else None
        return FaceRecord(image, pairs[:POINT_COUNT], image.name, box, split)

    return FaceSet(parse_faces(parse_face, lines), WFLW, has_explicit_splits=True)
