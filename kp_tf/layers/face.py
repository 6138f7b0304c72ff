"""Layers that draw on a face, using its 68 keypoints in iBUG's order.

A face with an unlabeled keypoint in the affected part is left unchanged.
"""

from itertools import pairwise

import numpy as np
from keras import ops

from kp_tf.backend import Tensor
from kp_tf.errors import UserError
from kp_tf.layers.base import (
    Batch,
    get_pixel_grid,
    occlude,
    register,
    sample_bilinear,
    split_coordinates,
)
from kp_tf.layers.photometric import RandomApplication

# iBUG's layout, without and with the pupils.
POINT_COUNTS = (68, 70)
EYES = (slice(36, 42), slice(42, 48))
LOWER_LID_BY_UPPER_LID = {37: 41, 38: 40, 43: 47, 44: 46}
# An eyelid point counts as at least this fraction of its arch's height, even near a corner.
MIN_ARCH_HEIGHT = 0.5
# In half eye widths: the lashes, which move with the lid, and the skin that stretches.
LASH_HEIGHT, LID_HEIGHT = 0.14, 0.6
# The fraction of the eye that a blink closes. Half of all blinks reach the maximum.
MIN_CLOSURE, MAX_CLOSURE = 0.4, 0.94
# Jaw points, clockwise in the image.
MASK_POLYGON = (15, 12, 10, 8, 6, 4, 1)


@register
class RandomBlink(RandomApplication):
    """Closes the eyes fully or partly, by warping the upper eyelids with their keypoints.

    Args:
        probability: The probability for each image.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 2

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, keypoints, (trigger, depth) = batch["images"], _get_keypoints(batch), random_values
        closure = ops.minimum(MIN_CLOSURE + 2 * depth * (MAX_CLOSURE - MIN_CLOSURE), MAX_CLOSURE)
        has_eyes = ~ops.isnan(ops.sum(keypoints[:, 36:48], axis=(1, 2), keepdims=True))
        closure = ops.where((trigger < self.probability) & has_eyes, closure, 0)
        finite = ops.nan_to_num(keypoints)
        x, y = get_pixel_grid(*images.shape[1:3])
        for eye in EYES:
            x, y = _warp_eyelid(finite[:, eye], x, y, closure)
        targets = np.array([LOWER_LID_BY_UPPER_LID.get(i, i) for i in range(keypoints.shape[1])])
        keypoints += closure * (ops.take(finite, targets, axis=1) - finite)
        return {"images": sample_bilinear(images, x, y), "keypoints": keypoints}


@register
class RandomFaceMask(RandomApplication):
    """Draws a pleated gray mask over the nose, mouth and chin.

    Args:
        probability: The probability for each image.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 4

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, keypoints = batch["images"], _get_keypoints(batch)
        trigger, gray, height, pleats = random_values
        x, y = get_pixel_grid(*images.shape[1:3])
        top = keypoints[:, 28:29] + height * (keypoints[:, 30:31] - keypoints[:, 28:29])
        mask = trigger < self.probability
        for start, end in pairwise([top, *(keypoints[:, i : i + 1] for i in MASK_POLYGON), top]):
            (start_x, start_y), (dx, dy) = split_coordinates(start), split_coordinates(end - start)
            mask &= dx * (y - start_y) - dy * (x - start_x) > -2 * ops.sqrt(dx**2 + dy**2)
        (top_x, top_y), (dx, dy) = (
            split_coordinates(top),
            split_coordinates(keypoints[:, 8:9] - top),
        )
        position = ((x - top_x) * dx + (y - top_y) * dy) / (dx**2 + dy**2 + 1)
        folds = ops.abs(ops.mod(position * (1 + 4 * pleats), 1) - 0.5)
        cloth = (30 + 225 * ops.sqrt(gray)) * (1 - 0.3 * pleats * folds - 0.15 * position)
        return occlude(batch, mask, cloth[..., None])


@register
class RandomSunglasses(RandomApplication):
    """Draws a dark, rounded lens over each eye.

    Args:
        probability: The probability for each image.
        seed: Makes the sequence of random values reproducible.
    """

    random_count = 4

    def augment(self, batch: Batch, random_values: list[Tensor]) -> Batch:
        images, keypoints = batch["images"], _get_keypoints(batch)
        trigger, width, height, tint = random_values
        x, y = get_pixel_grid(*images.shape[1:3])
        dx, dy = split_coordinates(keypoints[:, 8:9] - keypoints[:, 27:28])
        face_height = ops.sqrt(dx**2 + dy**2 + 1)
        mask = False
        for eye in (keypoints[:, indices] for indices in EYES):
            center_x, center_y = split_coordinates(ops.mean(eye, axis=1, keepdims=True))
            eye_width = ops.norm(eye[:, 3:4] - eye[:, :1], axis=2, keepdims=True) + 1
            u = ((x - center_x) * dy - (y - center_y) * dx) / face_height / eye_width
            v = ((x - center_x) * dx + (y - center_y) * dy) / face_height**2 - 0.03
            lens = ops.abs(u / (0.9 + 0.3 * width)) ** 3 + ops.abs(v / (0.13 + 0.08 * height)) ** 3
            mask = (lens < 1) | mask
        tinted = 20 * width[..., None] + images * 0.4 * tint[..., None] ** 2
        return occlude(batch, (trigger < self.probability) & mask, tinted)


def _get_keypoints(batch: Batch) -> Tensor:
    if (count := batch["keypoints"].shape[1]) not in POINT_COUNTS:
        raise UserError(f"This layer needs iBUG's 68 keypoints. Received: {count}")
    return batch["keypoints"]


def _warp_eyelid(eye: Tensor, x: Tensor, y: Tensor, closure: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the source coordinates of the pixels at (x, y) after the upper lid is lowered."""
    center = (eye[:, :1] + eye[:, 3:4]) / 2
    (center_x, center_y), (dx, dy) = (
        split_coordinates(center),
        split_coordinates(eye[:, 3:4] - center),
    )
    squared_radius = dx**2 + dy**2 + 1e-6

    def to_eye_frame(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = x - center_x, y - center_y
        return (x * dx + y * dy) / squared_radius, (y * dx - x * dy) / squared_radius

    def get_lid_height(*indices: int) -> Tensor:
        """Evaluates at each `u` an arch through the eye's corners and two lid points."""
        (u1, v1), (u2, v2) = (to_eye_frame(*split_coordinates(eye[:, i : i + 1])) for i in indices)
        first, second = (
            v / ops.maximum(1 - u * u, MIN_ARCH_HEIGHT) for u, v in ((u1, v1), (u2, v2))
        )
        fraction = ops.clip((u - u1) / ops.maximum(u2 - u1, 1e-4), 0, 1)
        return ops.maximum(1 - u * u, 0) * (first + fraction * (second - first))

    u, v = to_eye_frame(x, y)
    upper, lower = get_lid_height(1, 2), get_lid_height(5, 4)
    lid_shift = closure * ops.maximum(lower - upper, 0)
    skin_ramp = (v - (upper - LID_HEIGHT)) / (lid_shift + LID_HEIGHT - LASH_HEIGHT)
    opening_ramp = (lower - v) / ops.maximum(lower - upper - lid_shift, 1e-4)
    shift = lid_shift * ops.clip(ops.minimum(skin_ramp, opening_ramp), 0, 1)
    return x + shift * dy, y - shift * dx
