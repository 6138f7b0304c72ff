"""Writes ONNX files with tf2onnx and runs them in ONNX Runtime. Requires the `onnx` extra."""

from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from kp_tf.config.metadata import METADATA_MEMBER, Metadata
from kp_tf.inference.networks import Network

if TYPE_CHECKING:
    import keras

OPSET = 17


def write_onnx(model: keras.Model, metadata: Metadata, file: Path) -> None:
    """Writes `model` with a dynamic batch size, and `metadata` as a model property."""
    import tensorflow as tf
    import tf2onnx

    signature = [tf.TensorSpec(model.inputs[0].shape, name="image")]
    forward = tf.function(lambda image: model(image, training=False), autograph=False)
    proto, _ = tf2onnx.convert.from_function(forward, signature, opset=OPSET)
    onnx.helper.set_model_props(proto, {METADATA_MEMBER: metadata.model_dump_json(by_alias=True)})
    file.write_bytes(proto.SerializeToString())


def load_onnx_network(file: Path) -> Network:
    session = onnxruntime.InferenceSession(file.read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(names, session.run(names, {"image": images}), strict=True))


def read_metadata_keys(file: Path) -> list[str]:
    """Returns the keys of the model properties, or an empty list if `file` is not ONNX."""
    try:
        return [entry.key for entry in onnx.load_from_string(file.read_bytes()).metadata_props]
    except DecodeError:
        return []
