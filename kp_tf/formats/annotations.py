"""Assembles faces from the separate shapes that CVAT, LabelMe and Label Studio store."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kp_tf.errors import UserError, collect_errors
from kp_tf.formats.parsing import LabelErrors
from kp_tf.formats.records import FaceRecord, FaceSet, SkippedLabel, Split, get_group_key
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile
from kp_tf.layouts import NAMED_LAYOUTS, get_layout_by_names

# A face's points may lie outside its box by this fraction of the box's side length.
BOX_TOLERANCE = 0.25
UNLABELED = (np.nan, np.nan)


class PointShape(NamedTuple):
    """One point, or several that form one shape. A skeleton also has the points' `names`."""

    label: str
    points: Sequence[tuple[float, float]]
    group: Hashable = None
    names: Sequence[str] = ()
    visibility: Sequence[float] = ()

    def get_named_points(self) -> list[tuple[str, tuple[float, float]]]:
        indexed_names = [f"{self.label}_{index}" for index in range(len(self.points))]
        names = self.names or ([self.label] if len(self.points) == 1 else indexed_names)
        return [
            (unicodedata.normalize("NFC", name), point)
            for name, point in zip(names, self.points, strict=True)
        ]


class BoxShape(NamedTuple):
    """The bounding box of a rectangle or polygon."""

    label: str
    box: Box
    group: Hashable = None
    is_polygon: bool = False


class ImageAnnotation(NamedTuple):
    """All shapes on one image. `size` is its (width, height) according to the labeling tool."""

    location: str
    image: ImageFile
    shapes: list[PointShape]
    boxes: list[BoxShape]
    size: tuple[int | None, int | None]
    split: Split = "train"


def assemble_faces(
    parse_image: Callable[..., ImageAnnotation],
    entries: Iterable[Sequence[Any]],
    source: object,
    label_order: Sequence[str] = (),
) -> FaceSet:
    """Returns the faces in `parse_image(*entry)` of each entry. Raises all errors together."""
    errors: list[UserError | OSError] = []
    groups, skipped = [], []
    for entry in entries:
        with collect_errors(errors):
            annotation = parse_image(*entry)
            face_shapes = _group_by_face(annotation)
            groups += [(annotation, shapes) for shapes in face_shapes]
            skipped += _list_unused_labels(annotation, face_shapes)
    errors += _find_count_errors(groups)
    if errors:
        raise LabelErrors(errors)
    if not groups:
        raise UserError(f"{source}: has no points")
    named_points = [dict(_list_named_points(shapes)) for _, shapes in groups]
    names = list(dict.fromkeys(name for points in named_points for name in points))
    names, faces = _sort_names(names, label_order), []
    for (annotation, shapes), points in zip(groups, named_points, strict=True):
        image, (width, height) = annotation.image, annotation.size
        face = FaceRecord(
            image,
            np.array([points.get(name, UNLABELED) for name in names], float),
            get_group_key(image.path),
            box.box if (box := _find_face_box(shapes, annotation.boxes)) else None,
            annotation.split,
            labeled_size=(width, height) if width and height else None,
            visibility=_collect_visibility(shapes, names),
            location=annotation.location,
        )
        faces.append(face)
    return FaceSet(faces, get_layout_by_names(names, source), skipped=skipped)


def rotate_box(box: Box, degrees: float, pivot: Sequence[float]) -> Box:
    """Returns the bounding box of `box` after a clockwise rotation about `pivot`."""
    if not degrees:
        return box
    corners = complex(box.left, box.top) + np.add.outer([0, box.width], [0, 1j * box.height])
    rotated = (corners - complex(*pivot)) * np.exp(1j * np.radians(degrees)) + complex(*pivot)
    return Box.from_points(rotated.reshape(4, 1).view(float))


def _group_by_face(annotation: ImageAnnotation) -> list[list[PointShape]]:
    """Groups the point shapes by group ID, or else by their enclosing boxes."""
    shapes, boxes = annotation.shapes, annotation.boxes
    has_groups = any(shape.group is not None for shape in shapes)
    boxes = [box for box in boxes if not box.is_polygon] or boxes
    has_duplicate_boxes = len({box.label for box in boxes}) < len(boxes)
    if not (has_groups or has_duplicate_boxes or _find_duplicate_name(shapes)):
        return [shapes] if shapes else []
    # Multi-point shapes with the same label, such as skeletons, are one face each.
    if all(shape.label == shapes[0].label and len(shape.points) > 1 for shape in shapes):
        return [[shape] for shape in shapes]

    faces = defaultdict(list)
    for shape in shapes:
        faces[_infer_group(shape, annotation) if shape.group is None else shape.group].append(shape)
    for face in faces.values():
        if name := _find_duplicate_name(face):
            raise UserError(
                f"{annotation.location}: one face has the point '{name}' twice; "
                "use a unique name for each point and a separate group for each face"
            )
    return list(faces.values())


