"""Converts a Keras model to a SavedModel or a TFLite flatbuffer."""

import re
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.schema_py_generated import Model

from kp_tf.export.flatbuffer import parse_model
from kp_tf.export.gpu_rewrites import rewrite_for_gpu
from kp_tf.export.options import Quantization
from kp_tf.files import create_system_temporary_path
from kp_tf.inference.tensorflow_files import SIGNATURE
from kp_tf.models.heads import FLOAT32_PREFIX


def write_saved_model(model: keras.Model, directory: Path, batch_size: int | None = None) -> None:
    # The endpoint captures the weights. Tracking the model as well would store them twice.
    archive = keras.export.ExportArchive()
    image_spec = tf.TensorSpec((batch_size, *model.inputs[0].shape[1:]), name="image")
    archive.add_endpoint(SIGNATURE, lambda image: model(image, training=False), [image_spec])
    try:
        archive.write_out(str(directory), verbose=False)
    except tf.errors.OpError as error:
        # Its message ends with the system's reason, as in "PATH; No space left on device".
        reason = re.search(r"; ([\w ]+)", error.message)
        raise OSError(reason[1].strip() if reason else error.message) from error


def convert_to_tflite(
    model: keras.Model, quantize: Quantization | None, images: np.ndarray
) -> bytes:
    """Converts `model`. The (count, height, width, channels) `images` calibrate int8 ranges."""
    with create_system_temporary_path("saved_model") as directory:
        # A static batch size removes the shape arithmetic that mobile accelerators do not support.
        write_saved_model(rewrite_for_gpu(model), directory, batch_size=1)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(directory), [SIGNATURE])
        if quantize is Quantization.float16:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16]
        is_int8 = quantize is Quantization.int8
        content = bytearray(_quantize_int8(converter, images) if is_int8 else converter.convert())
    # The converter sets dynamic dimensions to 1, a size at which a detector fails to load.
    graph = Model.GetRootAs(content).Subgraphs(0)
    graph.Tensors(graph.Inputs(0)).ShapeAsNumpy()[1:] = images.shape[1:]
    return bytes(content)


def _quantize_int8(converter: tf.lite.TFLiteConverter, images: np.ndarray) -> bytes:
    float32_tensors = _list_float32_tensors(converter.convert())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images)
    # The debugger is TensorFlow's only API for selective quantization.
    return tf.lite.experimental.QuantizationDebugger(
        converter=converter,
        debug_dataset=converter.representative_dataset,
        debug_options=tf.lite.experimental.QuantizationDebugOptions(
            denylisted_nodes=float32_tensors
        ),
    ).get_nondebug_quantized_model()


def _list_float32_tensors(content: bytes) -> list[str]:
    """Returns the tensors of keypoint decoding and SELU, which need more than 256 levels."""
    graph = parse_model(content).subgraphs[0]
    names = [tensor.name.decode() for tensor in graph.tensors]
    decoder_indices: set[int] = set()
    for operator in graph.operators:
        index = operator.outputs[0]
        if f"/{FLOAT32_PREFIX}" in names[index] or decoder_indices.intersection(operator.inputs):
            decoder_indices.add(index)
    selu_names = [name for name in names if "/Selu" in name]
    return selu_names + [names[index] for index in decoder_indices | set(graph.outputs)]
