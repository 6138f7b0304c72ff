"""Crops model inputs identically for training and prediction. OpenCV is 5x faster than Pillow."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from kp_tf.config.schema import Crop
from kp_tf.geometry import AffineRow, invert_matrix

BORDER_MODE = cv2.BORDER_REPLICATE
# Bounds on the antialiasing blur, in pixels. `MIN_SIGMA` has no effect, so it is skipped.
MIN_SIGMA, MAX_SIGMA = 0.25, 2
LOW_CONTRAST_RANGE = 64
# A sharp crop averages blocks whose side is a power of two, and at most this many crop pixels.
SHARP_BLOCK_RATIO = 1.25


def to_grayscale(image: np.ndarray) -> np.ndarray:
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def stretch_contrast(image: np.ndarray) -> np.ndarray:
    """Rescales an image to 0 to 255 if its values span less than `LOW_CONTRAST_RANGE`."""
    if _has_contrast(_sample_grid(image)):
        return image
    low, high = np.percentile(_sample_grid(image, 512), [0.1, 99.9])
    if not 0 < high - low < LOW_CONTRAST_RANGE:
        return image
    return cv2.LUT(image, np.interp(np.arange(256), [low, high], [0, 255]).astype(np.uint8))


def prepare_image(image: np.ndarray, color_mode: str) -> np.ndarray:
    """Applies `stretch_contrast` in a model's `color_mode`.

    An RGB image with enough contrast is returned as is, since a crop converts only its own window.
    """
    if color_mode == "rgb" or image.ndim == 2:
        return stretch_contrast(image)
    if _has_contrast(to_grayscale(_sample_grid(image))):
        return image
    return stretch_contrast(to_grayscale(image))


def _sample_grid(image: np.ndarray, side: int = 32) -> np.ndarray:
    step = 1 + max(image.shape) // side
    return np.ascontiguousarray(image[::step, ::step])


def _has_contrast(sample: np.ndarray) -> bool:
    low, high, *_ = cv2.minMaxLoc(sample.reshape(len(sample), -1))
    return high - low >= LOW_CONTRAST_RANGE


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resizes with area averaging when shrinking, and bicubic interpolation when enlarging."""
    if image.shape[:2] == (height, width):
        return image
    interpolation = cv2.INTER_AREA if width < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, (width, height), interpolation=interpolation)


def downsample_image(image: np.ndarray, factor_x: int, factor_y: int) -> np.ndarray:
    """Averages blocks of `factor_x` by `factor_y` pixels. One block must fit in the image."""
    # OpenCV is many times faster at a factor of 2 than at any other.
    while factor_x % 2 == factor_y % 2 == 0 and factor_x * factor_y > 4:
        image, factor_x, factor_y = downsample_image(image, 2, 2), factor_x // 2, factor_y // 2
    if factor_x == factor_y == 1:
        return image
    return cv2.resize(image, None, fx=1 / factor_x, fy=1 / factor_y, interpolation=cv2.INTER_AREA)


def crop_image(
    image: np.ndarray,
    matrix: np.ndarray,
    crop: Crop,
    padding: int = 0,
    *,
    sharp: bool = False,
    black_border: bool = False,
) -> np.ndarray:
    """Returns an antialiased crop: (height, width), or (height, width, 3) if `crop` is RGB.

    Args:
        image: A grayscale or RGB image. Its border pixels are replicated beyond its edges.
        matrix: The (2, 3) or (3, 3) transform from image pixels to crop pixels.
        crop: The output size and color mode.
        padding: The number of additional pixels on every side.
        sharp: Whether to average blocks without blurring, as the detector's pyramid does.
        black_border: Whether pixels outside the image are black instead of replicated.
    """
    inverse = [(a, b, offset - padding * (a + b)) for a, b, offset in invert_matrix(matrix)]
    return sample_image(image, inverse, crop, padding, sharp=sharp, black_border=black_border)


def sample_image(
    image: np.ndarray,
    inverse_rows: Sequence[AffineRow],
    crop: Crop,
    padding: int = 0,
    *,
    sharp: bool = False,
    black_border: bool = False,
) -> np.ndarray:
    """`crop_image`, given the two rows of the transform from output pixels to image pixels."""
    size = crop.width + 2 * padding, crop.height + 2 * padding
    inverse_x, inverse_y = inverse_rows
    columns, block_x, sigma_x, inverse_x = _plan_resampling(inverse_x, size, image.shape[1], sharp)
    rows, block_y, sigma_y, inverse_y = _plan_resampling(inverse_y, size, image.shape[0], sharp)

    window, is_rgb = image[rows, columns], crop.color_mode == "rgb"
    window = downsample_image(window if is_rgb else to_grayscale(window), block_x, block_y)
    if max(sigma_x, sigma_y) > MIN_SIGMA:
        window = cv2.GaussianBlur(window, (0, 0), sigma_x, sigmaY=sigma_y, borderType=BORDER_MODE)
    if is_rgb and window.ndim == 2:
        window = cv2.cvtColor(window, cv2.COLOR_GRAY2RGB)
    inverse, flags = np.array([inverse_x, inverse_y]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border_mode = cv2.BORDER_CONSTANT if black_border else BORDER_MODE
    return cv2.warpAffine(window, inverse, size, flags=flags, borderMode=border_mode)


def _plan_resampling(
    inverse: AffineRow, size: tuple[int, int], length: int, sharp: bool
) -> tuple[slice, int, float, AffineRow]:
    """Returns one image axis's window, block size, blur sigma, and `inverse` into that window."""
    per_column, per_row, offset = inverse
    step, spans = math.hypot(per_column, per_row), (per_column * size[0], per_row * size[1])
    center, radius = offset + (spans[0] + spans[1]) / 2, (abs(spans[0]) + abs(spans[1])) / 2
    low, high = center - radius, center + radius
    start = min(max(math.floor(low - step - 1), 0), length - 1)
    stop = min(max(math.ceil(high + step + 1), start + 1), length)
    max_block = 2 ** math.floor(math.log2(step * SHARP_BLOCK_RATIO)) if sharp else step / 2
    block = max(1, min(int(max_block), stop - start))
    # Block averaging, blur and interpolation together match a triangle filter of radius `step`.
    variance = (step**2 / 6 - (block**2 - 1) / 12) / block**2 - 1 / 6
    sigma = MIN_SIGMA if sharp else math.sqrt(min(max(variance, MIN_SIGMA**2), MAX_SIGMA**2))
    offset = (offset - start + 0.5) / block - 0.5
    return slice(start, stop), block, sigma, (per_column / block, per_row / block, offset)
