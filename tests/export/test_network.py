import json
import resource
import shutil
import subprocess
import sys
import zipfile
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

from kp_tf.config.metadata import ENCODED_PREFIX, METADATA_MEMBER, read_metadata, write_metadata
from kp_tf.export import convert
from kp_tf.export.api import export_model
from kp_tf.export.onnx_file import load_onnx_network
from kp_tf.inference.networks import open_network
from kp_tf.inference.tensorflow_files import load_model
from kp_tf.models.augmented_model import select_serving_outputs
from kp_tf.outputs import MANIFEST_FILE, iterate_entries
from tests.samples import TINY_SPATIAL, build_network, create_noise, load_tiny_config


def evaluate_scores(cli, model):
    return json.loads(cli("evaluate", model, "--data", "synthetic:60", "--all", "--json")[1])


@pytest.mark.parametrize(
    ("quantize", "tolerance"), [(None, 1e-4), ("float16", 0.01), ("int8", 0.05)]
)
def test_tflite_scores_match_the_run(cli, spatial_run, tmp_path, quantize, tolerance):
    file, options = tmp_path / "model.tflite", ["--quantize", quantize] if quantize else []
    status, output, errors = cli("export", spatial_run, "--format=tflite", "--out", file, *options)
    assert (status, errors) == (0, "")
    assert output.startswith("Wrote")
    assert {"size_kb", "latency_ms", "mae_px_change"} <= set(output.split())
    private = {"trained_on", "trained_on_redacted"}
    exported, source = map(read_metadata, (file, spatial_run / "model.keras"))
    assert exported.model_dump(exclude=private) == source.model_dump(exclude=private)
    expected = evaluate_scores(cli, spatial_run)
    assert evaluate_scores(cli, file)["mae_px"] == pytest.approx(expected["mae_px"], rel=tolerance)

    interpreter = Interpreter(str(file))
    dtypes = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    convolutions = [op for op in interpreter._get_ops_details() if "CONV" in op["op_name"]]
    expected_dtype = np.int8 if quantize == "int8" else np.float32
    assert {dtypes[op["outputs"][0]] for op in convolutions} == {expected_dtype}


def test_saved_model_serves_any_batch_size_without_kp_tf(cli, spatial_run, tmp_path):
    directory = tmp_path / "saved"
    for _ in range(2):
        assert cli("export", spatial_run, "--format", "savedmodel", "--out", directory)[0] == 0
    assert set(tmp_path.iterdir()) == {directory, tmp_path / MANIFEST_FILE}
    assert ENCODED_PREFIX.encode() not in (directory / "saved_model.pb").read_bytes()
    variables = tf.train.list_variables(f"{directory}/variables/variables")
    stored_count = sum(np.prod(shape) for _, shape in variables)
    assert stored_count < 1.1 * load_model(spatial_run / "model.keras").count_params()
    expected = evaluate_scores(cli, spatial_run)["mse"]
    assert evaluate_scores(cli, directory)["mse"] == pytest.approx(expected, rel=1e-3)
    script = (
        "import sys; sys.modules['kp_tf'] = None; import tensorflow as tf;"
        f"model = tf.saved_model.load({str(directory)!r});"
        "outputs = model.signatures['serving_default'](image=tf.zeros((3, 32, 32, 1)));"
        "print(outputs['points'].shape, outputs['confidence'].shape)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "(3, 5, 2) (3, 5)\n"


def test_failed_verification_leaves_no_file(cli, spatial_run, tmp_path, monkeypatch):
    config = load_tiny_config(*TINY_SPATIAL)
    untrained = select_serving_outputs(build_network(config))
    content = convert.convert_to_tflite(untrained, None, np.empty((0, 32, 32, 1)))
    monkeypatch.setattr(convert, "convert_to_tflite", lambda *_: content)
    status, _, errors = cli("export", spatial_run, "--format", "tflite", "--out", tmp_path / "x")
    assert status == 2
    assert "verification failed: drift_crop_px=" in errors
    assert not list(tmp_path.iterdir())


def test_onnx_matches_keras_for_any_batch_size(cli, spatial_run, tmp_path):
    file = tmp_path / "model.onnx"
    for _ in range(2):
        status, _, errors = cli("export", spatial_run, "--format", "onnx", "--out", file)
        assert (status, errors) == (0, "")
        # The second export must recognize the first by its metadata alone.
        (tmp_path / MANIFEST_FILE).unlink()
    images = np.float32([create_noise(seed, 32, 32) for seed in range(3)])[..., None]
    actual = load_onnx_network(file)(images)
    expected = load_model(spatial_run / "model.keras")(images)
    for name in ("points", "confidence"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3)


def test_model_outside_a_run_directory_requires_data(cli, spatial_run, tmp_path):
    file = shutil.copy(spatial_run / "model.keras", tmp_path / "mine.keras")
    (tmp_path / "config.yaml").write_text("belongs to: another program")
    errors = cli("export", file, "--format", "tflite", "--out", tmp_path / "x.tflite")[2]
    assert "Pass its faces as --data" in errors


@pytest.mark.parametrize("format", ["tflite", "savedmodel", "onnx"])
def test_export_model_converts_nested_models(format, spatial_run, tmp_path, capsys):
    keras.utils.set_random_seed(0)
    metadata = read_metadata(spatial_run / "model.keras")
    backbone = keras.Sequential(
        [layers.Rescaling(1 / 255), layers.Conv2D(4, 1, 2), layers.Flatten(), layers.Dense(10)]
    )
    image = keras.Input((32, 32, 1))
    points = layers.Rescaling(1, 16)(layers.Reshape((5, 2))(backbone(image)))
    model = keras.Model(image, {"points": points, "confidence": keras.ops.sigmoid(points[..., 0])})
    model.save(model_file := tmp_path / "mine.keras")
    write_metadata(metadata.model_copy(update={"terms": ["CC0"]}), model_file)

    path = tmp_path / f"mine.{format}"
    scores = export_model(model_file, str(path), format, data="synthetic:20")
    assert capsys.readouterr().out == ""
    assert scores["terms"] == ["CC0"]
    files = iterate_entries(path) if path.is_dir() else [path]
    content = b"".join(file.read_bytes() for file in files)
    if format == "tflite":
        with zipfile.ZipFile(path) as archive:
            content += archive.read(METADATA_MEMBER)
    assert metadata.trained_on
    assert not any(entry.encode() in content for entry in metadata.trained_on)
    assert b'"trained_on_redacted":true' in content
    assert scores["drift_crop_px"] < 1e-3
    images = np.float32(create_noise(0, 32, 32))[None, ..., None]
    network = load_onnx_network(path) if format == "onnx" else open_network(path)
    np.testing.assert_allclose(network(images)["points"], model(images)["points"], atol=1e-3)


def test_write_error_in_saved_model_is_one_line(cli, spatial_run, tmp_path):
    command = ["export", spatial_run, "--format", "savedmodel", "--out", tmp_path / "saved"]
    limits, write_saved_model = resource.getrlimit(resource.RLIMIT_FSIZE), convert.write_saved_model

    def write_with_size_limit(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write_saved_model(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(convert, "write_saved_model", write_with_size_limit):
        status, _, errors = cli(*command)
    assert (status, errors) == (
        2,
        f"error: {command[-1]}: can't write this path (File too large)\n",
    )
    assert not list(tmp_path.iterdir())
