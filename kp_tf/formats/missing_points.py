"""Recognizes the sentinel coordinates that mark a point as missing."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.coordinates import ImageFrame
from kp_tf.formats.records import FaceRecord
from kp_tf.geometry import Box

# The magnitudes that mark a missing point even in one coordinate.
SENTINELS = (99, 100, 999, 1000, 9999, 10_000, 32_767, 32_768, 65_535, 99_999, 999_999)
MIN_POSITIVE_SENTINEL, MAX_COORDINATE = 999, 10**6
# A sentinel is this far from the face's other points, in face sizes, outside and inside the image.
MIN_OUTSIDE_DISTANCE, MIN_INSIDE_DISTANCE = 0.5, 3


def mask_missing_points(faces: Sequence[FaceRecord]) -> None:
    """Sets points to NaN in place: (0, 0), (-1, -1), and values like -999 far from their face."""
    if not faces or not faces[0].points.size:
        return
    points = np.array([face.points for face in faces])
    x, y = points[..., 0], points[..., 1]
    is_missing = (x == y) & ((x == 0) | (x == -1)) | (abs(points) >= MAX_COORDINATE).any(axis=2)
    is_extreme = (points < -1) | (points >= MIN_POSITIVE_SENTINEL)
    is_candidate = (is_extreme & ((x == y)[..., None] | np.isin(abs(points), SENTINELS))).any(
        axis=2
    )
    for row in np.flatnonzero((is_missing | is_candidate).any(axis=1)).tolist():
        face, mask = faces[row], is_missing[row]
        others = points[row, ~(mask | is_candidate[row] | np.isnan(x[row]))]
        for index in np.flatnonzero(is_candidate[row] & ~mask):
            mask[index] = _is_sentinel(points[row, index], others, face)
        has_default_box = face.box == Box.from_points(face.points)
        face.points = np.where(mask[:, None], np.nan, face.points)
        if has_default_box:
            face.box = Box.from_points(face.points) if face.has_points else None


def _is_sentinel(point: np.ndarray, others: np.ndarray, face: FaceRecord) -> bool:
    if len(others) < 3 and not np.isin(abs(point), SENTINELS).any():
        return False
    if len(others):
        distance = np.maximum(others.min(axis=0) - point, point - others.max(axis=0)).max()
        size = np.ptp(others, axis=0).max()
        if distance <= MIN_OUTSIDE_DISTANCE * size:
            return False
        if point[0] == point[1] and len(others) > 2 and distance > MIN_INSIDE_DISTANCE * size:
            return True
    if point.min() < -1:
        return True
    with suppress(UserError):  # Unreadable images are reported together when they are loaded.
        is_outside = point > ImageFrame.from_image(face.image).size
        # If the other points are outside too, the labels have another scale.
        return bool(is_outside.any() and (others < point.max() / 1.5).all())
    return False
