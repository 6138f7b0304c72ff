"""LabelMe's JSON: one file per image, with one labeled point shape per keypoint."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from kp_tf.errors import UserError
from kp_tf.formats.annotations import BoxShape, ImageAnnotation, PointShape, assemble_faces
from kp_tf.formats.image_search import find_image, find_image_for_label
from kp_tf.formats.parsing import parse_json, read_text
from kp_tf.formats.records import FaceSet
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile


class Shape(BaseModel, str_strip_whitespace=True, coerce_numbers_to_str=True):
    label: str = Field(min_length=1)
    points: list[tuple[FiniteFloat, FiniteFloat]] = Field(min_length=1)
    group_id: int | None = None
    shape_type: str | None = None


class Document(BaseModel):
    shapes: list[Shape]
    path: str = Field(alias="imagePath")
    width: int | None = Field(None, alias="imageWidth")
    height: int | None = Field(None, alias="imageHeight")


def matches_format(file: Path) -> bool:
    return '"shapes"' in (text := read_text(file)) and '"point"' in text


def read_labels(*files: Path) -> FaceSet:
    source = files[0] if len(files) == 1 else files[0].parent
    return assemble_faces(_parse_image, zip(files), source)


def _find_image(file: Path, image_path: str) -> ImageFile:
    """`image_path` is stale if the image and its label file were renamed together."""
    same_stem_image = None
    try:
        image = find_image(str(file), image_path, [file.parent])
    except UserError:
        with suppress(UserError):
            return find_image_for_label(file)
        raise
    if image.path.stem != file.stem:
        with suppress(UserError):
            same_stem_image = find_image_for_label(file)
    if same_stem_image and not same_stem_image.path.samefile(image.path):
        raise UserError(
            f"{file}: its imagePath is '{image_path}', but it is named after "
            f"{same_stem_image.path.name}; correct imagePath, or rename the file"
        )
    return image


def _parse_image(file: Path) -> ImageAnnotation:
    document = parse_json(read_text(file), Document, "LabelMe JSON", file)
    image = _find_image(file, document.path)
    shapes, boxes = [], []
    for shape in document.shapes:
        if len(shape.points) == 1:
            shapes.append(PointShape(shape.label, shape.points, shape.group_id))
        elif shape.shape_type in ("rectangle", "polygon"):
            box = Box.from_points(np.array(shape.points))
            boxes.append(BoxShape(shape.label, box, shape.group_id, shape.shape_type == "polygon"))
    return ImageAnnotation(str(file), image, shapes, boxes, (document.width, document.height))
