import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from kp_tf import Landmarker, UserError
from kp_tf.config.metadata import BUNDLED_DIRECTORY, find_model_file
from tests.test_format_1 import FACE, STORED


def test_bundled_name_takes_precedence_over_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "saved_model", "mobile")
    assert find_model_file("mobile") == BUNDLED_DIRECTORY / "mobile.tflite"
    assert find_model_file("./mobile") == find_model_file(Path("mobile")) == Path("mobile")


@pytest.mark.parametrize("nested", [False, True])
def test_saved_model_with_file_op_is_rejected_before_running(tmp_path, nested):
    written = tmp_path / "written"

    def write_marker():
        tf.io.write_file(str(written), "text")

    @tf.function(input_signature=[tf.TensorSpec((None, 32, 32, 1), name="image")])
    def serve(image):
        (tf.function(write_marker) if nested else write_marker)()
        return {"points": image[:, :5, :2, 0], "confidence": image[:, :5, 0, 0]}

    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), serve)
    shutil.copytree(STORED / "saved_model/assets.extra", tmp_path / "model/assets.extra")
    with pytest.raises(UserError, match="WriteFile could touch files"):
        Landmarker(tmp_path / "model")
    assert not written.exists()


def test_zip_bomb_is_rejected_before_extraction(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("kp_tf.json", bytes(80_000_000))
    with pytest.raises(UserError, match="would unpack to 80 MB"):
        Landmarker(tmp_path)


def test_landmarker_from_run_directory_is_picklable():
    landmarker, image = Landmarker(STORED / "run"), FACE.image.decode()
    instances = landmarker, pickle.loads(pickle.dumps(landmarker))
    np.testing.assert_array_equal(
        *(instance(image, [FACE.box])[0].points for instance in instances)
    )
