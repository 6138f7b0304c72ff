"""Augmentation layers for a detector's batches, which have `faces` in place of `keypoints`.

`faces` is (batch, faces, 6), with NaN rows as padding: the center's x and y, the half axis from
there to the person's left side, whether the face is a positive, and whether its roll is known.
"""

import math
from typing import Any

from keras import ops

from kp_tf.backend import Tensor
from kp_tf.layers.base import (
    Batch,
    KeypointAugmentation,
    check_range,
    get_pixel_grid,
    get_texture,
    register,
    sample_bilinear,
    select_pixels,
)
from kp_tf.layers.geometric import LinearMap


@register
class RandomSceneAffine(KeypointAugmentation):
    """Resamples a window of an image to the detector's input, and transforms its faces.

    The batch also has `scale`, (batch,) output pixels per window pixel, and `bounds`, (batch, 4)
    left, top, right and bottom of the image within the window. With `training=False`, the layer
    applies only `scale`.

    Args:
        output_size: (height, width) of the result.
        rotation: The maximum angle in either direction, in degrees.
        shear: The maximum shear angle, in degrees.
        stretch: The aspect ratio changes by a factor from 1 / (1 + `stretch`) to 1 + `stretch`.
        flip: Whether to flip half of the images horizontally.
        extra_rotation: An additional maximum angle for some images, in degrees.
        extra_rotation_probability: The probability of that additional rotation.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 6

    def __init__(
        self,
        output_size: tuple[int, int],
        rotation: float = 0,
        shear: float = 0,
        stretch: float = 0,
        flip: bool = False,
        extra_rotation: float = 0,
        extra_rotation_probability: float = 0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.output_size, self.flip = output_size, flip
        self.rotation = check_range("rotation", rotation, 180)
        self.shear = check_range("shear", shear, 45)
        self.stretch = check_range("stretch", stretch)
        self.extra_rotation = check_range("extra_rotation", extra_rotation, 180)
        self.extra_rotation_probability = check_range(
            "extra_rotation_probability", extra_rotation_probability
        )

    def call(self, inputs: Batch, training: bool = True) -> Batch:
        if training:
            return super().call(inputs)
        # Values of 0.5 give no rotation, shear, stretch or flip.
        neutral = ops.full((ops.shape(inputs["images"])[0], self.random_count), 0.5, "float32")
        return {**inputs, **self._fused_augment(dict(inputs), neutral)}

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        rotation, extra, trigger, shear, stretch, flip = (2 * value - 1 for value in random_values)
        extra = ops.where(trigger < 2 * self.extra_rotation_probability - 1, extra, 0)
        angle = (self.rotation * rotation + self.extra_rotation * extra) * math.pi / 180
        sign = ops.where(flip < 0, -1.0, 1.0) if self.flip else 1.0
        scale, aspect = batch["scale"][:, None, None], ops.power(1.0 + self.stretch, stretch / 2)
        shear = math.radians(self.shear) * shear
        linear_map = LinearMap.compose(angle, shear, sign * scale * aspect, scale / aspect)

        (height, width), window_center = self.output_size, (batch["images"].shape[1] - 1) / 2
        x, y = get_pixel_grid(height, width)
        x, y = linear_map.invert().apply(x - (width - 1) / 2, y - (height - 1) / 2)
        left, top, right, bottom = ops.unstack(batch["bounds"][:, :, None, None], axis=1)
        x = ops.minimum(ops.maximum(x + window_center, left), right)
        y = ops.minimum(ops.maximum(y + window_center, top), bottom)
        images = sample_bilinear(batch["images"], x, y)

        x, y, axis_x, axis_y, is_positive, has_roll = ops.split(batch["faces"], 6, axis=2)
        x, y = linear_map.apply(x - window_center, y - window_center)
        # A flip swaps the person's left and right, which reverses the axis.
        similarity = LinearMap.compose(angle, 0 * shear, scale, sign * scale)
        axis_x, axis_y = similarity.apply(axis_x, axis_y)
        distance_outside = ops.maximum(ops.abs(x) - width / 2, ops.abs(y) - height / 2)
        is_positive = ops.where(distance_outside < 0, is_positive, 0)
        x, y = x + (width - 1) / 2, y + (height - 1) / 2
        faces = ops.concatenate([x, y, axis_x, axis_y, is_positive, has_roll], axis=2)
        is_visible = distance_outside < ops.sqrt(axis_x**2 + axis_y**2)
        return {"images": images, "faces": ops.where(is_visible, faces, math.nan)}


@register
class RandomFaceOcclusion(KeypointAugmentation):
    """Covers part of each image's first face with one ellipse: a mask, gray or texture.

    Args:
        mask: The probability of a gray ellipse over the mouth.
        occlusion: Otherwise, the probability of a gray ellipse at a random position.
        clutter: Otherwise, the probability of texture at a random position.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 8

    def __init__(
        self,
        mask: float = 0,
        occlusion: float = 0,
        clutter: float = 0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.mask = check_range("mask", mask)
        self.occlusion = check_range("occlusion", occlusion)
        self.clutter = check_range("clutter", clutter)

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, (*triggers, offset, direction, width, height, gray) = batch["images"], random_values
        is_mask = triggers[0] < self.mask
        is_gray = is_mask | (triggers[1] < self.occlusion)

        # Pixel coordinates in which the face spans -1 to 1, with v pointing to the chin.
        center_x, center_y, dx, dy = ops.split(batch["faces"][:, :1, :4], 4, axis=2)
        x, y = get_pixel_grid(*images.shape[1:3])
        x, y = (x - center_x) / (dx**2 + dy**2), (y - center_y) / (dx**2 + dy**2)
        u, v = x * dx + y * dy, y * dx - x * dy

        radius, angle = 0.5 + 0.7 * offset, 2 * math.pi * direction
        u -= ops.where(is_mask, 0.3 * (direction - 0.5), radius * ops.cos(angle))
        v -= ops.where(is_mask, 0.35 + 0.15 * offset, radius * ops.sin(angle))
        u /= ops.where(is_mask, 0.75 + 0.2 * width, 0.4 + 0.5 * width)
        v /= ops.where(is_mask, 0.55 + 0.15 * height, 0.4 + 0.5 * height)
        gray = 255 * ops.where(is_mask, ops.sqrt(gray), gray)
        fill = select_pixels(is_gray, gray[..., None], get_texture(images))
        mask = (is_gray | (triggers[2] < self.clutter)) & (u**2 + v**2 < 1)
        return {"images": select_pixels(mask, fill, images)}
