"""COCO keypoints JSON, in the variants of COCO, COCO-WholeBody, CVAT, Label Studio and others."""

import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from kp_tf.errors import UserError
from kp_tf.formats.annotations import BoxShape, PointShape, find_enclosing_boxes
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import LabelErrors, parse_faces, parse_json, read_text
from kp_tf.formats.predictions import CLASS_NAME, OutputSchema, Prediction, Writer
from kp_tf.formats.records import (
    CORNER_ORIGIN,
    FaceRecord,
    FaceSet,
    SkippedLabel,
    decode_visibility_flags,
    get_group_key,
)
from kp_tf.geometry import Box, round_values
from kp_tf.layouts import NO_POINTS, get_layout_by_names

logger = logging.getLogger(__name__)

CocoBox = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | tuple[()] | None
# The origin by a pattern of the producer: CVAT, Label Studio, and mmpose's 1-based 300-VW.
ORIGINS = {
    rb'"flickr_url":\s*""': CORNER_ORIGIN,
    rb'"contributor":\s*"Label Studio"': CORNER_ORIGIN,
    rb'"file_name":\s*"\d{3}[/\\]+imgs[/\\]+\d{6}\.\w+"': 1,
}


class ImageEntry(BaseModel, defer_build=True):
    id: int | str
    file_name: str
    path: str | None = None  # Written by `predict`, relative to the JSON file.
    width: int | None = None
    height: int | None = None


class Annotation(BaseModel, defer_build=True):
    image_id: int | str
    category_id: int | str | None = None
    keypoints: list[FiniteFloat] | None = None
    bbox: CocoBox = None
    iscrowd: bool = False
    segmentation: Any = None
    # In COCO-WholeBody, `keypoints` and `bbox` describe the body, and these the face.
    face_kpts: list[FiniteFloat] | None = None
    face_box: CocoBox = None
    face_valid: bool = True


class Category(BaseModel, defer_build=True):
    id: int | str
    keypoints: list[str | int] | None = None


class Document(BaseModel, defer_build=True):
    images: list[ImageEntry]
    annotations: list[Annotation]
    categories: list[Category] = []
    info: Any = None


def matches_format(file: Path) -> bool:
    """Also matches a truncated file, so that the reader reports the truncation."""
    text = read_text(file).rstrip()
    return '"images"' in text and ('"keypoints"' in text or not text.endswith("}"))


def detect_origin(file: Path) -> float:
    content = file.read_bytes()
    return next((origin for pattern, origin in ORIGINS.items() if re.search(pattern, content)), 0)


def read_labels(file: Path) -> FaceSet:
    """Reads the annotations with keypoints, or else the boxes of a single-category file."""
    document = parse_json(read_text(file), Document, "COCO keypoints JSON", file)
    images, directories = _index_images(document, file), _list_image_roots(file)
    entries = _select_annotations(document, file)
    used: set[Hashable] = {id(item) for _, item in entries}
    if isinstance(document.info, dict) and document.info.get("contributor") == "Label Studio":
        used |= _attach_rectangles(document, images, file)
    skipped = [
        SkippedLabel(f"{file}, annotations[{index}]", reason, 1)
        for index, item in enumerate(document.annotations)
        if id(item) not in used
        for reason in ["is a crowd" if item.iscrowd else "has no face keypoints"]
    ]
    categories = {item.id: tuple(map(str, item.keypoints or ())) for item in document.categories}
    names, *other_names = {categories.get(item.category_id or 0, ()) for _, item in entries}
    if other_names:
        raise UserError(f"{file}: its categories have different keypoints; export only one")
    names = names if entries[0][1].keypoints else ()

    def parse_face(location: str, annotation: Annotation) -> FaceRecord:
        values, bbox = np.array(annotation.keypoints or []), annotation.bbox
        if len(values) % 3 or (names and len(values) != 3 * len(names)):
            expected = f"each of {len(names)} points" if names else "each point"
            raise UserError(
                f"{location}: has {len(values)} numbers; expected x, y, visibility for {expected}"
            )
        if (entry := images.get(annotation.image_id)) is None:
            raise UserError(f"{location}: no image has the id {annotation.image_id}")
        path = entry.path if entry.path and os.path.isfile(file.parent / entry.path) else None
        image = find_image(location, path or entry.file_name, directories)
        rows = values.reshape(-1, 3)
        points = np.where(rows[:, 2:] > 0, rows[:, :2], np.nan)
        box = Box(*bbox) if bbox and min(bbox[2:]) > 0 else None
        size = (entry.width, entry.height) if entry.width and entry.height else None
        group = get_group_key(image.path)
        return FaceRecord(image, points, group, box, labeled_size=size, visibility=rows[:, 2])

    faces = parse_faces(parse_face, entries)
    decode_visibility_flags(faces)
    indices = [str(index) for index in range(len(faces[0].points))]
    layout = get_layout_by_names(names or indices, file) if indices else NO_POINTS
    return FaceSet(faces, layout, skipped=skipped)


