"""A frame's power-of-two image pyramid, and bilinear crops from it."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kp_tf.config.schema import Crop
from kp_tf.export.pipeline.geometry import CropTransform, compute_norm
from kp_tf.export.pipeline.tensor import Tensor, concatenate, where
from kp_tf.images.cropping import LOW_CONTRAST_RANGE, SHARP_BLOCK_RATIO
from kp_tf.inference.pyramid import Level

# The scale and zero point of pixels, which stay int8 until a network needs them.
PIXEL_QUANTIZATION = (1, -128)
# The int8 RGB weights of each output channel. Grayscale is 0.299 R + 0.587 G + 0.114 B.
CHANNEL_WEIGHTS = {"grayscale": np.array([[65, 127, 25]]), "rgb": np.eye(3)}
# Convolutions fill their SIMD lanes only if this many pixels are packed as channels.
# More would only add multiplications by zero.
PACKED_PIXELS = 8
MIN_LEVEL_SIDE = 8
# Contrast is measured on a grid with this many samples per side.
CONTRAST_SAMPLES = 32
# Interpolating blocks of b pixels blurs like a triangle filter of radius 1.22 b. This ratio selects
# the level whose blur is nearest to the crop's step.
SMOOTH_BLOCK_RATIO = math.sqrt(2 / 1.5)


class ImagePyramid:
    """Converts a (1, height, width, 3) uint8 frame into network inputs in `color_mode`."""

    def __init__(self, image: Tensor, color_mode: str = "grayscale") -> None:
        self.graph, self.shape = image.graph, image.shape[1:3]
        # A runtime would reshape any input with the same pixel count, such as a portrait frame for
        # a landscape one. This unused comparison makes it report the two shapes instead.
        _ = image.take(0, axis=2).astype(np.float32) > np.zeros((self.shape[0], 3))
        # XNNPACK fuses these two steps. It has no kernel for the direct conversion, which is slow.
        values = image.astype(np.float32)
        values = values.apply("QUANTIZE", [values], image.shape, np.int8, None, PIXEL_QUANTIZATION)
        rows = values.reshape(self.shape[0], -1)
        # A list of (height, width) levels for each channel, at factors 1, 2, 4 and so on.
        self.channels = [_build_levels(rows, weights) for weights in CHANNEL_WEIGHTS[color_mode]]
        self.pair_tables = [_build_pair_table(levels) for levels in self.channels]

        # The equivalent of `stretch_contrast`.
        ys, xs = np.linspace(0, np.subtract(self.shape, 1), CONTRAST_SAMPLES).astype(int).T
        samples = [levels[0].take(ys).take(xs, 1).reshape(-1) for levels in self.channels]
        sample = concatenate(samples).astype(np.float32)
        low, span = sample.min(), sample.max() - sample.min()
        is_low_contrast = (span > 0) & (span < LOW_CONTRAST_RANGE)
        self.black_level = where(is_low_contrast, low, 0)
        self.gain = 255 / where(is_low_contrast, span, 255)

    def get_level(self, level: Level, height: int, width: int) -> Tensor:
        """Returns `level` as a (1, height, width, 1) grayscale image, padded by replication."""
        (levels,) = self.channels
        pixels = _pad_or_trim(levels[int(math.log2(level.factor))], *level.image.shape)
        return self._stretch_contrast(_pad_or_trim(pixels, height, width).astype(np.float32))

    def crop_image(
        self, transform: CropTransform, crop: Crop, *, flip: bool = False, sharp: bool = False
    ) -> Tensor:
        """Samples a (1, height, width, channels) crop from the level that matches its step."""
        factors = 2.0 ** np.arange(len(self.channels[0]))
        heights, widths = np.transpose([level.shape for level in self.channels[0]])
        starts = np.cumsum(heights * widths) - heights * widths
        ratio = SHARP_BLOCK_RATIO if sharp else SMOOTH_BLOCK_RATIO
        max_factor = (compute_norm(transform.step) * ratio).maximum(1)
        level_index = (max_factor / factors).floor().minimum(1).sum() - 1
        table = self.graph.add_constant(np.stack([factors, heights, widths, starts], axis=1))
        factor, height, width, start = table[level_index.astype(np.int32)]

        columns = (np.arange(crop.width) - (crop.width - 1) / 2) * (-1 if flip else 1)
        rows = np.arange(crop.height)[:, None] - (crop.height - 1) / 2
        (x, y), (dx, dy) = (transform.center + 0.5) / factor - 0.5, transform.step / factor
        left, fraction_x = _split_coordinate(dx * columns + (x - dy * rows), width)
        top, fraction_y = _split_coordinate(dy * columns + (y + dx * rows), height)
        # A pair that starts at an odd pixel is in the second half of the table.
        index = (left + start) * 0.5
        index = index + (index - index.floor()) * len(self.pair_tables[0]) + top * (width * 0.5)
        row_indices = index.astype(np.int32), (index + width * 0.5).astype(np.int32)
        channels = []
        for pairs in self.pair_tables:
            upper, lower = (_interpolate_pairs(pairs[row], fraction_x) for row in row_indices)
            channels.append(self._stretch_contrast(_lerp(upper, lower, fraction_y)))
        return concatenate(channels, axis=3)

    def _stretch_contrast(self, values: Tensor) -> Tensor:
        return ((values - self.black_level) * self.gain).clip(0, 255)[None, :, :, None]


def _build_levels(rgb_rows: Tensor, channel_weights: np.ndarray) -> list[Tensor]:
    levels = [_pad_to_even(_average_blocks(rgb_rows, channel_weights[None]))]
    while min(levels[-1].shape) >= 2 * MIN_LEVEL_SIDE:
        levels.append(_pad_to_even(_average_blocks(levels[-1], np.ones((2, 2)))))
    return levels


def _build_pair_table(levels: list[Tensor]) -> Tensor:
    """Returns all (n, 2) pairs of adjacent pixels, because a pair costs one gather as a pixel does.

    In two consecutive copies of an odd number of pixels, every pixel starts one pair.
    """
    flattened = [level.reshape(-1) for level in levels]
    return concatenate([*flattened, flattened[-1][:1]] * 2).reshape(-1, 2)


def _interpolate_pairs(pairs: Tensor, fractions: Tensor) -> Tensor:
    """Interpolates (rows, columns, 2) int8 pairs by (rows, columns) fractions."""
    rows = pairs.reshape(len(pairs), -1)
    # A convolution deinterleaves several times faster than a slice or a transpose.
    left, right = (_average_blocks(rows, mask).astype(np.float32) for mask in np.eye(2)[:, None])
    return _lerp(left, right, fractions)


def _split_coordinate(coordinates: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the integer and fractional parts of coordinates, clamped to the image."""
    clamped = coordinates.clip(0, length - 1)
    integer = clamped.floor().minimum(length - 2)
    return integer, clamped - integer


