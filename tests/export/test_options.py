import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from kp_tf import UserError
from kp_tf.export.api import export_model
from kp_tf.export.flatbuffer import parse_model
from kp_tf.inference.networks import ModelFile
from tests.samples import create_frame


@pytest.mark.parametrize("size", ["320X288", (320, 288)])
def test_size_makes_all_detector_shapes_static(size, tmp_path):
    file, image = tmp_path / "fixed.tflite", np.float32(create_frame(0)[None, :288, :320, :1])
    export_model("face_detector", file, size=size)
    tensors = parse_model(file.read_bytes()).subgraphs[0].tensors
    assert all(tensor.shapeSignature is None for tensor in tensors)
    interpreter = Interpreter(str(file))
    assert interpreter.get_input_details()[0]["shape"].tolist() == [1, 288, 320, 1]
    actual = interpreter.get_signature_runner()(image=image)
    np.testing.assert_equal(actual, ModelFile("face_detector").network(image))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mobile --format pipeline --size 640", "such as 640x480"),
        ("mobile --format pipeline --size 64x48", "must be from 96x96"),
        ("mobile --format pipeline --size 8000x8000", "must be from 96x96"),
        ("mobile --format pipeline --quantize int8", "Remove --quantize"),
        ("mobile --format pipeline --detector mobile", "not a detector"),
        ("mobile --format pipeline --max-faces 101", "--max-faces must be an integer in [1, 100]"),
        ("face_detector --format pipeline", "is a detector"),
        ("mobile --format tflite --size 128x128", "--size is for detectors"),
        ("mobile --format tflite --max-faces 2", "--max-faces requires --format pipeline"),
        ("mobile --format onnx --quantize int8", "--quantize requires"),
        ("face_detector --format tflite --size 100x128", "such as 112x128"),
    ],
)
def test_command_rejects_invalid_options(cli, tmp_path, arguments, message):
    status, _, errors = cli("export", *arguments.split(), "--out", tmp_path / "output")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tflight"}, "did you mean 'tflite'"),
        ({"quantize": "int4"}, "did you mean 'int8'"),
        ({"size": 640}, "such as 640x480"),
        ({"size": (640, 480, 3)}, "such as 640x480"),
        ({"max_faces": 0}, "max-faces must be an integer"),
        ({"min_face": "40"}, "min-face must be an integer"),
    ],
)
def test_export_model_rejects_invalid_arguments(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        export_model("mobile", tmp_path / "output", **{"format": "pipeline"} | options)
