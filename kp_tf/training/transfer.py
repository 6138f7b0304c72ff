"""Initializes a network from the weights of a trained model, for `model.start_from`."""

import re

import keras
import numpy as np

from kp_tf.config.metadata import find_keras_file, read_metadata
from kp_tf.data.training_data import TrainingData
from kp_tf.errors import UserError
from kp_tf.inference.predictor import LandmarkPredictor
from kp_tf.inference.tensorflow_files import create_keras_network
from kp_tf.labeling.prediction import decode_images, predict_faces
from kp_tf.layouts import IBUG_PUPILS
from kp_tf.models.heads import POINT_LAYERS
from kp_tf.models.storage import load_serving_model

FACES_PER_POINT = 64
# Layers that the starting model may lack: optional outputs, and additional residual blocks.
OPTIONAL_LAYERS = re.compile(r"presence|visibility|stage\d+_block")


def transfer_weights(source: str, network: keras.Model, data: TrainingData) -> None:
    """Copies `source`'s weights by layer name. Each keypoint starts as the most similar old one."""
    file = find_keras_file(source)
    trained, metadata = load_serving_model(file), read_metadata(file)
    old_points = (IBUG_PUPILS if metadata.model.pupils else metadata.layout).points
    if set(data.layout.points) <= set(old_points):
        point_indices = np.array([old_points.index(name) for name in data.layout.points], int)
    else:
        point_indices = _match_points(
            LandmarkPredictor(create_keras_network(trained), metadata), data
        )

    old_weights = {layer.name: layer.get_weights() for layer in trained.layers}
    for layer in filter(lambda layer: layer.trainable_weights, network.layers):
        if layer.name not in old_weights and OPTIONAL_LAYERS.match(layer.name):
            if layer.name.endswith("b_norm"):
                # The new block then starts as the identity.
                layer.gamma.assign(np.zeros(layer.gamma.shape))
            continue
        weights = old_weights.get(layer.name, [])
        if layer.name in POINT_LAYERS:
            weights = [_select_points(weight, len(old_points), point_indices) for weight in weights]
        if weights and (metadata.crop.channels, network.input.shape[3]) == (1, 3):
            weights[0] = _expand_to_rgb(weights[0], layer.weights[0].shape)
        if [weight.shape for weight in weights] != [weight.shape for weight in layer.weights]:
            raise UserError(
                f"model.start_from: {source} has no layer that fits '{layer.name}'. Omit "
                "model.backbone and model.head, and keep the crop size of a flattening head."
            )
        layer.set_weights(weights)


def _match_points(predictor: LandmarkPredictor, data: TrainingData) -> np.ndarray:
    """Returns for each labeled keypoint the predicted one with the smallest median distance."""
    valid_mask = ~np.isnan(data.train.image_points[..., 0])
    # The first faces that have each keypoint, so that a rare keypoint is matched too.
    crops = data.train.select(
        (valid_mask & (valid_mask.cumsum(axis=0) <= FACES_PER_POINT)).any(axis=1)
    )
    predicted = predict_faces(
        predictor, decode_images(crops.faces, predictor.crop.image_mode)
    ).points
    distances = np.linalg.norm(crops.image_points[:, :, None] - predicted[:, None], axis=3)
    return np.nanmedian(distances, axis=0).argmin(axis=1)


def _select_points(weight: np.ndarray, point_count: int, indices: np.ndarray) -> np.ndarray:
    by_point = weight.reshape(*weight.shape[:-1], point_count, -1)
    return by_point[..., indices, :].reshape(*weight.shape[:-1], -1)


def _expand_to_rgb(kernel: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Spreads a grayscale input kernel over three channels, and leaves other weights unchanged."""
    if kernel.ndim == 4 and shape[2] == 3 * kernel.shape[2]:
        return np.repeat(kernel, 3, axis=2) / 3
    return kernel
