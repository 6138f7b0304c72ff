"""Layers that apply one geometric transform to both images and keypoints."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops

from kp_tf.backend import Tensor
from kp_tf.layers.base import (
    Batch,
    KeypointAugmentation,
    center_crop,
    check_range,
    get_pixel_grid,
    register,
    sample_bilinear,
    split_coordinates,
)
from kp_tf.layouts import Layout

logger = logging.getLogger(__name__)

# The maximum error of a detector's box, as fractions of its size.
JITTER_SHIFT, JITTER_SCALE = 0.2, 0.25
# Fixed-point iterations that invert the bend. Each reduces the error by a factor of 2 to 10.
BEND_ITERATIONS = 8


class LinearMap(NamedTuple):
    """The matrix [[a, b], [c, d]] for each image.

    It is applied elementwise, because a GPU's TF32 matrix product is off by a tenth of a pixel.
    """

    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor

    @classmethod
    def compose(cls, angle: Tensor, shear: Tensor, scale_x: Tensor, scale_y: Tensor) -> Self:
        """Scales, then shears, then rotates. `angle` and `shear` are in radians."""
        cos, sin, slope = ops.cos(angle), ops.sin(angle), ops.tan(shear)
        return cls(
            scale_x * cos,
            scale_y * (slope * cos - sin),
            scale_x * sin,
            scale_y * (slope * sin + cos),
        )

    def apply(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.a * x + self.b * y, self.c * x + self.d * y

    def invert(self) -> Self:
        factor = 1 / (self.a * self.d - self.b * self.c)
        return type(self)(self.d * factor, -self.b * factor, -self.c * factor, self.a * factor)


@register
class RandomKeypointFlip(KeypointAugmentation):
    """Flips half of the images horizontally, and swaps their left and right keypoints.

    Args:
        layout: A layout such as `metadata.layout`, or the index that each keypoint swaps with. If
            the layout's mirror pairs are unknown, the layer logs a warning and flips nothing.
        seed: Makes the sequence of random values reproducible.
    """

    def __init__(
        self, layout: Layout | Sequence[int] | None, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(seed, **kwargs)
        pairs = layout.mirror_pairs if isinstance(layout, Layout) else layout
        self.mirror_pairs = None if pairs is None else tuple(map(int, pairs))
        if pairs is None:
            logger.warning("Flipping is disabled: the mirror pairs are unknown. Set data.mirror.")

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, keypoints = batch["images"], batch["keypoints"]
        if self.mirror_pairs is None:
            return {"images": images}
        flip_mask = random_values[0] < 0.5
        x, y = split_coordinates(ops.take(keypoints, np.array(self.mirror_pairs), axis=1))
        flipped = ops.concatenate([images.shape[2] - 1 - x, y], axis=2)
        changes = {
            "images": ops.where(flip_mask[..., None], ops.flip(images, axis=2), images),
            "keypoints": ops.where(flip_mask, flipped, keypoints),
        }
        if "visibility" in batch:
            swapped = ops.take(batch["visibility"], np.array(self.mirror_pairs), axis=1)
            changes["visibility"] = ops.where(flip_mask[..., 0], swapped, batch["visibility"])
        return changes

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"layout": self.mirror_pairs, "seed": self.seed}


@register
class RandomKeypointAffine(KeypointAugmentation):
    """Rotates, scales, shifts, shears and bends each image about its center, with its keypoints.

    Pixels outside the input replicate its border. All values are sampled uniformly for each image.

    Args:
        rotation: The maximum angle in either direction, in degrees.
        scale: The scale factor is within 1 ± `scale`.
        shift: The maximum shift, as a fraction of the output's width and height.
        shear: The maximum shear angle, in degrees.
        stretch: The aspect ratio changes by a factor from 1 / (1 + `stretch`) to 1 + `stretch`.
        bend: The maximum displacement of the edge by each term of a quadratic warp, as a fraction
            of half the output's size. At most 0.1.
        box_jitter: The probability of an additional error like that of a detector's box: a shift of
            up to 20% of the box, and a scale change of up to 25%.
        box_jitter_rotation: The additional rotation of those images, in degrees.
        box_fraction: The box's side length, as a fraction of the output's longer side.
        output_size: (height, width) of the result, for inputs with padding. With `training=False`
            such inputs are center-cropped. Defaults to the input's size.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 17

    def __init__(
        self,
        rotation: float = 0,
        scale: float = 0,
        shift: float = 0,
        shear: float = 0,
        stretch: float = 0,
        bend: float = 0,
        box_jitter: float = 0,
        box_jitter_rotation: float = 0,
        box_fraction: float = 1,
        output_size: tuple[int, int] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.rotation = check_range("rotation", rotation, 180)
        self.scale = check_range("scale", scale)
        self.shift = check_range("shift", shift)
        self.shear = check_range("shear", shear, 45)
        self.stretch = check_range("stretch", stretch)
        self.bend = check_range("bend", bend, 0.1)
        self.box_jitter = check_range("box_jitter", box_jitter)
        self.box_jitter_rotation = check_range("box_jitter_rotation", box_jitter_rotation, 180)
        self.box_fraction = check_range("box_fraction", box_fraction)
        self.output_size = output_size

    def call(self, inputs: Batch, training: bool = True) -> Batch:
        if not training and self.output_size:
            return center_crop(inputs, *self.output_size)
        return super().call(inputs, training)

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images = batch["images"]
        height, width = self.output_size or images.shape[1:3]
        signed = [2 * value - 1 for value in random_values]
        linear_map, shift_x, shift_y = self._sample_affine(signed[:11], height, width)
        input_x, input_y = (images.shape[2] - 1) / 2, (images.shape[1] - 1) / 2
        output_x, output_y = (width - 1) / 2, (height - 1) / 2

        def get_bend(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            """Returns the displacement of the point that ends up at (x, y) from the center."""
            radius = max(width, height) / 2
            u, v = ops.clip(x / radius, -1, 1), ops.clip(y / radius, -1, 1)
            a, b, c, d, e, f = (self.bend * radius * value for value in signed[11:])
            return a * u * u + b * u * v + c * v * v, d * u * u + e * u * v + f * v * v

        x, y = get_pixel_grid(height, width)
        x, y = x - output_x, y - output_y
        bend_x, bend_y = get_bend(x, y) if self.bend else (0, 0)
        x, y = linear_map.invert().apply(x - bend_x - shift_x, y - bend_y - shift_y)
        images = sample_bilinear(images, x + input_x, y + input_y)

        x, y = split_coordinates(batch["keypoints"])
        x, y = linear_map.apply(x - input_x, y - input_y)
        x, y = unbent_x, unbent_y = x + shift_x, y + shift_y
        for _ in range(BEND_ITERATIONS if self.bend else 0):
            bend_x, bend_y = get_bend(x, y)
            x, y = unbent_x + bend_x, unbent_y + bend_y
        return {"images": images, "keypoints": ops.concatenate([x + output_x, y + output_y], 2)}

    def _sample_affine(
        self, signed: list[Tensor], height: int, width: int
    ) -> tuple[LinearMap, Tensor, Tensor]:
        """Returns the linear map and the shift in x and y, from values between -1 and 1."""
        rotation, scale, shear, stretch, shift_x, shift_y, jitter, *errors = signed
        jitter_mask = jitter < 2 * self.box_jitter - 1
        box_scale, box_x, box_y, box_rotation = (ops.where(jitter_mask, e, 0) for e in errors)
        box_scale = 1 + JITTER_SCALE * box_scale
        box_shift = JITTER_SHIFT * self.box_fraction * max(width, height) / box_scale
        degrees = self.rotation * rotation + self.box_jitter_rotation * box_rotation
        scale = (1 + self.scale * scale) / box_scale
        aspect = ops.power(1.0 + self.stretch, stretch / 2)
        linear_map = LinearMap.compose(
            degrees * math.pi / 180,
            math.radians(self.shear) * shear,
            scale * aspect,
            scale / aspect,
        )
        return (
            linear_map,
            self.shift * width * shift_x + box_shift * box_x,
            self.shift * height * shift_y + box_shift * box_y,
        )
