"""Procedural grayscale faces, seeded by their index, for training without a download."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from kp_tf.config.schema import ImageMode
from kp_tf.errors import UserError
from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.layouts import SYNTHETIC

PREFIX = "synthetic:"
MAX_FACES = 100_000
IMAGE_SIZE = 128
# Relative to the head's center, in units of its radius.
MEAN_SHAPE = np.array([[-0.38, -0.25], [0.38, -0.25], [0, 0.15], [-0.32, 0.52], [0.32, 0.52]])


@dataclass(frozen=True)
class SyntheticImage:
    """`colors` has the gray levels of the background, the skin and the features."""

    name: str
    center: np.ndarray
    radius: float
    points: np.ndarray
    colors: np.ndarray

    def read_bytes(self) -> bytes:
        return np.r_[self.center, self.radius, self.points.ravel(), self.colors].tobytes()

    def decode(self, mode: ImageMode = "L") -> np.ndarray:
        background, skin, feature = self.colors.tolist()
        image = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), background)
        draw = ImageDraw.Draw(image)
        right_eye, left_eye, nose, *mouth = self.points.round().tolist()
        draw.circle(self.center.tolist(), self.radius, fill=skin)
        for eye in (right_eye, left_eye):
            draw.circle(eye, round(0.16 * self.radius), fill=255)
            draw.circle(eye, round(0.08 * self.radius), fill=feature)
        draw.circle(nose, round(0.09 * self.radius), fill=(skin + feature) // 2)
        draw.line([tuple(corner) for corner in mouth], fill=feature, width=3)
        return np.asarray(image)


def generate_faces(source: str) -> FaceSet:
    """Returns the first N faces for the source `synthetic:N`."""
    count = source.removeprefix(PREFIX)
    if not count.isdecimal() or not 0 < int(count) <= MAX_FACES:
        raise UserError(f"{source}: expected a face count up to {MAX_FACES}, as in {PREFIX}2000")
    return FaceSet([_generate_face(index) for index in range(int(count))], SYNTHETIC)


def _generate_face(index: int) -> FaceRecord:
    rng = np.random.default_rng(index)
    center = IMAGE_SIZE * rng.uniform(0.35, 0.65, 2)
    radius = IMAGE_SIZE * rng.uniform(0.22, 0.36)
    roll = rng.uniform(-0.4, 0.4)
    rotation = np.array([[np.cos(roll), np.sin(roll)], [-np.sin(roll), np.cos(roll)]])
    points = center + radius * rng.normal(MEAN_SHAPE, 0.04) @ rotation
    colors = rng.integers([0, 130, 0], [110, 220, 60])
    # The name is hashed to assign the split, so changing it changes the validation set.
    image = SyntheticImage(f"cartoon {index}", center, radius, points, colors)
    return FaceRecord(image, points, image.name)
