"""CelebA's landmark lists: a count, a header, then one image name and five points per line."""

import re
from pathlib import Path

from kp_tf.errors import UserError
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import parse_faces, parse_points, read_head, read_lines
from kp_tf.formats.records import FaceRecord, FaceSet, Split
from kp_tf.layouts import Layout

# CelebA's point names, in which "left" is the image's left.
LAYOUT = Layout(("lefteye", "righteye", "nose", "leftmouth", "rightmouth"), (1, 0, 2, 4, 3))
HEADER = re.compile(r"\s+".join(f"{name}_{axis}" for name in LAYOUT.points for axis in "xy"), re.I)
SPLITS: dict[str, Split] = {"0": "train", "1": "validation", "2": "test"}


def matches_format(file: Path) -> bool:
    return bool(re.match(rf"\s*(\d+\s+)?(image_id\s+)?{HEADER.pattern}", read_head(file), re.I))


def read_labels(file: Path) -> FaceSet:
    """Reads a list, with the download's split and identity files if they exist."""
    lines = read_lines(file)
    header_index = next(index for index, (_, text) in enumerate(lines) if HEADER.search(text))
    rows, count = lines[header_index + 1 :], lines[0][1]
    if count.isdecimal() and count != str(len(rows)):
        raise UserError(f"{file}: has {len(rows)} faces, but its first line declares {count}")
    if not rows:
        raise UserError(f"{file}: has no rows after its header")
    splits = _read_image_attribute(file, "list_eval_partition.txt")
    identities = _read_image_attribute(file, "identity_CelebA.txt")
    subset = "img_align_celeba" if "align" in file.name.lower() else "img_celeba"
    roots = file.parent, file.parents[1] / "Img", file.parents[1]
    directories = [*(root / subset for root in roots if (root / subset).is_dir()), file.parent]

    def parse_face(location: str, text: str) -> FaceRecord:
        name, *fields = text.split()
        if len(fields) != 2 * len(LAYOUT.points):
            raise UserError(f"{location}: has {len(fields)} numbers after the image name, not 10")
        points, image = parse_points(location, fields), find_image(location, name, directories)
        split = SPLITS.get(splits.get(name, ""), "train")
        return FaceRecord(image, points, identities.get(name, image.name), split=split)

    return FaceSet(parse_faces(parse_face, rows), LAYOUT, has_explicit_splits=bool(splits))


def _read_image_attribute(landmark_file: Path, name: str) -> dict[str, str]:
    """Returns the values in the file `name` by image name, or {} if it does not exist."""
    for file in (landmark_file.with_name(name), landmark_file.parents[1] / "Eval" / name):
        if file.is_file():
            return {text.split()[0]: text.split()[-1] for _, text in read_lines(file)}
    return {}
