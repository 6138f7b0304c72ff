"""Label Studio's JSON: one task per image, with coordinates in percent of the image size."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

import numpy as np
from pydantic import BaseModel, FiniteFloat, RootModel

from kp_tf.errors import UserError
from kp_tf.formats.annotations import (
    BoxShape,
    ImageAnnotation,
    PointShape,
    assemble_faces,
    rotate_box,
)
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import parse_json, read_text
from kp_tf.formats.predictions import CLASS_NAME, OutputSchema, Prediction, Writer
from kp_tf.formats.records import FaceSet, SkippedLabel
from kp_tf.geometry import Box, round_values
from kp_tf.images.loading import IMAGE_SUFFIXES, ImageFile

LOCAL_FILES_URL = "/data/local-files/?d="
# Label Studio prepends this to the name of an uploaded file.
UPLOAD_PREFIX = re.compile(r"/[0-9a-f]{8}-(?=[^/]+$)")
# The writer's region IDs end in the point index. Exports keep them, but list no label order.
POINT_ID = re.compile(r"face\d+_(\d{1,9})")
# A point's displayed size, in percent of the image width.
POINT_WIDTH = 0.2


class RegionValue(BaseModel, defer_build=True):
    x: FiniteFloat | None = None
    y: FiniteFloat | None = None
    width: FiniteFloat = 0
    height: FiniteFloat = 0
    rotation: FiniteFloat = 0
    keypointlabels: list[str] = []
    rectanglelabels: list[str] = []
    labels: list[str] = []


class Region(BaseModel, defer_build=True):
    type: str
    id: str | int | None = None
    parentID: str | int | None = None
    from_id: str | int | None = None
    to_id: str | int | None = None
    original_width: int = 0
    original_height: int = 0
    value: RegionValue = RegionValue()


class Annotation(BaseModel, defer_build=True):
    result: list[Region] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class Task(BaseModel, defer_build=True):
    data: dict[str, Any]
    annotations: list[Annotation] = []
    predictions: list[Annotation | int] = []  # An export may contain only their IDs.


def matches_format(file: Path) -> bool:
    text = read_text(file)
    return '"keypointlabels"' in text or ('"keypoint"' in text and '"from_name"' in text)


def read_labels(file: Path) -> FaceSet:
    """Reads the annotations, or the latest predictions if no task is annotated."""
    if '"data"' not in (text := read_text(file)):
        raise UserError(f"{file}: has no task data; export as JSON, not JSON-MIN")
    tasks = parse_json(text, RootModel[list[Task]], "Label Studio JSON", file).root
    is_annotated = any(task.annotations for task in tasks)
    entries, skipped = [], []
    for index, task in enumerate(tasks):
        items = task.annotations if is_annotated else task.predictions[-1:]
        accepted = [
            item for item in items if isinstance(item, Annotation) and not item.was_cancelled
        ]
        accepted = [item for item in accepted if item.ground_truth] or accepted
        location = f"{file}, [{index}]"
        entries += [(location, file.parent, task, item.result) for item in accepted if item.result]
        if not any(item.result for item in accepted):
            skipped.append(SkippedLabel(location, "is a skipped or unannotated task", 0))
    point_indices = {
        name: int(match[1])
        for *_, regions in entries
        for region in regions
        if (match := POINT_ID.fullmatch(str(region.id)))
        for name in region.value.keypointlabels
    }
    label_order = sorted(point_indices, key=point_indices.__getitem__)
    face_set = assemble_faces(_parse_image, entries, file, label_order)
    return replace(face_set, skipped=[*skipped, *face_set.skipped])


def _parse_image(
    location: str, directory: Path, task: Task, regions: list[Region]
) -> ImageAnnotation:
    image = _find_task_image(location, directory, task.data)
    sizes = ((region.original_width, region.original_height) for region in regions)
    width, height = next(filter(all, sizes), None) or image.read_size()
    # A `Labels` tag stores a region's label in a separate entry with the same ID.
    labels = {region.id: region.value.labels for region in regions if region.type == "labels"}
    box_ids = {region.id for region in regions if region.type.startswith("rectangle")} - {None}
    links = [(region.id, region.parentID) for region in regions]
    links += [(region.from_id, region.to_id) for region in regions if region.type == "relation"]
    parents = {child: box for link in links for child, box in (link[::-1], link) if box in box_ids}

    shapes, boxes = [], []
    for region in (item for item in regions if item.type.startswith(("keypoint", "rectangle"))):
        value = region.value
        label = (value.keypointlabels or value.rectanglelabels or labels.get(region.id) or [""])[0]
        if value.x is None or value.y is None:
            raise UserError(f"{location}: the region '{label or region.id}' has no x and y")
        x, y = value.x * width / 100, value.y * height / 100
        if region.type.startswith("rectangle"):
            box = Box(x, y, value.width * width / 100, value.height * height / 100)
            boxes.append(BoxShape(label, rotate_box(box, value.rotation, (x, y)), region.id))
        elif label:
            linked_box = None if region.id is None else parents.get(region.id)
            group = region.parentID if region.parentID in box_ids else linked_box
            shapes.append(PointShape(label, [(x, y)], group))
        else:
            raise UserError(f"{location}: the point '{region.id}' has no label")
    return ImageAnnotation(location, image, shapes, boxes, (width, height))


def _find_task_image(location: str, directory: Path, data: dict[str, Any]) -> ImageFile:
    """Uses the writer's `file` key, or else finds a local image by the path of the task's URL."""
    if isinstance(name := data.get("file"), str) and (directory / name).is_file():
        return ImageFile(directory / name)
    urls = (url.replace(LOCAL_FILES_URL, "/") for url in data.values() if isinstance(url, str))
    paths = (unquote(re.sub(r"^\w+://[^/]*|\?.*", "", url)) for url in urls)
    path = next((path for path in paths if Path(path).suffix.lower() in IMAGE_SUFFIXES), None)
    if path is None:
        raise UserError(f"{location}: the task data has no image URL")
    with suppress(UserError):
        return find_image(location, path, [directory])
    return find_image(location, UPLOAD_PREFIX.sub("/", path), [directory])


@contextmanager
def open_writer(stream: IO[str], directory: Path, schema: OutputSchema) -> Iterator[Writer]:
    """Writes one task per image. Exports preserve its `file` key, which locates the image."""
    separator = "\n"

    def write(prediction: Prediction) -> None:
        nonlocal separator
        source = prediction.source
        # The URL starts at the inputs' directory, which must be in Label Studio's document root.
        parts = Path(os.path.abspath(source.path)).parts[1:][-len(source.name.parts) - 1 :]
        url = LOCAL_FILES_URL + quote(os.fsencode("/".join(parts)))
        regions = list(_create_regions(prediction, schema.layout.points))
        score = round_values(min((face.score for face in prediction.faces), default=0))
        task = {
            "data": {"image": url, "file": source.get_path_from(directory)},
            "predictions": [{"model_version": "kp_tf", "score": score, "result": regions}],
        }
        stream.write(separator + json.dumps(task))
        separator = ",\n"

    stream.write("[")
    yield write
    stream.write("\n]\n")


def _create_regions(prediction: Prediction, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields each face's rectangle, and as its children the points inside the image."""

    def create_region(id: str, control: str, type: str, label: str, **value: float) -> dict:
        return {
            **{"id": id, "type": type, "from_name": control, "to_name": "image"},
            **{"original_width": prediction.size[0], "original_height": prediction.size[1]},
            "value": {**value, type: [label]},
        }

    for face in prediction.faces:
        points, (start, end) = prediction.to_relative_coordinates(face)
        box = round_values(100 * np.r_[start, end - start], 5)
        box_id, value = f"face{face.id}", dict(zip(("x", "y", "width", "height"), box, strict=True))
        yield create_region(box_id, "box", "rectanglelabels", CLASS_NAME, **value)
        for index, (x, y) in enumerate(round_values(100 * points, 5)):
            if not np.isnan(x):
                point_id, value = f"{box_id}_{index}", {"x": x, "y": y, "width": POINT_WIDTH}
                region = create_region(point_id, "points", "keypointlabels", names[index], **value)
                yield {**region, "parentID": box_id}


def format_interface(schema: OutputSchema) -> str:
    """Returns the XML for a project's Labeling Interface."""
    labels = "".join(
        f'    <Label value="{escape(name)}" model_index="{index}"/>\n'
        for index, name in enumerate(schema.layout.points)
    )
    return (
        '<View>\n  <Image name="image" value="$image" zoom="true" zoomControl="true"/>\n'
        '  <RectangleLabels name="box" toName="image">'
        f'<Label value="{CLASS_NAME}"/></RectangleLabels>\n'
        f'  <KeyPointLabels name="points" toName="image">\n{labels}  </KeyPointLabels>\n</View>\n'
    )
