"""`kp-tf inspect --model`: lists and draws the faces whose labels differ most from a model's."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kp_tf.config.schema import Crop
from kp_tf.errors import UserError
from kp_tf.formats.records import FaceSet
from kp_tf.geometry import Box, compute_crop_matrix, transform_points
from kp_tf.images.cropping import crop_image
from kp_tf.images.grids import LABEL_COLOR, PREDICTION_COLOR, tile_images
from kp_tf.labeling.disagreement import Disagreement, find_disagreements

TILE_CROP = Crop(width=320, height=320, region="box", margin=0.2)
CAPTION_HEIGHT = 30


def rank_faces(face_sets: Mapping[str, FaceSet], model: str) -> list[Disagreement]:
    """Returns the training and validation faces of all sources, by descending error ratio."""
    ranking = []
    for face_set in face_sets.values():
        ranking += find_disagreements(face_set.filter_splits("train", "validation"), model)
    if not ranking:
        raise UserError("this data has only test faces or faces without points")
    return sorted(ranking, key=lambda entry: -entry.ratio)


def format_ranking(ranking: Sequence[Disagreement], count: int) -> Iterator[str]:
    """Yields a heading, and a line for each of the first `count` faces."""
    median_ratio = np.median([entry.ratio for entry in ranking])
    yield (
        f"The {len(ranking[:count])} of {len(ranking)} faces whose labels differ most from the "
        f"model's predictions. A typical face's worst point is at {median_ratio:.1f}x the median."
    )
    for rank, entry in enumerate(ranking[:count], 1):
        yield f"{rank:4}. {entry.face.image.name}: {_describe_error(entry)}"


def draw_ranking(ranking: Sequence[Disagreement]) -> Image.Image:
    """Draws a grid of the faces, with a line from each label to its expected position."""
    return tile_images([_draw_tile(entry, rank) for rank, entry in enumerate(ranking, 1)])


def _describe_error(entry: Disagreement) -> str:
    return f"{entry.point_name} is {entry.error_px:.1f} px off, {entry.ratio:.1f}x the median"


def _draw_tile(entry: Disagreement, rank: int) -> Image.Image:
    valid_mask = ~np.isnan(entry.face.points[:, 0])
    labels, pixels = entry.face.points[valid_mask], entry.face.image.decode()
    box = Box.from_points(np.r_[labels, entry.expected])
    if len(labels) < 3:
        box = Box.from_frame(*pixels.shape[::-1])
    matrix = compute_crop_matrix(TILE_CROP, box)
    tile = Image.new("RGB", (TILE_CROP.width, TILE_CROP.height + CAPTION_HEIGHT))
    tile.paste(Image.fromarray(crop_image(pixels, matrix, TILE_CROP)))
    draw = ImageDraw.Draw(tile)
    pairs = np.stack([labels, entry.expected[valid_mask]], axis=1)
    for label, expected in transform_points(matrix, pairs).tolist():
        draw.line([*label, *expected], "yellow")
        draw.circle(expected, 1.5, fill=PREDICTION_COLOR)
        draw.circle(label, 1.5, fill=LABEL_COLOR)
    name = ascii(Path(entry.face.image.name).name[-48:])[1:-1]
    caption = f"{rank}. {name}\n{_describe_error(entry)}"
    draw.text((4, TILE_CROP.height + 2), caption, "white", spacing=3)
    return tile
