from dataclasses import replace

import numpy as np
import pytest

from kp_tf.data.preparation import prepare_data
from kp_tf.errors import UserError
from kp_tf.formats.records import SkippedLabel
from kp_tf.formats.synthetic import generate_faces
from kp_tf.inference.networks import ModelFile
from kp_tf.layouts import IBUG, IBUG_PUPILS, WFLW
from tests.data.test_sources import write_synthetic_faces
from tests.samples import TINY_SPATIAL, get_face_points, load_tiny_config

PUPILS = "data.layout=ibug", "model.pupils=true", "augment.blink=0.1"


def patch_source(monkeypatch, layout, visibility=None):
    face_set, points = generate_faces("synthetic:10"), get_face_points(layout) / 2
    faces = [replace(face, points=points, visibility=visibility) for face in face_set.faces]
    face_set = replace(face_set, faces=faces, layout=layout)
    monkeypatch.setattr("kp_tf.data.sources.read_faces", lambda *_: face_set)


def test_metadata_has_pupils_and_visibility(monkeypatch):
    patch_source(monkeypatch, WFLW, visibility=np.arange(98.0) % 2)
    config = load_tiny_config(*TINY_SPATIAL, *PUPILS, "model.visibility=true")
    metadata = prepare_data(config).create_metadata(config)
    assert (metadata.layout, len(metadata.mean_shape)) == (IBUG_PUPILS, 70)
    assert (metadata.model.pupils, metadata.model.visibility) == (True, True)


@pytest.mark.parametrize(
    ("layout", "overrides", "message"),
    [
        (WFLW, ["model.pupils=true"], "needs iBUG's 68 points"),
        (IBUG, PUPILS, "needs labeled pupils"),
        (IBUG, ["model.visibility=true"], "needs model.head.type 'spatial'"),
        (IBUG, [*TINY_SPATIAL, "model.visibility=true"], "labeled as occluded"),
    ],
)
def test_output_without_labels_or_head_raises(monkeypatch, layout, overrides, message):
    patch_source(monkeypatch, layout, visibility=np.ones(len(layout.points)))
    with pytest.raises(UserError, match=message):
        prepare_data(load_tiny_config(*overrides))


def test_training_from_scratch_loads_no_bundled_weights(tmp_path, monkeypatch):
    path = write_synthetic_faces(tmp_path / "faces", range(10))
    monkeypatch.delattr(ModelFile, "__init__")
    monkeypatch.delattr("kp_tf.labeling.fit.DetectionSample.detect")
    assert len(prepare_data(load_tiny_config(f"data.path={path}")).train) == 9


def test_frame_region_rejects_several_faces_in_one_image(monkeypatch):
    face_set = generate_faces("synthetic:10")
    face_set.faces.append(replace(face_set.faces[1], image=face_set.faces[0].image))
    monkeypatch.setattr("kp_tf.data.sources.read_faces", lambda *_: face_set)
    with pytest.raises(UserError, match="needs one face per image, but 1 image"):
        prepare_data(load_tiny_config())
    data = prepare_data(load_tiny_config("crop.region=box"))
    assert len(data.train) + len(data.validation) == 11


def test_every_face_is_used_or_skipped_with_a_reason(monkeypatch, caplog):
    face_set = generate_faces("synthetic:10")
    face_set.faces[0].ignored = True
    face_set.faces[1].points[:] = np.nan
    face_set.skipped.append(SkippedLabel("a.json", "empty file", 0))
    monkeypatch.setattr("kp_tf.data.sources.read_faces", lambda *_: face_set)
    data = prepare_data(load_tiny_config())
    assert len(data.train) + len(data.validation) == 8
    assert caplog.messages == [
        "Skipped 1 file (empty file), such as a.json; 1 face (marked as ignored), such as cartoon "
        "0; 1 face (no keypoints), such as cartoon 1. kp-tf inspect lists them."
    ]
