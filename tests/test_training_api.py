"""Training from Python, through to prediction and export."""

import json
import logging
import signal
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kp_tf
from kp_tf.config.metadata import read_metadata
from kp_tf.formats.synthetic import generate_faces
from tests.samples import TINY, train_tiny

FACE = generate_faces("synthetic:201").faces[-1]


@pytest.fixture(scope="module")
def datasets():
    return kp_tf.data.load_datasets(
        "synthetic:200", (32, 32), 16, "rgb", boxes="labels", margin=0.5
    )


def create_sequential():
    return keras.Sequential(
        [
            keras.layers.Rescaling(1 / 128, -1),
            keras.layers.Conv2D(16, 3, 2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10),
            keras.layers.Rescaling(4, 16),
        ]
    )


@pytest.fixture(scope="module")
def custom_model(datasets, tmp_path_factory):
    """A user's own network, trained and saved."""
    keras.utils.set_random_seed(0)
    metadata, directory = datasets.metadata, tmp_path_factory.mktemp("custom")
    augmentation = [
        kp_tf.layers.RandomKeypointFlip(metadata.layout),
        kp_tf.layers.RandomKeypointAffine(rotation=5, shift=0.02),
        keras.layers.RandomContrast(0.2),
    ]
    model = kp_tf.models.KeypointModel(create_sequential(), metadata, augmentation=augmentation)
    model.compile(
        optimizer=keras.optimizers.AdamW(3e-3),
        loss=kp_tf.losses.MaskedMeanSquaredError(),
        metrics=[kp_tf.metrics.NormalizedMeanError(metadata.layout, name="nme")],
    )
    callbacks = [
        keras.callbacks.EarlyStopping("val_nme", patience=20),
        kp_tf.callbacks.KeypointImageLogger(datasets.validation, directory, max_updates=1),
    ]
    model.fit(
        datasets.train,
        validation_data=datasets.validation,
        epochs=12,
        callbacks=callbacks,
        verbose=0,
    )
    model.save(directory / "mine.keras")
    return model, directory / "mine.keras"


def test_custom_network_is_evaluated_on_unseen_faces(custom_model, datasets):
    model, file = custom_model
    history = model.history.history
    assert history["val_nme"][-1] < history["val_nme"][0] / 2
    assert list(file.parent.glob("validation/events.*"))
    scores = kp_tf.evaluate_model(file, data="synthetic:200")
    baseline = np.abs(
        datasets.data.train.image_points.mean(0) - datasets.data.validation.image_points
    )
    assert scores["faces"] == 20
    assert scores["mae_px"] < baseline.mean() / 3


def test_saved_keypoint_model_resumes_training_and_keeps_metadata(custom_model, datasets, tmp_path):
    model, file = custom_model
    loaded = keras.models.load_model(file)
    images, keypoints = next(iter(datasets.validation))
    np.testing.assert_allclose(loaded.predict(images, verbose=0), model(images), atol=1e-4)
    assert model(images).shape == keypoints.shape
    assert (
        loaded.fit(datasets.train, verbose=0).history["loss"][0]
        < model.history.history["loss"][0] / 2
    )
    loaded.save(tmp_path / "resaved.keras")
    assert read_metadata(tmp_path / "resaved.keras") == datasets.metadata


@pytest.mark.parametrize("name", ["keras", "tflite", "savedmodel"])
def test_custom_network_predicts_in_every_format(custom_model, tmp_path, name):
    file = custom_model[1]
    if name != "keras":
        kp_tf.export_model(
            custom_model[1], file := tmp_path / f"model.{name}", format=name, data="synthetic:200"
        )
    (face,) = kp_tf.Landmarker(file)(
        Image.fromarray(FACE.image.decode()).convert("RGB"), [FACE.box]
    )
    np.testing.assert_allclose(face.points, FACE.points, atol=6)
    if name != "keras":
        with pytest.raises(kp_tf.UserError, match="does not list its training images"):
            kp_tf.evaluate_model(file, "synthetic:200")


