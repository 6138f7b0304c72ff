"""`pupils` and `visibility`, with a hand-built model whose right answers are known."""

import keras
import numpy as np
import pytest
from keras import ops

from kp_tf import Landmarker, Tracker
from kp_tf.config.schema import Crop, Predict
from kp_tf.export.options import Size
from kp_tf.export.pipeline.file import PipelineFile, write_pipeline
from kp_tf.inference.smoothing import OneEuroFilter
from kp_tf.layouts import Layout
from tests.inference.color_model import write_color_model, write_tflite
from tests.samples import EYES, create_frame, create_metadata

CROP = Crop(width=64, height=64, region="box", margin=0.25, color_mode="rgb")
LAYOUT = Layout(("right", "left"), (1, 0))
# Red dots mark the points, and blue dots the pupils. The right point's dot is twice as bright.
POINTS, PUPILS = np.array([[100.0, 125], [165, 125]]), (EYES / 2).round()
VISIBILITY = [2 / 3, 1 / 3]


def create_marked_frame(left):
    frame = np.ascontiguousarray(create_frame(left)[..., [1, 1, 1]])
    rows, columns = np.indices(frame.shape[:2])
    colors = [240, 0, 0], [120, 0, 0], [0, 0, 255], [0, 0, 255]
    for (x, y), color in zip([*POINTS, *PUPILS], colors, strict=True):
        frame[np.hypot(columns - x - left, rows - y) <= 5] = color
    return frame


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    """Locates the red and the blue in each half of the crop, with a flipped second pass."""
    grid = np.indices((64, 64), "float32")[::-1].reshape(2, -1).T
    halves = np.float32([grid[:, 0] < 32, grid[:, 0] >= 32])

    def compute_outputs(images):
        outputs = {}
        for name, channel in (("pupils", 2), ("points", 0)):
            excess = ops.relu(images[..., channel] - images[..., 1]) + 1e-6
            weights = ops.reshape(excess, (-1, 1, len(grid))) * halves
            totals = ops.sum(weights, axis=2)
            outputs[name] = ops.matmul(weights, grid) / totals[..., None]
        visibility = totals / ops.sum(totals, axis=1, keepdims=True)
        return outputs | {"confidence": ops.ones_like(totals), "visibility": visibility}

    image = keras.Input((64, 64, 3), batch_size=1)
    metadata = create_metadata(LAYOUT, CROP, np.array([[17.5, 38], [45.5, 38]]))
    update = {
        "predict": Predict(passes=2, blend=0.4, zooms=[1, 1.1]),
        "model": metadata.model.model_copy(update={"pupils": True, "visibility": True}),
    }
    model = keras.Model(image, keras.layers.Lambda(compute_outputs)(image))
    file = tmp_path_factory.mktemp("model") / "model.tflite"
    return write_tflite(model, metadata.model_copy(update=update), file)


def assert_outputs(pupils, visibility, left, tolerance=0.3):
    np.testing.assert_allclose(pupils, np.add(PUPILS, [left, 0]), atol=tolerance)
    np.testing.assert_allclose(visibility, VISIBILITY, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"passes": 1}, {"passes": 1, "mirror": True}])
def test_outputs_survive_flips_and_passes(model_file, options):
    (face,) = Landmarker(model_file, **options)(create_marked_frame(100))
    assert_outputs(face.pupils, face.visibility, 100)
    assert face.pupils.dtype == face.visibility.dtype == np.float32


def test_tracker_moves_pupils_with_face(model_file):
    tracker = Tracker(model_file)
    for left in range(100, 130, 3):
        (face,) = tracker(create_marked_frame(left))
        assert_outputs(face.pupils, face.visibility, left, tolerance=2)


def test_smoothing_damps_pupil_noise_and_preserves_saccades():
    rest = np.concatenate([POINTS, PUPILS])
    smoother, is_pupil = OneEuroFilter(rest, 0, LAYOUT), np.array([[0], [0], [1], [1]])
    for index in range(1, 31):
        smoothed = smoother(rest + is_pupil * 0.2 * (-1) ** index, index / 30, 100)
    np.testing.assert_allclose(smoothed, rest, atol=0.05)
    saccade = rest + is_pupil * [3, 0]
    np.testing.assert_allclose(smoother(saccade, 31 / 30, 100), saccade, atol=0.05)


def test_both_pipeline_signatures_gain_outputs(model_file, tmp_path):
    write_pipeline(Landmarker(model_file), Size(640, 300), 2, [], tmp_path / "pipeline.tflite")
    pipeline = PipelineFile(tmp_path / "pipeline.tflite")
    detected = pipeline.detect(create_marked_frame(100))
    tracked = pipeline.track(create_marked_frame(103), detected["points"])
    for outputs, left in ((detected, 100), (tracked, 103)):
        assert set(outputs) == {"points", "confidence", "score", "pupils", "visibility"}
        assert_outputs(outputs["pupils"][0], outputs["visibility"][0], left)
        assert not any(values[1].any() for values in outputs.values())


def test_other_models_give_none(tmp_path):
    (face,) = Landmarker(write_color_model(tmp_path / "model.tflite"))(create_marked_frame(100))
    assert (face.pupils, face.visibility, face.has("pupils")) == (None, None, False)