def _lerp(start: Tensor, end: Tensor, fraction: Tensor) -> Tensor:
    return start + (end - start) * fraction


def _pad_to_even(pixels: Tensor) -> Tensor:
    return _pad_or_trim(pixels, *(side + side % 2 for side in pixels.shape))


def _pad_or_trim(pixels: Tensor, height: int, width: int) -> Tensor:
    """Resizes (rows, columns) by replicating or dropping the last rows and columns."""
    for axis, side in enumerate((height, width)):
        if pixels.shape[axis] != side:
            pixels = pixels.take(np.arange(side).clip(max=pixels.shape[axis] - 1), axis)
    return pixels


def _average_blocks(values: Tensor, weights: np.ndarray) -> Tensor:
    """Returns the weighted mean of each `weights.shape` block of (rows, columns) int8 values."""
    graph, (block_height, block_width), scale = values.graph, weights.shape, 1 / weights.sum()
    rows, columns = len(values) // block_height, values.shape[1] // block_width
    packed = math.gcd(columns, PACKED_PIXELS)
    kernel = np.einsum("op,rc->orpc", np.eye(packed), weights).reshape(packed, block_height, 1, -1)
    inputs = [
        values.reshape(1, len(values), -1, packed * block_width),
        graph.add_constant(kernel, np.int8, (scale, 0)),
        graph.add_constant(np.zeros(packed), np.int32, (scale, 0)),
    ]
    options = schema.Conv2DOptionsT(schema.Padding.VALID, strideW=1, strideH=block_height)
    means = values.apply("CONV_2D", inputs, (1, rows, columns // packed, packed), options=options)
    return means.reshape(rows, columns)
