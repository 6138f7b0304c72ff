"""The base class of the augmentation layers, and the image operations that they share."""

from typing import Any

import keras
from keras import ops

from kp_tf.backend import Tensor, fuse_with_xla, get_replica
from kp_tf.errors import UserError

Batch = dict[str, Tensor]

register = keras.saving.register_keras_serializable("kp_tf")


class KeypointAugmentation(keras.layers.Layer):
    """Base class for augmentation layers. A subclass sets `random_count` and implements `augment`.

    Args:
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 1

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        # A float16 coordinate is only accurate to an eighth of a pixel.
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._fused_augment = fuse_with_xla(self._cast_and_augment)
        self.built = True

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        """Returns the entries of `batch` that change.

        Args:
            batch: The layer's inputs, with a batch axis and float32 images.
            random_values: `random_count` tensors of shape (batch, 1, 1), uniform from 0 to 1.
        """
        raise NotImplementedError

    def call(self, inputs: Batch, training: bool = True) -> Batch:
        if not isinstance(inputs, dict) or "images" not in inputs:
            raise UserError(f"{type(self).__name__} takes a dict with 'images' and 'keypoints'")
        if not training:
            return inputs
        is_unbatched = len(inputs["images"].shape) == 3
        batch = {key: value[None] for key, value in inputs.items()} if is_unbatched else inputs
        # Each replica takes its slice of the global batch's values, so that the result does not
        # depend on the number of replicas.
        replica_index, replica_count = get_replica()
        shape = (replica_count, ops.shape(batch["images"])[0], self.random_count)
        random_values = keras.random.uniform(shape, dtype="float32", seed=self.seed_generator)
        changes = self._fused_augment(dict(batch), random_values[replica_index])
        return {
            **inputs,
            **{key: value[0] if is_unbatched else value for key, value in changes.items()},
        }

    def _cast_and_augment(self, batch: Batch, random_values: Tensor) -> Batch:
        batch = batch | {
            key: ops.cast(batch[key], "float32") for key in batch.keys() & {"images", "keypoints"}
        }
        return self.augment(batch, ops.unstack(random_values[:, :, None, None], axis=1))


def check_range(name: str, value: float, maximum: float = 1) -> float:
    """Returns `value`, or raises a UserError if it is not between 0 and `maximum`."""
    if not (isinstance(value, int | float) and 0 <= value <= maximum):
        raise UserError(f"`{name}` must be a number from 0 to {maximum}. Received: {value!r}")
    return value


def get_pixel_grid(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Returns each pixel's x, shaped (1, 1, width), and y, shaped (1, height, 1)."""
    x, y = ops.arange(width, dtype="float32"), ops.arange(height, dtype="float32")
    return x[None, None, :], y[None, :, None]


def split_coordinates(points: Tensor) -> tuple[Tensor, Tensor]:
    """Splits (batch, points, 2) into x and y, each (batch, points, 1)."""
    return points[..., :1], points[..., 1:]


def select_pixels(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Selects between two images by a (batch, height, width) mask."""
    return ops.where(mask[..., None], if_true, if_false)


def sample_bilinear(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Samples images at (batch, height, width) coordinates, replicating the border.

    `keras.ops.image.affine_transform` does not compile with XLA on TensorFlow.
    """
    height, width, channels = images.shape[1:]
    x, y = ops.clip(x, 0, width - 1), ops.clip(y, 0, height - 1)
    left, top = ops.minimum(ops.floor(x), width - 2), ops.minimum(ops.floor(y), height - 2)
    image_start = ops.arange(ops.shape(images)[0], dtype="int32")[:, None, None] * (height * width)
    top_left = image_start + ops.cast(top, "int32") * width + ops.cast(left, "int32")
    pixels = ops.reshape(images, (-1, channels))

    def interpolate_row(indices: Tensor) -> Tensor:
        first, second = (ops.take(pixels, indices + step, axis=0) for step in (0, 1))
        return first + (second - first) * (x - left)[..., None]

    upper, lower = interpolate_row(top_left), interpolate_row(top_left + width)
    return upper + (lower - upper) * (y - top)[..., None]


def occlude(batch: Batch, mask: Tensor, fill: Tensor) -> Batch:
    """Fills a (batch, height, width) mask, and lowers the `visibility` of keypoints under it."""
    changes = {"images": select_pixels(mask, fill, batch["images"])}
    if "visibility" in batch:
        x, y = split_coordinates(ops.nan_to_num(batch["keypoints"]))
        coverage = sample_bilinear(ops.cast(mask[..., None], "float32"), x, y)[:, :, 0, 0]
        changes["visibility"] = batch["visibility"] * (1 - coverage)
    return changes


def get_texture(images: Tensor) -> Tensor:
    """Returns the images flipped vertically and rolled, as a source of occluding texture."""
    return ops.roll(ops.flip(images, axis=1), images.shape[2] // 2, axis=2)


def center_crop(batch: Batch, height: int, width: int) -> Batch:
    """Crops the padding from a batch's images, and shifts its keypoints to match."""
    images = batch["images"]
    top, left = (images.shape[-3] - height) // 2, (images.shape[-2] - width) // 2
    if top <= 0 and left <= 0:
        return batch
    return {
        **batch,
        "images": images[..., top : top + height, left : left + width, :],
        "keypoints": batch["keypoints"] - ops.array([left, top], "float32"),
    }
