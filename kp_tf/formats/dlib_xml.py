"""dlib's XML: images contain boxes, which contain numbered or named parts."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import parse_faces, parse_point, read_head, read_xml
from kp_tf.formats.records import FaceRecord, FaceSet, SkippedLabel, get_group_key
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile
from kp_tf.layouts import IBUG, Layout, get_layout_by_names

MAX_POINTS = 10_000


def matches_format(file: Path) -> bool:
    return "<dataset" in (head := read_head(file)) and "<images" in head


def read_labels(file: Path) -> FaceSet:
    entries, skipped = [], []
    for number, element in enumerate(read_xml(file).iter("image"), 1):
        path = element.get("file", "").replace("\\", "/")
        location = f"{file}, image {number} ({path})"
        for box in element.iter("box"):
            if box.get("ignore", "0") == "0":
                entries.append((location, path, box))
            else:
                skipped.append(SkippedLabel(location, "is marked as ignored", 1))
    if not entries:
        raise UserError(f"{file}: has no <image> with a <box>")
    names = _list_part_names([box for *_, box in entries])
    if len(names) > MAX_POINTS:
        raise UserError(f"{file}: has more than {MAX_POINTS} different part names")

    def parse_face(location: str, path: str, element: Element) -> FaceRecord:
        if not path:
            raise UserError(f"{location}: has no 'file' attribute")
        box, parts = _parse_box(location, element), _parse_parts(location, element)
        points = np.array([parts.get(name, (np.nan, np.nan)) for name in names])
        # A missing image raises on decoding, because a test file's images may never be needed.
        image = ImageFile(file.parent / path)
        with suppress(UserError):
            image = find_image(location, path, [file.parent])
        return FaceRecord(image, points, get_group_key(image.path), box)

    faces = parse_faces(parse_face, entries)
    # Numbers that start above 1 are a subset of another layout, and are kept as names.
    is_subset = all(map(str.isdecimal, names)) and names[0] not in ("0", "1")
    layout = Layout(tuple(names)) if is_subset else get_layout_by_names(names, file)
    return FaceSet(faces, layout, skipped=skipped)


def _list_part_names(boxes: list[Element]) -> list[str]:
    """Returns names in numeric order, else in file order. A file without parts gets iBUG's 68."""
    names = list(dict.fromkeys(_get_part_name(part) for box in boxes for part in box.iter("part")))
    if all(map(str.isdecimal, names)):
        names.sort(key=lambda name: (len(name), name))
    return names or list(map(str, range(len(IBUG.points))))


def _get_part_name(part: Element) -> str:
    """Strips leading zeros from a numeric name."""
    return re.sub(r"^0+(?=\d+$)", "", part.get("name", "").strip())


def _parse_box(location: str, element: Element) -> Box:
    try:
        return Box(*(float(element.attrib[key]) for key in Box._fields))
    except (KeyError, ValueError) as error:
        raise UserError(f"{location}: a box needs numeric {', '.join(Box._fields)}") from error


def _parse_parts(location: str, box: Element) -> dict[str, tuple[float, float]]:
    parts = {}
    for part in box.iter("part"):
        if not (name := _get_part_name(part)) or name in parts:
            raise UserError(f"{location}: part name '{name[:40]}' is empty or duplicated")
        parts[name] = parse_point(f"{location}, part {name}", [part.get(axis, "") for axis in "xy"])
    return parts
