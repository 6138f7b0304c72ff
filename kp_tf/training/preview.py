"""Draws a batch as training augments it, for `kp-tf inspect`."""

import keras
import numpy as np
from PIL import Image

from kp_tf.data import Datasets
from kp_tf.images.grids import draw_keypoint_grid
from kp_tf.models.augmented_model import apply_augmentation
from kp_tf.models.detector_model import get_axis_ends
from kp_tf.training.assembly import create_augmentation

SAMPLE_COUNT = 16


def draw_augmented_samples(datasets: Datasets) -> Image.Image:
    keras.utils.set_random_seed(datasets.config.seed)
    images, targets = next(iter(datasets.build_train(SAMPLE_COUNT)))
    batch = {**(targets if isinstance(targets, dict) else {"keypoints": targets}), "images": images}
    batch = apply_augmentation(create_augmentation(datasets.config, datasets.metadata), batch, True)
    points = get_axis_ends(batch["faces"]) if "faces" in batch else batch["keypoints"]
    return draw_keypoint_grid(np.asarray(batch["images"]), np.asarray(points))
