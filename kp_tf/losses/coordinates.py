"""Losses on keypoint coordinates."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kp_tf.backend import Tensor

# A distance is smoothed below this value, because its gradient at zero is NaN.
DISTANCE_EPSILON = 1e-4

register = keras.saving.register_keras_serializable("kp_tf")


class CoordinateLoss(keras.losses.Loss):
    """Base class for losses on the error of each keypoint. A subclass implements `penalize`."""

    def __init__(self, normalization: float = 1, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.normalization = normalization

    def penalize(self, errors: Tensor) -> Tensor:
        """Maps (batch, points, 2) errors to (batch, points) losses."""
        raise NotImplementedError

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        errors, valid_mask = compute_masked_errors(y_true, y_pred)
        return average_valid(self.penalize(errors / self.normalization), valid_mask)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"normalization": self.normalization}


@register
class MaskedMeanSquaredError(CoordinateLoss):
    """The mean squared error of the labeled coordinates.

    Args:
        normalization: Errors are divided by this length, such as the image's size.
    """

    def penalize(self, errors: Tensor) -> Tensor:
        return ops.mean(ops.square(errors), axis=2)


@register
class MaskedMeanAbsoluteError(CoordinateLoss):
    """The mean absolute error of the labeled coordinates.

    Args:
        normalization: Errors are divided by this length, such as the image's size.
    """

    def penalize(self, errors: Tensor) -> Tensor:
        return ops.mean(ops.abs(errors), axis=2)


@register
class MaskedMeanDistance(CoordinateLoss):
    """The mean Euclidean distance of the labeled keypoints, which is the numerator of NME.

    Args:
        normalization: Errors are divided by this length, such as the image's size.
    """

    def penalize(self, errors: Tensor) -> Tensor:
        return compute_smooth_norm(errors[..., 0], errors[..., 1])


@register
class MaskedWingLoss(CoordinateLoss):
    """The wing loss of Feng et al. (2018), which is logarithmic near zero and L1 beyond.

    Args:
        width: The error at which the loss becomes linear.
        curvature: The scale of the logarithmic part.
        normalization: Errors are divided by this length first, such as the image's size.
    """

    def __init__(
        self, width: float = 10, curvature: float = 2, normalization: float = 1, **kwargs: Any
    ) -> None:
        super().__init__(normalization, **kwargs)
        self.width, self.curvature = width, curvature

    def penalize(self, errors: Tensor) -> Tensor:
        magnitude = ops.abs(errors)
        logarithmic = self.width * ops.log1p(magnitude / self.curvature)
        linear = magnitude - self.width + self.width * math.log1p(self.width / self.curvature)
        return ops.mean(ops.where(magnitude < self.width, logarithmic, linear), axis=2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"width": self.width, "curvature": self.curvature}


@register
class GapLoss(MaskedMeanDistance):
    """The mean error of the vectors between pairs of keypoints, such as upper and lower eyelids.

    Args:
        pairs: The two keypoint indices of each pair.
        normalization: Errors are divided by this length, such as the image's size.
    """

    def __init__(
        self, pairs: Sequence[Sequence[int]], normalization: float = 1, **kwargs: Any
    ) -> None:
        super().__init__(normalization, **kwargs)
        self.pairs = [list(pair) for pair in pairs]

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        first, second = np.transpose(self.pairs)
        true_gaps, predicted_gaps = (
            ops.take(points, first, axis=1) - ops.take(points, second, axis=1)
            for points in (to_points(y_true), to_points(y_pred))
        )
        return super().call(true_gaps, predicted_gaps)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"pairs": self.pairs}


def to_points(values: Tensor) -> Tensor:
    """Converts (batch, points, 2) or (batch, 2 * points) to float32 (batch, points, 2)."""
    values = ops.cast(values, "float32")
    return values if len(values.shape) == 3 else ops.reshape(values, (-1, values.shape[1] // 2, 2))


def compute_masked_errors(y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the errors, which are zero where unlabeled, and the (batch, points) valid mask."""
    y_true, y_pred = to_points(y_true), to_points(y_pred)
    valid_mask = ~ops.any(ops.isnan(y_true), axis=2)
    return y_pred - ops.where(valid_mask[..., None], y_true, y_pred), valid_mask


def compute_smooth_norm(x: Tensor, y: Tensor) -> Tensor:
    return ops.sqrt(ops.square(x) + ops.square(y) + DISTANCE_EPSILON**2) - DISTANCE_EPSILON


def average_valid(losses: Tensor, valid_mask: Tensor) -> Tensor:
    """Reduces (batch, n) losses to (batch,), whose mean is the mean of the valid losses."""
    sums = ops.sum(ops.where(valid_mask, losses, 0), axis=1)
    return normalize_sums(sums, ops.sum(ops.cast(valid_mask, "float32")))


def normalize_sums(sums: Tensor, count: Tensor) -> Tensor:
    """Scales (batch,) sums so that Keras's mean over the batch equals their total over `count`."""
    return sums * (ops.cast(ops.shape(sums)[0], "float32") / ops.maximum(count, 1))
