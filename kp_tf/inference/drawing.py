"""Draws predicted faces on an image."""

import warnings
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from kp_tf.images.loading import ImageSource, load_image
from kp_tf.inference.face import Face

# Indexed by face ID, so that a track keeps its color.
FACE_COLORS = ("#00ff66", "#00d5ff", "#4060ff", "#ff30f0", "#ffee00")
# In the order of `Pose.axes`.
AXIS_COLORS = ("#ff3030", "#20c020", "#3070ff")
# Fractions of the face size.
DOT_RADIUS, AXIS_LENGTH = 0.012, 0.45


def draw(photo: ImageSource, faces: Iterable[Face]) -> Image.Image:
    """Draws each face's keypoints, and its pose axes if the layout supports pose estimation.

    Args:
        photo: The source image, in any form that `Landmarker` accepts. It is not modified.
        faces: The result of a `Landmarker` or `Tracker` call.

    Returns:
        An RGB Pillow image. `np.asarray` converts it to (height, width, 3) uint8.

    Raises:
        UserError: The image cannot be read.
    """
    image = Image.fromarray(load_image(photo, "RGB", warnings.warn))
    canvas = ImageDraw.Draw(image)
    for face in faces:
        radius = max(1, round(DOT_RADIUS * face.box.side))
        if face.has("pose"):
            nose = face["nose_tip"]
            ends = nose + AXIS_LENGTH * face.box.side * face.pose.axes()[:, :2]
            for end, color in zip(ends, AXIS_COLORS, strict=True):
                canvas.line(np.r_[nose, end].tolist(), color, radius)
        for point in face.points.round().tolist():
            canvas.circle(point, radius, FACE_COLORS[face.id % len(FACE_COLORS)])
    return image
