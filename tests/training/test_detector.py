import json
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from kp_tf import Landmarker, load_config, train_model
from kp_tf.config.schema import Crop
from kp_tf.data import Datasets
from kp_tf.data.crops import THUMBNAIL, load_crops
from kp_tf.data.pipeline import Sampler, build_dataset, create_pass_seeds
from kp_tf.data.scene_examples import SceneExamples
from kp_tf.evaluation import score_model
from kp_tf.formats.records import FaceRecord
from kp_tf.formats.synthetic import generate_faces
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile
from kp_tf.inference.networks import ModelFile
from kp_tf.layers import RandomFaceOcclusion, RandomSceneAffine
from kp_tf.training.trainer import Trainer
from tests.samples import compute_centroid, create_noise, draw_dot, get_strategy, write_image

SMALL_DETECTOR = [
    "crop={width: 96, height: 96, region: box, margin: 0.35}",
    "model.backbone={type: mobile, channels: [16, 16, 32], blocks: [0, 0, 1]}",
]
ONE_EPOCH = [*SMALL_DETECTOR, "data.all_faces_labelled=true", "train={epochs: 2, batch_size: 8}"]


@pytest.mark.parametrize(("flip", "training"), [(False, True), (True, True), (False, False)])
def test_scene_transforms_image_and_faces_equally(tmp_path, monkeypatch, flip, training):
    """The face is a bright dot, with a fainter dot toward its forehead."""
    for name in ("RANDOM_PROBABILITY", "HUGE_PROBABILITY", "CLOSE_UP_PROBABILITY"):
        monkeypatch.setattr(f"kp_tf.data.scene_examples.{name}", 0)
    pixels = draw_dot(200, 200, 90.3, 110.6, 4) + draw_dot(200, 200, 90.3, 70.6, 4) / 2
    write_image(tmp_path / "dot.png", pixels.astype(np.uint8))
    face = FaceRecord(
        ImageFile(tmp_path / "dot.png"), np.empty((0, 2)), "", Box(50.3, 70.6, 80, 80)
    )
    examples = SceneExamples(load_crops([face], THUMBNAIL), {""}, Crop(width=128, height=128))
    sampler = Sampler(examples.sources, {"": 80}, shuffle=True)
    images, targets = next(iter(build_dataset(examples, sampler, create_pass_seeds(0, 0), 80)))
    layer = RandomSceneAffine((128, 128), rotation=180, flip=flip, seed=0)
    batch = layer(targets | {"images": images}, training=training)
    checked_count = 0
    for image, (x, y, dx, dy) in zip(
        batch["images"].numpy(), batch["faces"].numpy()[:, 0, :4], strict=True
    ):
        positions = np.array([[x, y], [x + dy, y - dx]])
        if np.hypot(dx, dy) > 20 and (abs(positions - 64) < 45).all():
            for position in positions:
                window = draw_dot(128, 128, *position, np.hypot(dx, dy) / 3) > 120
                np.testing.assert_allclose(
                    compute_centroid(window * image[..., 0]), position, atol=0.2
                )
            checked_count += 1
    assert checked_count > 5


@pytest.mark.parametrize("option", ["mask", "occlusion", "clutter"])
def test_face_occlusion_covers_only_first_face(option):
    images = np.tile(create_noise(0, 96, 96)[..., None], (8, 1, 1, 1))
    faces = np.tile(np.float32([[30, 30, 10, 0, 1, 1], [75, 75, 10, 0, 1, 1]]), (8, 1, 1))
    faces[0] = np.nan
    layer = RandomFaceOcclusion(**{option: 1}, seed=0)
    changed = layer({"images": images, "faces": faces})["images"].numpy() != images
    assert changed[:, 20:41, 20:41].any(axis=(1, 2, 3)).tolist() == [False] + [True] * 7
    assert not changed[:, 55:].any()


def test_detector_without_detections_has_no_error_score(tmp_path):
    detector = ModelFile("face_detector")
    write_image(tmp_path / "black.png", np.zeros((128, 128), np.uint8))
    face = generate_faces("synthetic:1").faces[0]
    face = replace(face, image=ImageFile(tmp_path / "black.png"), box=Box(10, 10, 60, 60))
    scores = score_model(detector.network, detector.metadata, [face])
    assert scores == {"faces": 1, "found": 0, "other_detections": 0}


def test_detector_trains_on_two_replicas(tmp_path):
    run = train_model(
        "face_detector", "synthetic:40", tmp_path, overrides=ONE_EPOCH, strategy=get_strategy(2)
    )
    history = np.genfromtxt(tmp_path / "history.csv", delimiter=",", names=True)
    assert run.metrics["replicas"] == 2
    assert history["loss"][1] < history["loss"][0]
    np.testing.assert_allclose(history["loss"], history["loss_cells"] + history["loss_axes"], 1e-4)


def test_detector_step_lowers_to_xla():
    datasets = Datasets(load_config("face_detector", ONE_EPOCH, "synthetic:40"))
    step = tf.function(Trainer(datasets, get_strategy(1)).model.train_step, jit_compile=True)
    assert "convolution" in step.experimental_get_compiler_ir(next(iter(datasets.train)))(
        stage="hlo"
    )


def test_trained_detector_exports_and_serves_landmarker(cli, spatial_run, tmp_path):
    for seed in range(4):
        write_image(tmp_path / f"empty/{seed}.png", create_noise(seed, 6, 6))
    settings = [
        *SMALL_DETECTOR,
        f"data.backgrounds={tmp_path / 'empty'}",
        "train={epochs: 1, min_steps: 800, batch_size: 8, optimizer: muon, learning_rate: 0.01}",
        "augment={flip: true}",
    ]
    run, file = tmp_path / "run", tmp_path / "detector.tflite"
    arguments = ["--config", "face_detector", "--data", "synthetic:200", "--out", run]
    assert cli("train", *arguments, *(f"--set={text}" for text in settings))[0] == 0
    assert json.loads((run / "metrics.json").read_text())["validation"]["found"] >= 90
    assert cli("export", run, "--format", "tflite", "--quantize", "int8", "--out", file)[0] == 0

    unseen = generate_faces("synthetic:201").faces[-1]
    image = np.pad(unseen.image.decode(), ((150, 20), (300, 70)), "edge")
    for detector in (run, file):
        face = Landmarker(spatial_run, detector, min_score=0)(image)[0]
        assert face.points == pytest.approx(unseen.points + np.array([300, 150]), abs=5)
    assert "is a detector" in cli("predict", "a.jpg", "--model", file)[2]
