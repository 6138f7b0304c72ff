import json
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

from kp_tf.config.loading import load_config
from kp_tf.data.preparation import prepare_data
from tests.samples import TRAIN_SCRIPT, get_strategy, get_tiny_arguments, train_tiny


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    directory = tmp_path_factory.mktemp("work")
    command = [sys.executable, TRAIN_SCRIPT, "--config", "quickstart", "--set", "train.epochs=4"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    return directory / "runs/quickstart", result.stderr


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_quickstart_beats_mean_shape(quickstart):
    data = prepare_data(load_config("quickstart"))
    guess = data.train.image_points.mean(axis=0) - data.validation.image_points
    assert read_metrics(quickstart[0])["validation"]["mae_px"] < np.abs(guess).mean() / 4


def test_stderr_has_only_progress(quickstart):
    lines = quickstart[1].splitlines()
    assert [line.split()[0] for line in lines] == ["cnn,", "Mirror", "Watch", *["epoch"] * 4]
    assert lines[3].endswith(" left")


def test_run_directory_matches_run(quickstart):
    directory = quickstart[0]
    assert load_config(directory / "config.yaml") == load_config("quickstart", ["train.epochs=4"])
    history = pd.read_csv(directory / "history.csv")
    assert history["learning_rate"].is_monotonic_decreasing
    assert read_metrics(directory)["best_epoch"] == history["val_loss"].idxmin() + 1
    model = keras.saving.load_model(directory / "model.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}


def test_tensorboard_has_scalars_images_and_hparams(quickstart):
    events = EventMultiplexer().AddRunsFromDirectory(str(quickstart[0] / "tensorboard"))
    events.Reload()
    curves = events.PluginRunToTagToContent("scalars")
    assert {"epoch_loss", "epoch_mae_crop_px", "epoch_learning_rate"} <= set(curves["train"])
    assert {"epoch_loss", "epoch_mae_crop_px"} <= set(curves["validation"])
    assert "predictions" in events.PluginRunToTagToContent("images")["validation"]
    assert b"train.batch_size" in b"".join(events.PluginRunToTagToContent("hparams")["."].values())


def test_existing_run_is_not_overwritten(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = tmp_path / "runs/quickstart"
    first.mkdir(parents=True)
    (first / "model.keras").write_text("precious")
    status, _, errors = cli("train", *get_tiny_arguments(), "--out", first)
    assert (status, errors.count("\n")) == (2, 1)
    assert cli("train", *get_tiny_arguments("train.profile=true"))[0] == 0
    assert [file.read_text() for file in first.iterdir()] == ["precious"]
    assert list((tmp_path / "runs/quickstart-2/tensorboard").rglob("*.xplane.pb"))


def test_nan_loss_stops_run(cli, tmp_path):
    status, _, errors = cli(
        "train", *get_tiny_arguments("train.learning_rate=1e30"), "--out", tmp_path
    )
    assert status == 2
    assert "NaN" in errors.splitlines()[-1]
    assert not (tmp_path / "model.keras").exists()


def test_early_stopping_keeps_best_epoch(tmp_path):
    schedule = "epochs: 50, patience: 2, learning_rate: 0.1, schedule: constant"
    run = train_tiny(tmp_path, f"train={{{schedule}, loss: l1, precision: float32}}")
    history = pd.read_csv(tmp_path / "history.csv")
    assert len(history) == run.metrics["best_epoch"] + 2
    expected = history["val_mae_crop_px"].min() * 128 / 16
    assert run.metrics["validation"]["mae_px"] == pytest.approx(expected, rel=1e-4)


def test_seed_determines_run(tmp_path):
    first, repeated, other = (
        train_tiny(tmp_path / str(index), f"seed={seed}", "model.backbone.dropout=0.2").metrics[
            "validation"
        ]["mse"]
        for index, seed in enumerate((1, 1, 2))
    )
    assert first == pytest.approx(repeated, rel=1e-5)
    assert first != pytest.approx(other, rel=1e-3)


def test_unet_with_keras_cv_layers_trains_on_two_replicas(tmp_path):
    pytest.importorskip("keras_cv", reason="needs the keras-cv extra")
    layers = load_config("quickstart_keras_cv").augment.model_dump()["layers"]
    run = train_tiny(
        tmp_path,
        "model={backbone: {type: unet, channels: [4, 16]}, head: {type: heatmap}}",
        "train.batch_size=7",
        f"augment.layers={json.dumps(layers)}",
        strategy=get_strategy(2),
    )
    assert run.metrics["replicas"] == 2
    assert pd.read_csv(tmp_path / "history.csv")["loss"].is_monotonic_decreasing
