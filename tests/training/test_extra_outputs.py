"""Training the `visibility` and `pupils` outputs."""

import json

import numpy as np
import pandas as pd
import pytest

from kp_tf import Landmarker, export_model, layers, train_model
from kp_tf.data.visibility import mark_unlabeled_as_occluded
from kp_tf.formats.records import FaceRecord
from kp_tf.formats.synthetic import generate_faces
from kp_tf.layouts import IBUG_PUPILS, SYNTHETIC
from tests.samples import EYES, TINY_SPATIAL, load_portrait, train_tiny, write_image


def occlude_point(face, index):
    pixels, (x, y) = face.image.decode().copy(), face.points[index].round().astype(int)
    pixels[y - 9 : y + 9, x - 9 : x + 9] = 0
    return pixels


def test_visibility_is_learned_from_coco_flags(tmp_path):
    *faces, unseen = generate_faces("synthetic:121").faces
    images, annotations = [], []
    for index, face in enumerate(faces):
        write_image(tmp_path / f"data/{index}.png", occlude_point(face, index % 5))
        flags = 2 - (np.arange(5) == index % 5)
        images.append({"id": index, "file_name": f"{index}.png"})
        keypoints = np.c_[face.points, flags].ravel().tolist()
        annotations.append(
            {"id": index, "image_id": index, "category_id": 1, "keypoints": keypoints}
        )
    categories = [{"id": 1, "name": "face", "keypoints": SYNTHETIC.points}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "data/labels.json").write_text(json.dumps(document))
    run = train_tiny(
        tmp_path / "run",
        *TINY_SPATIAL,
        f"data={{path: {tmp_path / 'data'}, check_labels: false}}",
        "model.visibility=true",
        "augment={flip: true}",
        "train={epochs: 1, min_steps: 400, batch_size: 16, optimizer: muon, learning_rate: 0.02}",
        "train.loss=distance",
    )
    landmarker = Landmarker(run.directory)
    for index in (0, 1, 4):
        (face,) = landmarker(occlude_point(unseen, index), [unseen.box])
        assert (face.visibility < 0.5).tolist() == (np.arange(5) == index).tolist()


def test_occlusion_layer_lowers_visibility_of_covered_points():
    keypoints = np.float32(np.random.default_rng(0).integers(0, 32, (16, 30, 2)))
    visibility = np.float32(np.where(np.arange(30) == 0, np.nan, np.ones((16, 1))))
    batch = {
        "images": np.full((16, 32, 32, 1), 300.0),
        "keypoints": keypoints,
        "visibility": visibility,
    }
    outputs = layers.RandomOcclusion(1, seed=0)(batch)
    x, y = np.moveaxis(keypoints.astype(int), 2, 0)
    is_uncovered = outputs["images"].numpy()[np.arange(16)[:, None], y, x, 0] == 300
    assert not is_uncovered.all()
    np.testing.assert_array_equal(outputs["visibility"], visibility * is_uncovered)


def test_unlabeled_point_is_occluded_only_if_its_source_flags_it():
    nan = np.nan
    faces = [
        FaceRecord(
            None, np.array([[1, 1], [2, 2], [nan, nan]]), "", visibility=np.array([1, 0, nan])
        ),
        FaceRecord(
            None, np.array([[nan, nan], [2, 2], [nan, nan]]), "", visibility=np.array([nan, 1, nan])
        ),
    ]
    np.testing.assert_array_equal(mark_unlabeled_as_occluded(faces)[1].visibility, [0, 1, nan])


def test_pupils_train_as_keypoints_and_are_served_separately(tmp_path):
    """The pupil labels are 8 px below the eyes, so the starting model cannot know them."""
    pupils = EYES + np.array([0, 8])
    points, rows = np.r_[Landmarker()(load_portrait())[0].points, pupils], []
    for index in range(8):
        write_image(tmp_path / f"data/{index}.png", load_portrait()[15 * index :, 19 * index :])
        rows.append([f"{index}.png", *(points - [19 * index, 15 * index]).flat])
    columns = ["file", *(f"{name}_{axis}" for name in IBUG_PUPILS.points for axis in "xy")]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "data/labels.csv", index=False)
    overrides = {
        "model.pupils": True,
        "augment": {"flip": True},
        "train.epochs": 1,
        "train.min_steps": 60,
        "train.batch_size": 4,
    }
    run = train_model("finetune", tmp_path / "data", tmp_path / "run", overrides=overrides)
    assert len(run.metrics["validation"]["error_by_point_px"]) == 68
    export_model(run.directory, tmp_path / "model.tflite", format="tflite")
    (face,) = Landmarker(tmp_path / "model.tflite")(load_portrait())
    assert face.points.shape == (68, 2)
    assert face.pupils == pytest.approx(pupils, abs=4)
