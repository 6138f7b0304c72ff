"""Losses on the intermediate outputs of the heatmap and spatial heads."""

from typing import Any

import keras
from keras import ops

from kp_tf.backend import Tensor
from kp_tf.geometry import compute_cell_centers
from kp_tf.losses.coordinates import average_valid, compute_smooth_norm, register


class GaussianTargetLoss(keras.losses.Loss):
    """Base class for losses that weight a feature map's cells by a Gaussian at each keypoint."""

    def __init__(self, image_size: tuple[int, int], sigma: float = 1, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.image_size, self.sigma = tuple(image_size), sigma

    def compute_log_gaussians(self, y_true: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Returns log probabilities, (batch, points, rows, 1) and (batch, points, 1, columns)."""

        def compute_axis(cells: int, pixels: int, position: Tensor) -> Tensor:
            offsets = compute_cell_centers(cells, pixels) - ops.nan_to_num(position)[..., None]
            return ops.log_softmax(-0.5 * ops.square(offsets * (cells / pixels / self.sigma)))

        (height, width), (rows, columns) = self.image_size, maps.shape[2:4]
        vertical = compute_axis(rows, height, y_true[..., 1])
        return vertical[..., None], compute_axis(columns, width, y_true[..., 0])[..., None, :]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"image_size": self.image_size, "sigma": self.sigma}


@register
class HeatmapLoss(GaussianTargetLoss):
    """The KL divergence of heatmaps from a Gaussian at each keypoint.

    `y_pred` is (batch, points, rows, columns) logits. Unlike a squared error, this loss does not
    vanish on a heatmap that is almost all background.

    Args:
        image_size: (height, width) of the image that the heatmaps cover.
        sigma: The Gaussian's standard deviation, in cells.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        vertical, horizontal = self.compute_log_gaussians(y_true, y_pred)
        flat_shape = (-1, y_pred.shape[1], y_pred.shape[2] * y_pred.shape[3])
        targets = ops.reshape(ops.exp(vertical) * ops.exp(horizontal), flat_shape)
        cross_entropy = -ops.sum(targets * ops.log_softmax(ops.reshape(y_pred, flat_shape)), axis=2)
        entropy = -sum(
            ops.sum(ops.exp(axis) * axis, axis=(2, 3)) for axis in (vertical, horizontal)
        )
        return average_valid(cross_entropy - entropy, ~ops.isnan(y_true[..., 0]))


@register
class VoteLoss(GaussianTargetLoss):
    """The error of each cell's own estimate of a keypoint, weighted by the cell's proximity.

    `y_pred` is the pair of x and y votes, each (batch, points, rows, columns) fractions of the
    image's longer side.

    Args:
        image_size: (height, width) of the image that the cells cover.
        sigma: The standard deviation of the Gaussian weights, in cells.
    """

    def call(self, y_true: Tensor, y_pred: tuple[Tensor, Tensor]) -> Tensor:
        vertical, horizontal = self.compute_log_gaussians(y_true, y_pred[0])
        x, y = ops.unstack(ops.nan_to_num(y_true)[:, :, None, None] / max(self.image_size), axis=-1)
        distances = compute_smooth_norm(y_pred[0] - x, y_pred[1] - y)
        losses = ops.sum(ops.exp(vertical) * ops.exp(horizontal) * distances, axis=(2, 3))
        return average_valid(losses, ~ops.isnan(y_true[..., 0]))


@register
class MaskedBinaryCrossentropy(keras.losses.Loss):
    """The cross-entropy of (batch, n) logits against probabilities, which are NaN if unlabeled."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        losses = ops.binary_crossentropy(ops.nan_to_num(y_true), y_pred, from_logits=True)
        return average_valid(losses, ~ops.isnan(y_true))
