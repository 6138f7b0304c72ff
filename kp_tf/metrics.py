"""Keras metrics for keypoints.

`y_true` is (batch, points, 2) with NaN where unlabeled, and `y_pred` has the same shape or
(batch, 2 * points).

Example:
    ```python
    metric = kp_tf.metrics.NormalizedMeanError((0, 1))
    assert metric(np.array([[[0, 0], [50, 0]]]), np.array([[[0, 1], [50, 1]]])) == 2
    ```
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kp_tf.backend import Tensor
from kp_tf.layouts import Layout
from kp_tf.losses.coordinates import compute_masked_errors, register, to_points

__all__ = ["MeanDistance", "NormalizedMeanError"]


@register
class MeanDistance(keras.metrics.Mean):
    """The mean Euclidean distance of the labeled keypoints, in pixels."""

    def __init__(self, name: str = "mean_distance", dtype: str = "float32") -> None:
        super().__init__(name, dtype)
        # Lets EarlyStopping and ModelCheckpoint infer their `mode`.
        self._direction = "down"

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        errors, valid_mask = compute_masked_errors(y_true, y_pred)
        counts = ops.sum(ops.cast(valid_mask, "float32"), axis=1)
        means = ops.sum(ops.norm(errors, axis=2), axis=1) / ops.maximum(counts, 1)
        values, weights = self.normalize(means, counts, to_points(y_true))
        if sample_weight is not None:
            weights *= ops.reshape(ops.cast(sample_weight, "float32"), (-1,))
        super().update_state(values, weights)

    def normalize(self, means: Tensor, counts: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each face's value and weight, from its mean distance and labeled point count."""
        return means, counts

    def result(self) -> Tensor:
        return ops.where(ops.convert_to_tensor(self.count) > 0, super().result(), math.nan)


@register
class NormalizedMeanError(MeanDistance):
    """NME: each face's mean distance over the distance between its outer eye corners, in percent.

    Faces without both corners are skipped. The result is NaN if no face was counted.

    Args:
        layout: A layout such as `metadata.layout`, or the indices of the two corners. For a layout
            without eye corners, the normalizer is the longer side of the labeled keypoints' extent.
    """

    def __init__(
        self, layout: Layout | Sequence[int] | None, name: str = "nme", dtype: str = "float32"
    ) -> None:
        super().__init__(name, dtype)
        corners = layout.eye_corners if isinstance(layout, Layout) else layout
        self.eye_corners = tuple(corners) if corners else None

    def normalize(self, means: Tensor, counts: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor]:
        if self.eye_corners:
            lengths = ops.norm(
                y_true[:, self.eye_corners[0]] - y_true[:, self.eye_corners[1]], axis=1
            )
        else:
            maximum = ops.max(ops.where(ops.isnan(y_true), -math.inf, y_true), axis=1)
            minimum = ops.min(ops.where(ops.isnan(y_true), math.inf, y_true), axis=1)
            lengths = ops.max(maximum - minimum, axis=1)
        valid_mask = lengths > 0
        return 100 * means / ops.where(valid_mask, lengths, 1), ops.cast(valid_mask, "float32")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"layout": self.eye_corners}


class NamedMeans(keras.Metric):
    """Several running means, which Keras logs under their own names."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(name="named_means", dtype="float32")
        self.names = tuple(names)
        self.totals = self.add_variable((len(names), 2), "zeros", name="totals")

    def update_state(self, sums_and_counts: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        self.totals.assign_add(ops.stack([ops.stack(sums_and_counts[name]) for name in self.names]))

    def result(self) -> dict[str, Tensor]:
        sums, counts = ops.unstack(ops.convert_to_tensor(self.totals), axis=1)
        return dict(zip(self.names, ops.unstack(sums / ops.maximum(counts, 1)), strict=True))
