"""The detector's loss. Intermediate tensors have the axes batch, row, column and face."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kp_tf.backend import Tensor
from kp_tf.config.defaults import DETECTOR_STRIDE
from kp_tf.losses.coordinates import normalize_sums, register

# A cell is positive within this radius of a face's center: the larger of a fraction of a cell and a
# fraction of the face. Up to IGNORE_FACTOR times that radius, its classification is ignored.
CELL_RADIUS, FACE_RADIUS, IGNORE_FACTOR = 0.75, 0.2, 1.5
# In a partly annotated image, only cells within this many side lengths of a face are negatives.
NEGATIVE_RADIUS = 0.8
FOCAL_GAMMA = 1.5
AXIS_WEIGHT = 1.5
# A box without keypoints is assumed to be upright, which is only approximately true.
UNKNOWN_ROLL_WEIGHT = 0.5


class DetectionSums(NamedTuple):
    """Each image's loss terms, absolute error in pixels and number of regressed values."""

    cells: Tensor
    axes: Tensor
    absolute_error: Tensor
    value_count: Tensor


@register
class DetectionLoss(keras.losses.Loss):
    """A focal loss (Lin et al., 2017) on every cell, plus the relative L1 error of each face.

    `y_true` is (batch, faces, 7): the center's x and y and the half axis's x and y, all NaN for
    padding; whether the face is a positive; whether its roll is known; and whether the image is
    fully annotated. `y_pred` is (batch, rows, columns, 5): the offset from the cell's center to the
    face's, the half axis, and the logit.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        sums = compute_detection_sums(y_true, y_pred)
        return normalize_sums(sums.cells + sums.axes, ops.sum(sums.value_count))


def get_cell_centers(rows: int, columns: int) -> np.ndarray:
    """Returns the (rows, columns, 2) centers of a detector's cells, in pixels."""
    indices = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1)
    return ((indices + 0.5) * DETECTOR_STRIDE - 0.5).astype(np.float32)


def compute_detection_sums(y_true: Tensor, y_pred: Tensor) -> DetectionSums:
    """Computes the unnormalized terms of `DetectionLoss`, each (batch,)."""
    faces, is_fully_annotated = y_true[:, None, None], y_true[:, :1, None, 6] > 0
    is_positive, has_roll = faces[..., 4] > 0, ops.nan_to_num(faces[..., 5])
    cell_centers = get_cell_centers(*y_pred.shape[1:3])
    offsets = ops.nan_to_num(faces[..., :2], nan=1e6) - cell_centers[:, :, None]
    half_axes = ops.nan_to_num(faces[..., 2:4], nan=1.0)
    sides, distances = 2 * ops.norm(half_axes, axis=-1), ops.norm(offsets, axis=-1)
    radii = distances / ops.maximum(CELL_RADIUS * DETECTOR_STRIDE, FACE_RADIUS * sides)

    positive_mask = ops.any((radii < 1) & is_positive, axis=3)
    ignore_mask = ops.any(
        (radii < IGNORE_FACTOR) | (~is_positive & (distances < sides / 2)), axis=3
    )
    is_near_face = ops.any(distances < NEGATIVE_RADIUS * sides + DETECTOR_STRIDE / 2, axis=3)
    valid_mask = positive_mask | (~ignore_mask & (is_near_face | is_fully_annotated))
    error_logits = ops.where(positive_mask, -y_pred[..., 4], y_pred[..., 4])
    focal = ops.exp(-FOCAL_GAMMA * ops.softplus(-error_logits)) * ops.softplus(error_logits)

    # Each cell regresses its nearest face, and the weights of each face's cells sum to 1.
    is_nearest = (radii == ops.min(radii, axis=3, keepdims=True)) & (radii < IGNORE_FACTOR)
    weights = ops.cast(is_nearest, "float32")
    weights /= ops.maximum(ops.sum(weights, axis=(1, 2), keepdims=True), 1)
    predicted = y_pred[:, :, :, None]
    residuals, directions = predicted[..., 2:4] - half_axes, half_axes * 2 / sides[..., None]
    size_errors = ops.sum(residuals * directions, axis=-1)
    roll_errors = residuals[..., 1] * directions[..., 0] - residuals[..., 0] * directions[..., 1]
    errors = ops.sum(ops.abs(predicted[..., :2] - offsets), axis=-1) + ops.abs(size_errors)
    errors = weights * (errors + ops.maximum(has_roll, UNKNOWN_ROLL_WEIGHT) * ops.abs(roll_errors))
    return DetectionSums(
        cells=ops.sum(ops.where(valid_mask, focal, 0), axis=(1, 2)),
        axes=AXIS_WEIGHT * ops.sum(errors / sides, axis=(1, 2, 3)),
        absolute_error=ops.sum(errors, axis=(1, 2, 3)),
        value_count=4 * ops.sum(weights, axis=(1, 2, 3)),
    )
