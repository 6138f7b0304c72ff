"""`DetectorModel`, which trains a face detector."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kp_tf.backend import Tensor
from kp_tf.layers.base import Batch
from kp_tf.losses.detection import compute_detection_sums, get_cell_centers
from kp_tf.models.augmented_model import AugmentedModel, Outputs, StepLosses


@keras.saving.register_keras_serializable("kp_tf")
class DetectorModel(AugmentedModel):
    """Wraps a detector with on-device augmentation. Compile it with `kp_tf.losses.DetectionLoss`.

    The model maps grayscale images to (batch, rows, columns, 5) cells, as that loss describes.

    Args:
        network: A model from `create_model(..., head="detector")`.
        metadata: `datasets.metadata`.
        augmentation: Layers that run in each step, starting with `kp_tf.layers.RandomSceneAffine`.
        weight_averaging: As for `KeypointModel`.
        source_names: As for `KeypointModel`.
    """

    label_keys = ("faces", "is_fully_annotated")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.track_losses(["cells", "axes"])

    def select_y_true(self, targets: Batch) -> Tensor:
        faces = targets["faces"]
        flags = targets["is_fully_annotated"][:, None, None] * ops.ones_like(faces[..., :1])
        return ops.concatenate([faces, flags], axis=2)

    def select_y_pred(self, outputs: Outputs) -> Tensor:
        return ops.concatenate([outputs["points"], outputs["confidence_logits"]], axis=3)

    def compute_step_losses(self, targets: Batch, outputs: Outputs, loss: Tensor) -> StepLosses:
        sums = compute_detection_sums(self.select_y_true(targets), self.select_y_pred(outputs))
        cells, axes, absolute_error, count = map(ops.sum, sums)
        totals = {"loss_cells": cells, "loss_axes": axes, "mae_crop_px": absolute_error}
        logs = {name: total / ops.maximum(count, 1) for name, total in totals.items()}
        return StepLosses(loss, logs | {"loss": loss}, count)

    def get_display_points(self, targets: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        cells = outputs["points"]
        axes = cells + np.pad(get_cell_centers(*cells.shape[1:3]), [(0, 0), (0, 0), (0, 2)])
        axes = ops.where(outputs["confidence_logits"] > 0, axes, math.nan)
        return get_axis_ends(targets["faces"]), get_axis_ends(axes)


def get_axis_ends(faces: Tensor) -> Tensor:
    """Returns (batch, ends, 2) for faces whose last axis starts with the center and half axis."""
    centers, half_axes = faces[..., :2], faces[..., 2:4]
    ends = ops.stack([centers - half_axes, centers + half_axes], axis=1)
    return ops.reshape(ends, (ops.shape(ends)[0], -1, 2))
