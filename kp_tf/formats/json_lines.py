"""JSON lines with one object per face: the default output of `kp-tf predict`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from kp_tf.errors import UserError
from kp_tf.formats.image_search import find_image
from kp_tf.formats.parsing import parse_faces, parse_json, read_head, read_lines
from kp_tf.formats.predictions import OutputSchema, Prediction, Writer, is_page, skip_later_pages
from kp_tf.formats.records import FaceRecord, FaceSet, get_group_key
from kp_tf.geometry import Box
from kp_tf.layouts import get_layout_by_count, get_layout_by_names


class FaceLine(BaseModel, defer_build=True):
    file: str
    points: list[tuple[FiniteFloat, FiniteFloat] | None] = Field(min_length=1)
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    names: tuple[str, ...] = ()
    frame: int | None = None


def matches_format(file: Path) -> bool:
    return '"file"' in (head := read_head(file)) and '"points"' in head


def read_labels(file: Path) -> FaceSet:
    name_lists, pages = set(), []

    def parse_face(location: str, text: str) -> FaceRecord:
        line = parse_json(text, FaceLine, "face record", location)
        if line.frame is not None and not is_page(line.file):
            raise UserError(f"{location}: refers to a video frame, but labels require an image")
        if line.names and len(line.names) != len(line.points):
            raise UserError(f"{location}: {len(line.names)} names for {len(line.points)} points")
        name_lists.add(line.names)
        pages.append((location, line.frame))
        image = find_image(location, line.file, [file.parent])
        points = np.array([point or (np.nan, np.nan) for point in line.points])
        return FaceRecord(image, points, get_group_key(image.path), line.box and Box(*line.box))

    faces, skipped = skip_later_pages(parse_faces(parse_face, read_lines(file)), pages)
    if len(name_lists) != 1:
        raise UserError(f"{file}: " + ("its faces have different layouts" if faces else "is empty"))
    if not faces:
        raise UserError(f"{skipped[0].location}: {skipped[0].reason}")
    names, count = name_lists.pop(), len(faces[0].points)
    layout = get_layout_by_names(names, file) if names else get_layout_by_count(count)
    return FaceSet(faces, layout, skipped=skipped)


@contextmanager
def open_writer(stream: IO[str], directory: Path, schema: OutputSchema) -> Iterator[Writer]:
    """Writes one line per face, with image paths relative to `directory`."""

    def write(prediction: Prediction) -> None:
        location = prediction.get_location(directory)
        stream.writelines(json.dumps(location | face.record) + "\n" for face in prediction.faces)
        stream.flush()

    yield write
