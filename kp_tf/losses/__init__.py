"""Keras losses for keypoints and for the detector.

Unless stated otherwise, `y_true` is (batch, points, 2) with NaN where unlabeled, and `y_pred` has
the same shape or (batch, 2 * points). The result is the mean over the labeled values of the batch,
and unlabeled values get no gradient.

Example:
    ```python
    y_true = np.array([[[10, 20], [np.nan, np.nan]]])
    y_pred = np.array([[[13, 24], [0, 0]]])
    assert kp_tf.losses.MaskedMeanSquaredError()(y_true, y_pred) == 12.5
    ```
"""

from kp_tf.losses.coordinates import (
    GapLoss,
    MaskedMeanAbsoluteError,
    MaskedMeanDistance,
    MaskedMeanSquaredError,
    MaskedWingLoss,
)
from kp_tf.losses.detection import DetectionLoss
from kp_tf.losses.heads import HeatmapLoss, MaskedBinaryCrossentropy, VoteLoss

__all__ = [
    "DetectionLoss",
    "GapLoss",
    "HeatmapLoss",
    "MaskedBinaryCrossentropy",
    "MaskedMeanAbsoluteError",
    "MaskedMeanDistance",
    "MaskedMeanSquaredError",
    "MaskedWingLoss",
    "VoteLoss",
]