def test_frozen_keras_application_trains_only_head(datasets, tmp_path):
    backbone = keras.applications.MobileNetV3Small((32, 32, 3), include_top=False, weights=None)
    network = kp_tf.models.create_model(backbone, datasets.metadata, head="spatial")
    backbone.trainable, initial = False, backbone.get_weights()
    model = kp_tf.models.KeypointModel(network, datasets.metadata)
    model.compile("adam", loss=kp_tf.losses.MaskedMeanSquaredError())
    history = model.fit(datasets.train.take(4), epochs=2, verbose=0).history
    assert history["loss"][1] < history["loss"][0]
    np.testing.assert_equal(backbone.get_weights(), initial)
    model.save(tmp_path / "mine.keras")
    assert kp_tf.evaluate_model(tmp_path / "mine.keras", "synthetic:200")["faces"] == 20


@pytest.mark.parametrize(
    ("units", "augmentation", "message"),
    [
        (8, [], r"must return \(batch, 5, 2\)"),
        (10, [keras.layers.RandomRotation(0.1)], "RandomRotation"),
    ],
)
def test_keypoint_model_rejects_wrong_parts(datasets, units, augmentation, message):
    network = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(units)])
    with pytest.raises(kp_tf.UserError, match=message):
        kp_tf.models.KeypointModel(network, datasets.metadata, augmentation)


def test_train_model_runs_callbacks_and_leaves_process_unchanged(cli, tmp_path, caplog):
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
    ]
    overrides = dict(text.split("=", 1) for text in TINY[:1]) | {
        "train.epochs": 3,
        "crop.width": 16,
    }
    with caplog.at_level(logging.INFO, "kp_tf"):
        run = kp_tf.train_model(
            "quickstart",
            output_directory=tmp_path / "run",
            overrides=overrides,
            callbacks=callbacks,
        )
    assert "epoch 3/3" in caplog.text
    assert list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))) == handlers
    assert len(pd.read_csv(tmp_path / "log.csv")) == 3
    assert run.model(np.zeros((1, 48, 16, 1)))["points"].shape == (1, 5, 2)
    scores = kp_tf.evaluate_model(run.directory, data="synthetic:40")
    assert scores == json.loads(
        cli("evaluate", run.directory, "--data", "synthetic:40", "--json")[1]
    )
    assert scores["mae_px"] == pytest.approx(run.metrics["validation"]["mae_px"], rel=1e-3)
    assert kp_tf.evaluate_model(tmp_path / "last.keras", "synthetic:40")["faces"] == scores["faces"]


def test_run_model_keeps_metadata_when_keras_alone_saves_it_again(tmp_path):
    run = train_tiny(tmp_path / "run", "train.epochs=1")
    program = "import keras, sys; keras.saving.load_model(sys.argv[1]).save(sys.argv[2])"
    files = run.directory / "model.keras", tmp_path / "resaved.keras"
    subprocess.run([sys.executable, "-c", program, *files], check=True, capture_output=True)
    assert read_metadata(files[1]) == read_metadata(files[0])
    expected, actual = (kp_tf.Landmarker(file)(FACE.image.decode())[0].points for file in files)
    np.testing.assert_array_equal(actual, expected)


def test_presence_gap_loss_noise_and_resnet_train(tmp_path, real_data):
    overrides = {
        "data.all_faces_labelled": True,
        "crop": {"width": 32, "height": 32, "region": "box"},
        "augment": {"noise": 0.05},
        "model": {
            "backbone": {"type": "resnet18", "weights": None, "stages": 1},
            "head": {"type": "spatial"},
            "presence": True,
        },
        "train": {"epochs": 3, "gap_weight": 1, "learning_rate": 0.005},
    }
    run = kp_tf.train_model("quickstart", real_data / "imm", tmp_path, overrides=overrides)
    history = pd.read_csv(tmp_path / "history.csv")[["loss", "loss_presence", "loss_gaps"]]
    assert (history.iloc[-1] < history.iloc[0]).all()
    assert set(run.model.output) == {"points", "confidence", "presence"}


def test_two_conventions_train(tmp_path, real_kaggle):
    run = train_tiny(
        tmp_path,
        f"data={{path: {real_kaggle}, two_conventions: true}}",
        "train={epochs: 1, batch_size: 64}",
    )
    assert len(run.metrics["validation"]["error_by_point_px"]) == 19
    assert run.metrics["validation"]["rmse_px"] < run.metrics["baselines"]["mean_shape"]["rmse_px"]
