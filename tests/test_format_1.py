"""Files that release 0.1.0 stored, with its outputs for them. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from kp_tf import Landmarker, train_model
from kp_tf.config.loading import load_config
from kp_tf.formats.synthetic import generate_faces
from kp_tf.inference.tensorflow_files import load_model

STORED = Path(__file__).with_name("format_1")
OUTPUTS = json.loads((STORED / "outputs.json").read_text())
FACE = generate_faces("synthetic:401").faces[-1]


@pytest.mark.parametrize("name", ["run", "saved_model", "float16.tflite", "int8.tflite"])
def test_stored_model_gives_same_outputs(name):
    (face,) = Landmarker(STORED / name)(FACE.image.decode(), [FACE.box])
    np.testing.assert_allclose(face.points, OUTPUTS[name]["points"], atol=0.05)
    np.testing.assert_allclose(face.confidence, OUTPUTS[name]["confidence"], atol=0.005)


def test_stored_detector_gives_same_outputs():
    landmarker = Landmarker(STORED / "int8.tflite", STORED / "detector.tflite")
    found = landmarker.detect(np.pad(FACE.image.decode(), ((150, 20), (300, 70)), "edge"))
    rows = [[*box, roll, score] for box, roll, score in found]
    np.testing.assert_allclose(rows, OUTPUTS["detector.tflite"], atol=0.01)


def test_stored_config_loads_unchanged():
    assert load_config(STORED / "config.yaml") == load_config(STORED / "run/config.yaml")


def test_stored_run_is_evaluated_reported_and_exported(cli, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    stored = json.loads((run / "metrics.json").read_text())["validation"]
    scores = json.loads(cli("evaluate", run, "--data", "synthetic:300", "--json")[1])
    assert scores["faces"] == stored["faces"]
    assert scores["mae_px"] == pytest.approx(stored["mae_px"], rel=1e-3)
    assert cli("report", run)[0] == 0
    assert cli("export", run, "--format", "tflite", "--out", tmp_path / "new.tflite")[0] == 0


def test_stored_checkpoint_migrates_and_resumes(tmp_path):
    """Augmentation has other random numbers than in 0.1.0, so only the restored state is exact."""
    run = shutil.copytree(STORED / "stopped_run", tmp_path / "run")
    stored, restored = list(np.load(run / "resume/state.npz").values()), {}

    class RecordState(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            restored["averages"] = self.model.get_serving_model().get_weights()
            restored["optimizer"] = [
                variable.numpy() for variable in self.model.optimizer.variables
            ]

    train_model(STORED / "config.yaml", None, run, resume=True, callbacks=[RecordState()])
    np.testing.assert_equal(
        restored["averages"], load_model(STORED / "stopped_run/model.keras").get_weights()
    )
    stored_arrays = [array for array in stored if array.dtype.kind != "U"]
    np.testing.assert_equal(restored["optimizer"], stored_arrays[-len(restored["optimizer"]) :])
    resumed, uninterrupted = (pd.read_csv(path / "history.csv") for path in (run, STORED / "run"))
    np.testing.assert_allclose(resumed["learning_rate"], uninterrupted["learning_rate"], atol=1e-8)
    assert resumed["loss"].is_monotonic_decreasing
    assert resumed["loss"].iloc[-1] < uninterrupted["loss"].iloc[-2]