def _index_images(document: Document, file: Path) -> dict[int | str, ImageEntry]:
    """Raises if two images have one ID, which CVAT gives to names that differ only in suffix."""
    images: dict[int | str, ImageEntry] = {}
    errors = [
        UserError(
            f"{file}, images[{index}]: two images have the id {entry.id}, {first.file_name} and "
            f"{entry.file_name}; rename one of them and export again"
        )
        for index, entry in enumerate(document.images)
        if (first := images.setdefault(entry.id, entry)).file_name != entry.file_name
    ]
    if errors:
        raise LabelErrors(errors)
    return images


def _attach_rectangles(
    document: Document, images: dict[int | str, ImageEntry], file: Path
) -> set[Hashable]:
    """Gives Label Studio's keypoints the box of their rectangle. Returns those rectangles' `id`s.

    Its export has one annotation per rectangle, but merges all keypoints of an image into one.
    """
    rectangles, used, merged_images = defaultdict(list), set(), {}
    for item in document.annotations:
        if item.bbox and not item.keypoints:
            shape = BoxShape(
                str(item.category_id), Box(*item.bbox), id(item), bool(item.segmentation)
            )
            rectangles[item.image_id].append(shape)
    face_counts = Counter(item.image_id for item in document.annotations if item.keypoints)
    for item in document.annotations:
        if not (item.keypoints and item.bbox and (boxes := rectangles[item.image_id])):
            continue
        corners = [item.bbox[:2], (item.bbox[0] + item.bbox[2], item.bbox[1] + item.bbox[3])]
        matches = find_enclosing_boxes([PointShape("", corners)], boxes)
        # Points from two faces fit in neither rectangle.
        counts = Counter(box.label for box in boxes)
        if max(counts[box.label] for box in matches or boxes) > face_counts[item.image_id]:
            merged_images[item.image_id] = images.get(item.image_id)
        elif matches:
            smallest = min(matches, key=lambda match: match.box.side)
            item.bbox = smallest.box
            used.add(smallest.group)
    if merged_images:
        entry = next(iter(merged_images.values()))
        raise UserError(
            f"{file}: {len(merged_images)} image(s) have several faces, such as "
            f"{entry.file_name if entry else 'one without an entry'}, but Label Studio's COCO "
            "export keeps only one face's points per image; export as JSON instead"
        )
    return used


def _select_annotations(document: Document, file: Path) -> list[tuple[str, Annotation]]:
    """Returns the face annotations with their locations."""
    entries = [
        (f"{file}, annotations[{index}]", item)
        for index, item in enumerate(document.annotations)
        if not item.iscrowd
    ]
    if any(item.face_kpts for _, item in entries):
        entries = [(location, item) for location, item in entries if item.face_valid]
        for _, item in entries:
            item.category_id, item.keypoints, item.bbox = "face_kpts", item.face_kpts, item.face_box
    selected = [(location, item) for location, item in entries if item.keypoints]
    if not selected and len({item.category_id for _, item in entries}) == 1:
        selected = [(location, item) for location, item in entries if item.bbox]
    if not selected:
        raise UserError(f"{file}: has neither keypoints nor boxes of a single category")
    return selected


