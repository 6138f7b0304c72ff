"""Layers that change pixel values and leave keypoints unchanged."""

import math
from typing import Any

import numpy as np
from keras import ops

from kp_tf.backend import Tensor
from kp_tf.layers.base import (
    Batch,
    KeypointAugmentation,
    check_range,
    get_pixel_grid,
    get_texture,
    occlude,
    register,
)

# As fractions of the image's size.
MAX_BLUR_SIGMA = 0.012
OCCLUSION_SIZES, CLUTTER_SIZES = (0.1, 0.4), (0.15, 0.55)
NOISE_PATTERN_COUNT = 16


class RandomApplication(KeypointAugmentation):
    """Base class for layers that change each image with some probability."""

    def __init__(self, probability: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.probability = check_range("probability", probability)


@register
class RandomTone(KeypointAugmentation):
    """Changes each image's gamma, contrast and brightness, in that order.

    Args:
        brightness: The maximum offset, as a fraction of 255.
        contrast: The contrast factor about mid-gray is within 1 ± `contrast`.
        gamma: The exponent is log-uniform from 1 / (1 + `gamma`) to 1 + `gamma`.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 3

    def __init__(
        self,
        brightness: float = 0,
        contrast: float = 0,
        gamma: float = 0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.brightness = check_range("brightness", brightness)
        self.contrast = check_range("contrast", contrast)
        self.gamma = check_range("gamma", gamma, math.inf)

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        gamma, contrast, brightness = (2 * value[..., None] - 1 for value in random_values)
        images = batch["images"] / 255
        if self.gamma:
            exponent = ops.power(1.0 + self.gamma, gamma)
            images = ops.exp(exponent * ops.log(ops.maximum(images, 1e-12)))
        images += self.contrast * contrast * (images - 0.5) + self.brightness * brightness
        return {"images": 255 * ops.clip(images, 0, 1)}


@register
class RandomShading(KeypointAugmentation):
    """Brightens one side of a random line and darkens the other, with a soft or a hard edge.

    Args:
        factor: Pixel values are multiplied by a factor within 1 ± `factor`.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 4

    def __init__(self, factor: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.factor = check_range("factor", factor)

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        direction, offset, sharpness, strength = random_values
        (x, y), angle = _get_relative_grid(batch["images"]), 2 * math.pi * direction
        distance = (x - 0.5) * ops.cos(angle) + (y - 0.5) * ops.sin(angle) + 0.5 * (offset - 0.5)
        gain = 1 + self.factor * strength * ops.clip(distance * (2 + 30 * sharpness**3), -1, 1)
        return {"images": ops.minimum(batch["images"] * gain[..., None], 255)}


@register
class RandomNoise(KeypointAugmentation):
    """Adds Gaussian noise, whose standard deviation is usually far below the maximum.

    Args:
        factor: The maximum standard deviation, as a fraction of 255.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 2

    def __init__(self, factor: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.factor = check_range("factor", factor)

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, (pattern, strength) = batch["images"], random_values
        # Choosing among fixed patterns is much cheaper than sampling every pixel.
        shape = (NOISE_PATTERN_COUNT, *images.shape[1:])
        patterns = np.random.default_rng(0).standard_normal(shape, np.float32)
        noise = ops.take(patterns, ops.cast(pattern[:, 0, 0] * len(patterns), "int32"), axis=0)
        deviation = 255 * self.factor * (2 * strength[..., None] - 1) ** 3
        return {"images": ops.clip(images + deviation * noise, 0, 255)}


@register
class RandomBlur(RandomApplication):
    """Applies a Gaussian blur, with a sigma of up to 1.2% of the image's longer side.

    Args:
        probability: The probability for each image.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 2

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, (trigger, strength) = batch["images"], random_values
        height, width = images.shape[1:3]
        sigma = ops.where(
            trigger < self.probability, strength * MAX_BLUR_SIGMA * max(height, width), 0
        )

        def get_kernel_matrix(size: int) -> Tensor:
            x, y = get_pixel_grid(size, size)
            return ops.softmax(ops.square(x - y) * (-0.5 / ops.square(ops.maximum(sigma, 0.1))))

        images = ops.einsum("biy,byxc->bixc", get_kernel_matrix(height), images)
        return {"images": ops.einsum("byxc,bjx->byjc", images, get_kernel_matrix(width))}


@register
class RandomOcclusion(RandomApplication):
    """Fills a rectangle of 10% to 40% of each side with gray. Occluded keypoints stay labeled.

    Args:
        probability: The probability for each image.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 6

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, (trigger, gray, *geometry) = batch["images"], random_values
        u, v = _get_shape_coordinates(images, geometry, OCCLUSION_SIZES)
        mask = (trigger < self.probability) & (ops.abs(u) < 1) & (ops.abs(v) < 1)
        return occlude(batch, mask, 255 * gray[..., None])


@register
class RandomClutter(RandomApplication):
    """Fills an ellipse of 15% to 55% of each side with texture from elsewhere in the image.

    It imitates hands and hair. Occluded keypoints stay labeled.

    Args:
        probability: The probability for each image.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 6

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, (trigger, brightness, *geometry) = batch["images"], random_values
        u, v = _get_shape_coordinates(images, geometry, CLUTTER_SIZES)
        texture = ops.minimum(get_texture(images) * (0.5 + brightness[..., None]), 255)
        mask = (trigger < self.probability) & (u**2 + v**2 < 1)
        return occlude(batch, mask, texture)


def _get_relative_grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each pixel's x and y as fractions of the width and height."""
    height, width = images.shape[1:3]
    x, y = get_pixel_grid(height, width)
    return x / width, y / height


def _get_shape_coordinates(
    images: Tensor, geometry: list[Tensor], size_range: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Returns pixel coordinates in which a randomly positioned shape spans -1 to 1."""
    center_x, center_y, *sizes = geometry
    (x, y), (minimum, maximum) = _get_relative_grid(images), size_range
    width, height = (minimum + size * (maximum - minimum) for size in sizes)
    return 2 * (x - center_x) / width, 2 * (y - center_y) / height
