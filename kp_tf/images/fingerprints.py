"""Image fingerprints: low frequencies of the whole frame, and of a region around a face.

The frame's coefficients select candidates for a copy, and the face's confirm them. Coefficients
are in gray levels, so the norm of a difference is the RMS difference of the low-passed pixels.
"""

import math
from functools import lru_cache

import cv2
import numpy as np

from kp_tf.geometry import Box
from kp_tf.images.hashes import (
    EXACT_DIGITS,
    PERCEPTUAL_DIGITS,
    THUMBNAIL_SIDE,
    ImageHashes,
    create_thumbnail,
)

# (x level, y level, x offset, y offset). A side is 2 ** (-level / 2) of the image's side, and the
# center is `offset` quarter sides from the image's center, so a region applies at any image size.
Region = tuple[int, int, int, int]
FULL_FRAME: Region = (0, 0, 0, 0)
MAX_LEVEL, MAX_OFFSET = 12, 127
# A region's side is about this multiple of the face's side, and at least this many pixels.
REGION_SCALE, MIN_REGION_SIDE = 1.2, 48

FREQUENCY_COUNT, FACE_LENGTH = 5, 16
_FREQUENCIES = sorted(np.ndindex(FREQUENCY_COUNT, FREQUENCY_COUNT), key=lambda uv: math.hypot(*uv))
_ROWS, _COLUMNS = np.array(_FREQUENCIES).T
# The factors by which a horizontal flip multiplies the coefficients. A face has no constant term.
FRAME_FLIP = (1 - 2 * (_COLUMNS % 2)).astype(np.float32)
FACE_FLIP = FRAME_FLIP[1 : FACE_LENGTH + 1]

# Re-encoding changes a region by up to (FACE_NOISE_SIDE / side in pixels) ** FACE_NOISE_EXPONENT
# gray levels, and a frame by up to FRAME_NOISE / side. benchmarks/duplicates.py tests these bounds.
FACE_NOISE_SIDE, FACE_NOISE_EXPONENT, MIN_FACE_TOLERANCE = 88, 1.5, 0.15
FRAME_NOISE, MIN_FRAME_TOLERANCE = 250, 1.5
# The error of resizing, as a multiple of that of re-encoding.
RESIZE_FACTOR = 3.5
# The tolerances are at most these fractions of the contrast, so that dark images stay distinct.
MAX_FACE_FRACTION, MAX_FRAME_FRACTION = 0.2, 0.08
# Below this contrast few gray levels remain and faces look alike, so the fraction shrinks.
LOW_CONTRAST = 4

FINGERPRINT_DTYPE = np.dtype(
    [
        ("exact", f"S{EXACT_DIGITS}"),
        ("perceptual", f"S{PERCEPTUAL_DIGITS}"),
        ("size", np.int32, 2),
        ("frame", np.float32, len(FRAME_FLIP)),
        ("region", np.int8, 4),
        ("face", np.float32, FACE_LENGTH),
    ]
)


def compute_fingerprint(image: np.ndarray, box: Box | None) -> tuple:
    """Returns the `FINGERPRINT_DTYPE` fields of a grayscale image with a face in `box`."""
    thumbnail, size = create_thumbnail(image), image.shape[::-1]
    frame = cv2.dct(thumbnail)[_ROWS, _COLUMNS] / THUMBNAIL_SIDE
    region = _select_region(box, *size) if box else FULL_FRAME
    hashes = ImageHashes.from_image(image, thumbnail)
    return *hashes, size, frame, region, describe_region(image, region)


def describe_region(image: np.ndarray, region: Region) -> np.ndarray:
    """Returns the (FACE_LENGTH,) sine coefficients of a region, without its mean brightness."""
    columns, x_basis, x_sums = _create_basis(region[0], region[2], image.shape[1])
    rows, y_basis, y_sums = _create_basis(region[1], region[3], image.shape[0])
    # Unlike BLAS, `einsum` starts no threads, and converts the pixels in small blocks.
    coefficients = np.einsum("uy,yx->ux", y_basis, image[rows, columns]) @ x_basis.T
    coefficients -= coefficients[0, 0] * y_sums[:, None] * x_sums
    return coefficients[_ROWS, _COLUMNS][1 : FACE_LENGTH + 1]


def flip_regions(regions: np.ndarray, flip_mask: np.ndarray | bool) -> np.ndarray:
    """Returns (count, 4) regions, mirrored horizontally where `flip_mask` is true."""
    return np.where(np.reshape(flip_mask, (-1, 1)), regions * (1, 1, -1, 1), regions)


def compute_face_tolerance(
    faces: np.ndarray, regions: np.ndarray, sizes: np.ndarray, is_resized: np.ndarray | bool
) -> np.ndarray:
    """Returns the largest distance from each of `faces` to a copy of (width, height) `sizes`."""
    sides = np.sqrt((sizes * 2.0 ** (regions[..., :2] / -2)).prod(axis=-1))
    noise = np.maximum((FACE_NOISE_SIDE / sides) ** FACE_NOISE_EXPONENT, MIN_FACE_TOLERANCE)
    contrast = np.linalg.norm(faces, axis=-1)
    limit = MAX_FACE_FRACTION * contrast * np.minimum(contrast / LOW_CONTRAST, 1)
    return np.minimum(noise * np.where(is_resized, RESIZE_FACTOR, 1), limit)


def compute_frame_tolerance(frames: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the largest distance from each of `frames` to a copy of (width, height) `sizes`."""
    noise = np.maximum(FRAME_NOISE / sizes.min(axis=-1), MIN_FRAME_TOLERANCE)
    return np.minimum(noise, MAX_FRAME_FRACTION * np.linalg.norm(frames[..., 1:], axis=-1))


def _select_region(box: Box, width: int, height: int) -> Region:
    side, levels, offsets = max(REGION_SCALE * box.side, MIN_REGION_SIDE), [], []
    for center, length in zip(box.center.tolist(), (width, height), strict=True):
        level = min(max(round(2 * math.log2(length / side)), 0), MAX_LEVEL)
        position = min(max((center + 0.5) / length - 0.5, -0.5), 0.5)
        levels.append(level)
        offsets.append(min(max(round(4 * position * 2 ** (level / 2)), -MAX_OFFSET), MAX_OFFSET))
    return levels[0], levels[1], offsets[0], offsets[1]


@lru_cache(maxsize=1024)
def _create_basis(level: int, offset: int, length: int) -> tuple[slice, np.ndarray, np.ndarray]:
    """Returns one axis's pixel range, each sine's integral over each pixel, and relative sums."""
    low, high = (
        length * min(max(0.5 + (offset + end) / 4 * 2 ** (-level / 2), 0), 1) for end in (-2, 2)
    )
    start, stop = math.floor(low), math.ceil(high)
    edges = ((np.arange(start, stop + 1) - low) / (high - low)).clip(0, 1)
    frequencies = np.pi * np.arange(1, FREQUENCY_COUNT + 1)[:, None]
    basis = (-math.sqrt(2) * np.diff(np.cos(frequencies * edges)) / frequencies).astype(np.float32)
    return slice(start, stop), basis, basis.sum(axis=1) / basis[0].sum()
