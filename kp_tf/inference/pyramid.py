"""The image pyramid over which the detector searches."""

from typing import NamedTuple

import numpy as np

from kp_tf.images.cropping import downsample_image

# The range of face sizes that one level covers, in that level's pixels.
MIN_LEVEL_FACE, MAX_LEVEL_FACE = 20, 80
# The smallest face that a detector trains on. A search can end without a finer level above this.
MIN_RELIABLE_FACE = 15
LEVEL_STEP = MAX_LEVEL_FACE // MIN_LEVEL_FACE
# In a close-up, the face can exceed the image's shorter side by this factor.
MAX_FACE_TO_IMAGE_RATIO = 1.5
# An image up to this size is always searched at full resolution too.
SMALL_IMAGE_SIDE = 96


class Level(NamedTuple):
    """A grayscale image, downsampled by `factor`."""

    image: np.ndarray
    factor: int


def build_pyramid(image: np.ndarray, min_face: int, stop_early: bool = False) -> list[Level]:
    """Returns the levels that cover faces of at least `min_face` pixels, coarsest first.

    The factors are 2, 8, 32 and so on regardless of `min_face`, so a lower limit only adds levels.
    `stop_early` adds factor 4, which gives a search one more opportunity to terminate.
    """
    levels = [Level(image, 1)]
    while MAX_FACE_TO_IMAGE_RATIO * (side := min(levels[-1].image.shape)) > MAX_LEVEL_FACE:
        previous, factor = levels[-1]
        use_octave = factor == 1 or (stop_early and factor < 8) or side <= MAX_LEVEL_FACE
        step = 2 if use_octave else LEVEL_STEP
        levels.append(Level(downsample_image(previous, step, step), factor * step))
    sufficient_count = sum(MIN_LEVEL_FACE * level.factor <= min_face for level in levels)
    finest = max(sufficient_count - 1, 0) if max(image.shape) > SMALL_IMAGE_SIDE else 0
    return levels[finest:][::-1]
