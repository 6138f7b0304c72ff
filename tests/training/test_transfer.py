from dataclasses import replace

import numpy as np
import pytest

from kp_tf import Landmarker
from kp_tf.config.loading import load_config
from kp_tf.config.metadata import read_metadata
from kp_tf.data.crops import find_seen_faces
from kp_tf.data.preparation import prepare_data
from kp_tf.errors import UserError
from kp_tf.inference.tensorflow_files import load_model
from kp_tf.labeling.teacher import PseudoLabeler
from kp_tf.layouts import get_layout_by_count
from kp_tf.training import transfer
from tests.samples import (
    EYES,
    TINY_SPATIAL,
    build_network,
    get_tiny_arguments,
    load_portrait,
    load_tiny_config,
    write_image,
)


def prepare_student(*overrides):
    config = load_tiny_config("data.path=synthetic:400", *TINY_SPATIAL, *overrides)
    return config, prepare_data(config)


@pytest.mark.parametrize("same_names", [True, False])
def test_new_point_starts_as_matching_old_point(spatial_run, same_names):
    config, data = prepare_student(f"model={{start_from: {spatial_run}}}")
    order = [4, 0, 2]
    faces = [replace(face, points=face.points[order]) for face in data.train.faces]
    layout = data.layout.select(order) if same_names else get_layout_by_count(3)
    data = replace(data, train=replace(data.train, faces=faces), layout=layout)
    model = build_network(config, 3)
    transfer.transfer_weights(str(spatial_run), model, data)

    images = data.train.read_images(np.arange(4))[:, 6:-6, 6:-6]
    old, new = load_model(spatial_run / "model.keras")(images), model(images)
    for key in ("points", "confidence"):
        np.testing.assert_allclose(new[key], old[key].numpy()[:, order], atol=1e-3)


def test_different_architecture_raises(cli, spatial_run, tmp_path):
    status, _, errors = cli(
        "train", *get_tiny_arguments(f"model.start_from={spatial_run}"), "--out", tmp_path
    )
    assert status == 2
    assert "no layer that fits 'conv1'" in errors


def test_teacher_blends_and_fills_labels(spatial_run):
    config, data = prepare_student(f"train.teacher={{model: {spatial_run}, weight: 0.75}}")
    y_true = data.train.image_points
    for face in data.train.faces:
        face.points[0] += 40
        face.points[1] = np.nan
    faces = PseudoLabeler(config.train.teacher, data.layout).blend_labels(data.train.faces)
    errors = np.stack([face.points for face in faces]) - y_true
    np.testing.assert_allclose(errors.mean(axis=0)[:3], [[10, 10], [0, 0], [0, 0]], atol=1)


@pytest.mark.parametrize("key", ["model.start_from", "train.teacher.model"])
def test_faces_seen_by_source_model_never_validate(cli, spatial_run, tmp_path, key):
    settings = ["data.path=synthetic:400", "seed=5", "train.epochs=1", f"{key}={spatial_run}"]
    assert cli("train", *get_tiny_arguments(*TINY_SPATIAL, *settings), "--out", tmp_path)[0] == 0
    data = prepare_data(load_config(tmp_path / "config.yaml"))
    source, student = (read_metadata(run / "model.keras") for run in (spatial_run, tmp_path))
    assert not find_seen_faces(data.validation.faces, source).any()
    assert find_seen_faces(data.train.faces, source).sum() == 270
    assert find_seen_faces(data.train.faces, student).all()
    assert len(data.train) + len(data.validation) == 400


def test_teacher_must_predict_all_points(spatial_run, real_data):
    with pytest.raises(UserError, match="does not predict imm0_jaw"):
        prepare_student(f"data.path={real_data / 'imm'}", f"train.teacher.model={spatial_run}")


def test_finetuned_model_predicts_custom_points(cli, tmp_path):
    rows = ["file,right_eye_x,right_eye_y,left_eye_x,left_eye_y,brow_middle_x,brow_middle_y"]
    points = np.r_[EYES, [[263, 166]]]
    for number in range(8):
        write_image(tmp_path / f"{number}.png", load_portrait()[5 * number :, 9 * number :])
        rows.append(f"{number}.png," + ",".join(map(str, (points - [9 * number, 5 * number]).flat)))
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    settings = ["--set=train.epochs=1", "--set=train.min_steps=40", "--set=train.batch_size=7"]
    arguments = ["--config", "finetune", "--data", tmp_path, "--out", tmp_path / "run"]
    status, _, errors = cli("train", *arguments, *settings)
    assert (status, "Mirror pairs: [[0, 1]]" in errors) == (0, True)
    (face,) = Landmarker(tmp_path / "run")(load_portrait()[::2, ::2])
    np.testing.assert_allclose(face.points, points / 2, atol=2.5)


@pytest.mark.parametrize(
    ("override", "channels"),
    [
        ("model.backbone={type: mobile, channels: [16, 32], blocks: [1, 2]}", 1),
        ("crop.color_mode=rgb", 3),
    ],
)
def test_extended_network_starts_with_same_outputs(spatial_run, override, channels):
    config, data = prepare_student(f"model={{start_from: {spatial_run}}}", override)
    model = build_network(config)
    transfer.transfer_weights(str(spatial_run), model, data)
    images = data.train.read_images(np.arange(4))[:, 6:-6, 6:-6, :1]
    expected = load_model(spatial_run / "model.keras")(images)["points"]
    # RGB is standardized by channel, so gray input differs slightly from a grayscale model's.
    tolerance = 0.1 if channels == 3 else 1e-3
    np.testing.assert_allclose(
        model(images.repeat(channels, 3))["points"], expected, atol=tolerance
    )
