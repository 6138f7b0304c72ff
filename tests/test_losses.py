import keras
import numpy as np
import pytest
import tensorflow as tf

from kp_tf import losses, metrics
from kp_tf.layouts import Layout
from tests.samples import draw_dot

IMAGE_SIZE = (128, 256)
Y_TRUE = tf.constant([[[100.0, 60.0], [np.nan, np.nan]]])


@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 4)])
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.MaskedMeanSquaredError(), (4**2 + 20**2) / 2),
        (losses.MaskedMeanAbsoluteError(normalization=256), 12 / 256),
        (losses.MaskedMeanDistance(), np.hypot(4, 20)),
        (losses.MaskedWingLoss(), (10 * np.log(1 + 4 / 2) + 20 - 10 + 10 * np.log(1 + 10 / 2)) / 2),
    ],
)
def test_unlabeled_point_has_no_loss_or_gradient(loss, expected, shape):
    loss = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(loss))
    y_pred = tf.Variable(np.reshape([104.0, 40.0, 1.0, 2.0], shape), dtype=tf.float32)
    with tf.GradientTape() as tape:
        value = loss(Y_TRUE, y_pred)
    assert float(value) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_array_equal(np.sign(tape.gradient(value, y_pred)).ravel(), [1, -1, 0, 0])


def test_loss_is_mean_over_labeled_values_of_batch():
    y_true = np.float32([[[1, 1], [1, 1]], [[4, 4], [np.nan, np.nan]]])
    assert float(losses.MaskedMeanAbsoluteError()(y_true, np.zeros((2, 2, 2)))) == pytest.approx(2)


@pytest.mark.parametrize("offset", [0, 1, 2])
def test_heatmap_loss_is_divergence_from_gaussian(offset):
    x, y = (100.5 / 8 - 0.5, 60.5 / 8 - 0.5)
    logits = tf.Variable(
        np.log([[draw_dot(32, 16, x + offset, y, sigma=1.5)] * 2]), dtype=tf.float32
    )
    with tf.GradientTape() as tape:
        loss = losses.HeatmapLoss(IMAGE_SIZE, 1.5)(Y_TRUE, logits)
    assert float(loss) == pytest.approx(offset**2 / (2 * 1.5**2), abs=1e-4)
    assert not tape.gradient(loss, logits).numpy()[0, 1].any()


def test_vote_loss_counts_only_nearby_cells():
    x, y = np.full((2, 1, 2, 16, 32), 1000, np.float32)
    x[0, 0, 4:12, 8:18], y[0, 0, 4:12, 8:18] = 103, 64
    loss = losses.VoteLoss(IMAGE_SIZE, 0.5)(Y_TRUE, (x / 256, y / 256))
    assert float(loss) == pytest.approx(5 / 256, rel=0.01)


@pytest.mark.parametrize(("error", "expected"), [([[5, 5], [5, 5]], 0), ([[0, 0], [0, 3]], 3)])
def test_gap_loss_ignores_common_shift(error, expected):
    y_true = np.float32([[[10, 10], [10, 14]]])
    assert float(losses.GapLoss([(0, 1)])(y_true, y_true + error)) == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize(
    ("is_fully_annotated", "is_positive", "expected"),
    [(1, 1, (1, 1)), (0, 1, (1, 0)), (1, 0, (0, 1))],
)
def test_detection_loss_ignores_unknown_cells(is_fully_annotated, is_positive, expected):
    """`expected` says whether the face's cell and a distant cell contribute."""
    y_true = np.float32([[[23.5, 23.5, 15, 0, is_positive, 1, is_fully_annotated], [np.nan] * 7]])

    def compute_loss(row, logit):
        y_pred = np.zeros((1, 8, 8, 5), np.float32)
        y_pred[..., 4] = -9
        y_pred[0, row, row, 4] = logit
        return float(losses.DetectionLoss()(y_true, y_pred))

    assert tuple(compute_loss(row, 3) != compute_loss(row, -9) for row in (1, 6)) == expected


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (metrics.NormalizedMeanError(Layout(("a", "b", "c"), eye_corners=(0, 1))), (5 + 10) / 2),
        (metrics.NormalizedMeanError(Layout(("a", "b", "c"))), (2.5 + 10 + 25) / 3),
        (metrics.MeanDistance(), 5),
    ],
)
def test_metric_skips_unlabeled_points(metric, expected):
    metric, missing = type(metric).from_config(metric.get_config()), [np.nan, np.nan]
    assert np.isnan(metric.result())
    y_true = np.float32(
        [[[0, 0], [100, 0], [0, 200]], [[0, 0], [50, 0], missing], [missing, [0, 0], [0, 20]]]
    )
    for part in (y_true[:1], y_true[1:]):
        metric.update_state(part, (np.nan_to_num(part) + np.float32([3, 4])).reshape(-1, 6))
    assert float(metric.result()) == pytest.approx(expected)