def _list_image_roots(file: Path) -> list[Path]:
    subset, root = file.stem.split("keypoints_")[-1], file.parent.parent
    directories = [file.parent, file.parent / "images", root / "images" / subset, root / "images"]
    directories += [root / subset, root]
    if split := re.search("wholebody_(train|val)", file.stem):
        directories += [path / f"{split[1]}2017" for path in (file.parent, root, root / "images")]
    return directories


@contextmanager
def open_writer(stream: IO[str], directory: Path, schema: OutputSchema) -> Iterator[Writer]:
    """Streams annotations in the variant that CVAT imports, and writes the image list last."""
    names = schema.layout.points
    category = {"id": 1, "name": CLASS_NAME, "supercategory": "", "keypoints": names}
    categories = json.dumps([{**category, "skeleton": []}])
    info = json.dumps({"description": "Model-labeled by kp_tf"})
    stream.write(f'{{"info": {info},\n"categories": {categories},\n"annotations": [')
    images: list[str] = []
    names_by_stem: dict[Path, Path] = {}
    face_count = 0

    def write(prediction: Prediction) -> None:
        nonlocal face_count
        source, (width, height) = prediction.source, prediction.size
        if (
            other := names_by_stem.setdefault(source.name.with_suffix(""), source.name)
        ) != source.name:
            logger.warning(
                f"{source.path}: CVAT cannot import it together with {other}, because it ignores "
                "suffixes; rename one of them"
            )
        # CVAT matches `file_name` against the ends of its paths, so it must be the short name.
        paths = {"file_name": source.name.as_posix(), "path": source.get_path_from(directory)}
        # The empty URL makes `detect_origin` treat the file as CVAT's.
        image = {"id": len(images) + 1, **paths, "width": width, "height": height, "flickr_url": ""}
        images.append(json.dumps(image))
        for face in prediction.faces:
            face_count += 1
            points = round_values(face.points + CORNER_ORIGIN)
            flagged = zip(points, face.get_visibility_flags(), strict=True)
            annotation = {
                "id": face_count,
                "image_id": image["id"],
                "category_id": category["id"],
                "keypoints": [value for point, flag in flagged for value in (*point, flag)],
                "num_keypoints": len(points),
                "bbox": round_values(np.add(face.box, [CORNER_ORIGIN, CORNER_ORIGIN, 0, 0])),
                "area": round_values(face.box.width * face.box.height),
                "segmentation": [],
                "iscrowd": 0,
                "score": round_values(face.score),
            }
            stream.write((",\n" if face_count > 1 else "\n") + json.dumps(annotation))

    yield write
    stream.write('\n],\n"images": [\n' + ",\n".join(images) + "\n]}\n")


def format_cvat_skeleton(schema: OutputSchema) -> str:
    """Returns the JSON for the Raw tab of CVAT's label editor, shaped like the mean face."""
    face, names = schema.mean_face, schema.layout.points
    positions = 50 + 90 * (face.points - face.box.center) / (face.box.side or 1)  # Of 100 x 100.
    circles = (
        f'<circle r="0.75" cx="{x:.2f}" cy="{y:.2f}" data-type="element node" '
        f'data-element-id="{number}" data-node-id="{number}" data-label-name="{escape(name)}">'
        "</circle>"
        for number, (name, (x, y)) in enumerate(zip(names, positions, strict=True), 1)
    )
    sublabels = [{"name": name, "type": "points", "attributes": []} for name in names]
    label = {"name": CLASS_NAME, "type": "skeleton", "attributes": [], "sublabels": sublabels}
    return json.dumps([{**label, "svg": "\n".join(circles)}], indent=1) + "\n"
