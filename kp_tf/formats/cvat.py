"""CVAT's XML for images: skeletons, single points and point sequences."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.annotations import (
    UNLABELED,
    BoxShape,
    ImageAnnotation,
    PointShape,
    assemble_faces,
    rotate_box,
)
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import parse_point, parse_points, read_head, read_xml
from kp_tf.formats.records import FaceSet, SkippedLabel
from kp_tf.formats.splits import infer_split
from kp_tf.geometry import Box

FACE_PART = re.compile(r"(?i)eye|brow|nose|mouth|lip|jaw|chin|contour|iris|(upper|lower).?face")


def matches_format(file: Path) -> bool:
    return "<annotations" in read_head(file)


def read_labels(file: Path) -> FaceSet:
    root = read_xml(file)
    if root.find("track") is not None:
        raise UserError(f"{file}: contains tracks; export it as 'CVAT for images'")
    skeletons = {shape.get("label", "") for shape in root.iter("skeleton")}
    nodes = {
        (shape.get("label", ""), node.get("label", ""))
        for shape in root.iter("skeleton")
        for node in shape
        if node.tag == "points"
    }
    # Skeletons for the parts of a face may each number their points from 1.
    needs_prefix = len({name for _, name in nodes}) < len(nodes)
    label_order = [
        _get_point_name(label.findtext("parent"), label.findtext("name", ""), needs_prefix)
        for label in root.iterfind("meta//labels/label")
        if label.findtext("parent") in (None, *skeletons)
    ]
    images = [image for image in root.iterfind("image") if image.findall(".//points")]
    if len(skeletons) > 1 and 2 * sum(map(_has_part_skeletons, images)) <= len(images):
        raise UserError(
            f"{file}: has the skeletons {', '.join(sorted(skeletons))}, which are not grouped "
            "into faces; group each face's skeletons, or export only one"
        )
    entries = ((file, image, needs_prefix) for image in images)
    face_set = assemble_faces(_parse_image, entries, file, label_order)
    skipped = [
        SkippedLabel(
            f"{file}, image {image.get('name')}", "has no points", len(image.findall("box"))
        )
        for image in root.iterfind("image")
        if image.find(".//points") is None
    ]
    return replace(face_set, skipped=[*face_set.skipped, *skipped])


def _has_part_skeletons(image: Element) -> bool:
    """Returns whether skeletons of several labels share a group, or are named as face parts."""
    labels_by_group = defaultdict(set)
    for shape in image.iter("skeleton"):
        labels_by_group[shape.get("group_id", "0")].add(shape.get("label", ""))
    return any(
        len(labels) > 1 and (group != "0" or all(map(FACE_PART.search, labels)))
        for group, labels in labels_by_group.items()
    )


def _get_point_name(skeleton: str | None, name: str, needs_prefix: bool) -> str:
    return f"{skeleton}_{name}" if skeleton and needs_prefix else name


def _parse_image(file: Path, element: Element, needs_prefix: bool) -> ImageAnnotation:
    name, subset = element.get("name", ""), element.get("subset", "default")
    location, directory = f"{file}, image {name}", file.parent / "images"
    image = find_image(location, name, [file.parent, directory / subset, directory])
    width, height = (element.get(key, "") for key in ("width", "height"))
    size = (int(width[:9]), int(height[:9])) if width.isdecimal() and height.isdecimal() else (0, 0)
    shapes, boxes = [], []
    for shape in element:
        label, group_id = shape.get("label", ""), shape.get("group_id", "0")
        group = None if group_id == "0" else group_id
        if shape.tag == "points":
            points = _parse_shape(location, shape)
            shapes.append(
                PointShape(label, points, group, (), [_get_visibility(shape)] * len(points))
            )
        elif shape.tag == "skeleton" and (nodes := shape.findall("points")):
            points = [_parse_shape(location, node)[0] for node in nodes]
            names = [_get_point_name(label, node.get("label", ""), needs_prefix) for node in nodes]
            shapes.append(
                PointShape(label, points, group, names, list(map(_get_visibility, nodes)))
            )
        elif shape.tag == "polygon":
            vertices = np.array(_parse_shape(location, shape))
            boxes.append(BoxShape(label, Box.from_points(vertices), group, is_polygon=True))
        elif shape.tag == "box":
            boxes.append(BoxShape(label, _parse_box(location, shape), group))
    return ImageAnnotation(location, image, shapes, boxes, size, infer_split(subset) or "train")


def _parse_shape(location: str, shape: Element) -> list[tuple[float, float]]:
    """Points marked `outside` are unlabeled. Points marked `occluded` keep their coordinates."""
    pairs = shape.get("points", "").split(";")
    if shape.get("outside") == "1":
        return [UNLABELED] * len(pairs)
    return [parse_point(location, pair.split(",")) for pair in pairs]


def _get_visibility(shape: Element) -> float:
    return np.nan if shape.get("outside") == "1" else float(shape.get("occluded") != "1")


def _parse_box(location: str, shape: Element) -> Box:
    corners = [shape.get(key, "") for key in ("xtl", "ytl", "xbr", "ybr")]
    box = Box.from_points(parse_points(f"{location}, box", corners))
    degrees, _ = parse_point(f"{location}, rotation", [shape.get("rotation", "0"), "0"])
    return rotate_box(box, degrees, box.center.tolist())
