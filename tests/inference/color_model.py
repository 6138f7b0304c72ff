"""A hand-built RGB landmark model with known outputs: it locates a red dot and a blue dot."""

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from kp_tf.config.metadata import write_metadata
from kp_tf.config.schema import Crop, Predict
from kp_tf.layouts import Layout
from tests.samples import EYES, create_frame, create_metadata

CROP = Crop(width=64, height=64, region="box", margin=0.25, color_mode="rgb")
LAYOUT = Layout(("red", "blue"))
MEAN_SHAPE = np.array([[18.0, 20.0], [45.0, 43.0]])
# The dots' positions in the half-size portrait. They are on the right eye and the left jaw.
DOTS = np.array([EYES[0] / 2, [165, 145]]).round()


def create_dotted_frame(left):
    """Returns a frame with a gray portrait at `left`, and the (2, 2) positions of its two dots.

    Only the dots are colored, so a model that receives grayscale cannot locate them.
    """
    frame = create_frame(left)[..., [1, 1, 1]]
    rows, columns = np.indices(frame.shape[:2])
    positions = np.add(DOTS, [left, 0])
    for (x, y), color in zip(positions, ([255, 0, 0], [0, 0, 255]), strict=True):
        frame[np.hypot(columns - x, rows - y) <= 5] = color
    return np.ascontiguousarray(frame), positions


def create_color_model(use_loop=False):
    """Returns the centroids of red and blue in excess of green, with a constant confidence of 1."""
    grid = np.indices((CROP.height, CROP.width), "float32")[::-1].reshape(2, -1).T

    def compute_outputs(images):
        excess = ops.relu(images[..., ::2] - images[..., 1:2] - 10) + 1e-6
        weights = ops.transpose(ops.reshape(excess, (-1, len(grid), 2)), (0, 2, 1))
        points = ops.matmul(weights, grid) / ops.sum(weights, axis=2, keepdims=True)
        if use_loop:
            points = ops.fori_loop(0, 4, lambda _, values: values + 2, points - 8)
        return {"points": points, "confidence": ops.ones_like(points[..., 0])}

    image = keras.Input((CROP.height, CROP.width, 3), batch_size=1)
    return keras.Model(image, keras.layers.Lambda(compute_outputs)(image))


def write_color_model(file, passes=1, use_loop=False):
    """Writes the model as a TFLite file with metadata, and returns `file`."""
    metadata = create_metadata(LAYOUT, CROP, MEAN_SHAPE)
    metadata = metadata.model_copy(update={"predict": Predict(passes=passes)})
    return write_tflite(create_color_model(use_loop), metadata, file)


def write_tflite(model, metadata, file):
    archive = keras.export.ExportArchive()
    spec = tf.TensorSpec(model.input.shape, name="image")
    archive.add_endpoint("serving_default", lambda image: model(image), [spec])
    archive.write_out(directory := str(file.with_suffix("")), verbose=False)
    file.write_bytes(tf.lite.TFLiteConverter.from_saved_model(directory).convert())
    write_metadata(metadata, file)
    return file
