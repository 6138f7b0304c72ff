import numpy as np
import pytest

from kp_tf.evaluation.landmarks import score_predictions as score
from kp_tf.inference.predictor import Predictions
from kp_tf.layouts import Layout

LAYOUT = Layout(("right", "left", "nose"), eye_corners=(0, 1))
Y_TRUE = np.array([[[0, 0], [100, 0], [np.nan, np.nan]], [[0, 0], [50, 0], [np.nan, np.nan]]])
SIZES = np.array([[300, 400], [300, 400]])
CONFIDENCE = np.array([[0.5, 0.75, 0], [0.25, 1, 0]])


def test_scores_of_constant_error():
    scores = score(
        Predictions(np.nan_to_num(Y_TRUE) + np.array([3, 4]), CONFIDENCE, None),
        Y_TRUE,
        SIZES,
        LAYOUT,
    )
    del scores["error_by_confidence"]
    assert scores.pop("error_by_point_px") == {"right": 5, "left": 5}
    assert scores.pop("nme_percentiles")[::25] == [5, 7.5, 10]
    assert scores.pop("face_error_px_percentiles") == [5] * 51
    assert scores == pytest.approx(
        {
            "faces": 2,
            "mse": 1e-4,
            "rmse_px": 12.5**0.5,
            "mae_px": 3.5,
            "nme": 7.5,
            "auc_at_8": 18.75,
            "failures_at_8": 50,
            "nme_faces": 2,
        }
    )


def test_nme_needs_both_eye_corners():
    y_true = Y_TRUE.copy()
    y_true[:, 0] = np.nan
    assert "nme" not in score(
        Predictions(np.zeros_like(y_true), CONFIDENCE, None), y_true, SIZES, LAYOUT
    )


def test_errors_are_binned_by_confidence():
    located = Predictions(
        np.nan_to_num(Y_TRUE) + (1 - CONFIDENCE[..., None]) * [8, 0], CONFIDENCE, None
    )
    tenths = score(located, Y_TRUE, SIZES, LAYOUT)["error_by_confidence"]
    assert [tuple(tenth.values()) for tenth in tenths] == [(0.25, 6), (0.5, 4), (0.75, 2), (1, 0)]