def _infer_group(shape: PointShape, annotation: ImageAnnotation) -> Hashable:
    """Returns the group of the only box that encloses `shape`, or that box if it has none."""
    boxes = find_enclosing_boxes([shape], annotation.boxes)
    if len(boxes) != 1:
        raise UserError(
            f"{annotation.location}: cannot assign '{shape.label}' to a face; "
            "group each face's points, or draw one box around each face"
        )
    return boxes[0] if boxes[0].group is None else boxes[0].group


def _find_face_box(shapes: list[PointShape], boxes: list[BoxShape]) -> BoxShape | None:
    """Returns the only box in the group of `shapes`, or else the only one that encloses them."""
    groups = {shape.group for shape in shapes} - {None}
    matches = [box for box in boxes if box.group in groups]
    if len(matches) != 1:
        matches = find_enclosing_boxes(shapes, matches or boxes)
    return matches[0] if len(matches) == 1 and min(matches[0].box[2:]) > 0 else None


def _list_unused_labels(
    annotation: ImageAnnotation, faces: list[list[PointShape]]
) -> list[SkippedLabel]:
    """Reports an image without points, or its face boxes that have none."""
    rectangles = [box for box in annotation.boxes if not box.is_polygon]
    if not faces:
        return [SkippedLabel(annotation.location, "has no points", len(rectangles))]
    if len(rectangles) <= len(faces):
        return []
    labels = {box.label for shapes in faces if (box := _find_face_box(shapes, rectangles))}
    count = sum(box.label in labels for box in rectangles) - len(faces)
    return [SkippedLabel(annotation.location, "has boxes without points", count)] * (count > 0)


def find_enclosing_boxes(shapes: list[PointShape], boxes: list[BoxShape]) -> list[BoxShape]:
    """Prefers rectangles to polygons, and among those the ones that are labeled as a face."""
    ranks = [(box.is_polygon, "face" not in box.label.lower()) for box in boxes]
    for rank in sorted(set(ranks)):
        candidates = [box for box, box_rank in zip(boxes, ranks, strict=True) if box_rank == rank]
        if matches := _filter_enclosing(shapes, candidates):
            return matches
    return []


def _filter_enclosing(shapes: list[PointShape], boxes: list[BoxShape]) -> list[BoxShape]:
    """Returns the boxes that enclose all points exactly, or else within `BOX_TOLERANCE`."""
    bounds = Box.from_points(np.array([point for shape in shapes for point in shape.points], float))
    corners, sizes = np.hsplit(np.array([box.box for box in boxes]), 2)
    offsets = corners - bounds[:2]
    overflow = np.maximum(offsets, bounds[2:] - sizes - offsets).max(axis=1)
    tolerance = 0 if (overflow <= 0).any() else BOX_TOLERANCE * sizes.max(axis=1)
    return [boxes[index] for index in np.flatnonzero(overflow <= tolerance)]


def _list_named_points(shapes: list[PointShape]) -> list[tuple[str, tuple[float, float]]]:
    return [pair for shape in shapes for pair in shape.get_named_points()]


def _collect_visibility(shapes: list[PointShape], names: list[str]) -> np.ndarray | None:
    flags = {
        name: flag
        for shape in shapes
        for (name, _), flag in zip(shape.get_named_points(), shape.visibility, strict=False)
    }
    return np.array([flags.get(name, np.nan) for name in names]) if flags else None


def _find_duplicate_name(shapes: list[PointShape]) -> str | None:
    counts = Counter(name for name, _ in _list_named_points(shapes))
    return next((name for name, count in counts.items() if count > 1), None)


def _find_count_errors(groups: list[tuple[ImageAnnotation, list[PointShape]]]) -> list[UserError]:
    """Unnamed points are identified by index, so shapes with one label need equal lengths."""
    entries = [(annotation.location, shape) for annotation, shapes in groups for shape in shapes]
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    for _, shape in entries:
        counts[shape.label][len(shape.points)] += 1
    expected = {label: counter.most_common(1)[0][0] for label, counter in counts.items()}
    return [
        UserError(
            f"{location}: '{shape.label}' has {len(shape.points)} points, "
            f"but {expected[shape.label]} in other faces"
        )
        for location, shape in entries
        if not shape.names and len(shape.points) != expected[shape.label]
    ]


def _sort_names(names: list[str], label_order: Sequence[str]) -> list[str]:
    """Sorts by `label_order`, else by a known layout, else naturally. Ignores drawing order."""
    for order in (label_order, *(layout.points for layout in NAMED_LAYOUTS.values())):
        if set(names) <= set(order):
            return sorted(names, key=order.index)
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(9), name))
