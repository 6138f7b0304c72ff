"""Small data sets and configs for the tests."""

import json
from functools import cache
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from matplotlib.cbook import get_sample_data
from PIL import Image

from kp_tf import train_model
from kp_tf.config.architecture import ResNet
from kp_tf.config.loading import load_config
from kp_tf.config.metadata import Metadata
from kp_tf.config.schema import Predict
from kp_tf.formats.kaggle import FEATURES
from kp_tf.formats.shapes import get_reference_shape
from kp_tf.geometry import transform_points
from kp_tf.images.loading import ImageFile
from kp_tf.layouts import create_numbered_layout
from kp_tf.layouts.conversion import LayoutConverter
from kp_tf.models.storage import save_model
from kp_tf.training.assembly import create_network

TRAIN_SCRIPT = Path(__file__).parents[1] / "train.py"
PORTRAIT = Path(get_sample_data("grace_hopper.jpg", asfileobj=False))
EYES = np.array([[222, 191], [306, 187]])

TINY = [
    "data.path=synthetic:40",
    "crop={width: 16, height: 16}",
    "model.backbone={type: cnn, channels: [4]}",
    "model.head={type: dense}",
    "train={epochs: 2, batch_size: 8, precision: float32}",
]
TINY_SPATIAL = [
    "crop={width: 32, height: 32, region: box, margin: 0.6}",
    "model.backbone={type: mobile, channels: [16, 32], blocks: [0, 1]}",
    "model.head={type: spatial, stride: 4}",
    "train.loss=distance",
]


def load_tiny_config(*overrides):
    return load_config("quickstart", [*TINY, *overrides])


def train_tiny(directory, *overrides, **options):
    return train_model("quickstart", None, directory, overrides=[*TINY, *overrides], **options)


def build_network(config, point_count=5):
    """Builds a config's network for numbered points, without reading its data."""
    mean_shape = np.full((point_count, 2), 7.0)
    return create_network(
        config, create_metadata(create_numbered_layout(point_count), config.crop, mean_shape)
    )


def load_offline_config(name):
    model = load_config(name).model
    pretrained = isinstance(model.backbone, ResNet) and not model.start_from
    return load_config(name, ["model.backbone.weights=null"] * pretrained)


def get_tiny_arguments(*overrides):
    return ["--config", "quickstart", *(f"--set={setting}" for setting in [*TINY, *overrides])]


def create_metadata(layout, crop, mean_shape):
    return Metadata(
        layout=layout,
        crop=crop,
        predict=Predict(),
        mean_shape=mean_shape.tolist(),
        model=load_tiny_config().model,
        trained_on=[],
    )


def save_fixed_model(directory, layout, crop, points):
    """Saves a model that predicts `points`, plus 1 for a white crop."""
    image = keras.Input((crop.height, crop.width, 1))
    dense = keras.layers.Dense(points.size, name="points_values")
    gray = keras.layers.GlobalAveragePooling2D()(image)
    outputs = {
        "points": keras.layers.Reshape(points.shape)(dense(gray)),
        "confidence": keras.layers.Dense(len(points), "sigmoid", kernel_initializer="zeros")(gray),
    }
    dense.set_weights([np.full((1, points.size), 1 / 255), points.ravel()])
    save_model(
        keras.Model(image, outputs),
        create_metadata(layout, crop, points),
        directory / "model.keras",
    )


def to_image_pixels(crops, points):
    return transform_points(np.linalg.inv(crops.matrices), points)


@cache
def get_strategy(replicas):
    """Cached, because two mirrored strategies in one process would share collective keys."""
    if replicas == 1:
        return tf.distribute.get_strategy()
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@cache
def load_portrait():
    """The public-domain portrait of Grace Hopper, as RGB."""
    return ImageFile(PORTRAIT).decode("RGB")


def create_frame(*lefts, seed=0):
    """A noisy video frame, with a half-size portrait at each of `lefts`."""
    frame = Image.new("RGB", (640, 300), "gray")
    for left in lefts:
        frame.paste(Image.fromarray(load_portrait()).reduce(2), (left, 0))
    sensor_noise = np.random.default_rng(seed).normal(0, 4, (300, 640, 3))
    return (np.asarray(frame) + sensor_noise).clip(0, 255).astype(np.uint8)


def get_face_points(layout):
    """A face of 200 px in a known layout. Points that the bundled model lacks are at its center."""
    known, shape = get_reference_shape()
    shape = 200 * (shape - shape.min(axis=0)) + 20
    points = LayoutConverter(known, layout)(shape)
    return np.where(np.isnan(points), shape.mean(axis=0), points).round(2)


def get_eye_centers(points):
    return points[36:48].reshape(2, 6, 2).mean(axis=1)


def parse_json_lines(text):
    return list(map(json.loads, text.splitlines()))


def create_noise(seed, width=40, height=30):
    return np.random.default_rng(seed).integers(0, 256, (height, width), np.uint8)


def draw_dot(width, height, x, y, sigma):
    squared = (np.arange(width) - x) ** 2 + (np.arange(height)[:, None] - y) ** 2
    return 255 * np.exp(-squared / (2 * sigma**2))


def compute_centroid(image):
    rows, columns = np.indices(image.shape)
    return np.array([(columns * image).sum(), (rows * image).sum()]) / image.sum()


def write_image(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)


def write_pts(file, points, seed=0):
    write_image(file.with_suffix(".png"), create_noise(seed))
    lines = "".join(f"{x + 1} {y + 1}\n" for x, y in points)
    file.write_text(f"version: 1\nn_points:  {len(points)}\n{{\n{lines}}}\n")


def write_asf(file, fractions, seed=0):
    write_image(file.with_suffix(".png"), create_noise(seed))
    lines = "".join(f"0 \t4 \t{x} \t{y} \t{i} \t0 \t0\n" for i, (x, y) in enumerate(fractions))
    file.write_text(f"# points\n{len(fractions)}\n\n#\n{lines}\n# host image\n{file.stem}.png\n")


def format_pixels(seed):
    return " ".join(map(str, create_noise(seed, 96, 96).ravel()))


def format_kaggle_csv(points):
    rows = [
        ["" if np.isnan(value) else str(value) for value in face.ravel()] + [format_pixels(seed)]
        for seed, face in enumerate(points)
    ]
    return "".join(",".join(row) + "\n" for row in [[*FEATURES, "Image"], *rows])
