"""Boxes and affine transforms. Integer coordinates are pixel centers; x points right and y down.

Per-face arithmetic uses Python floats, because NumPy's call overhead exceeds the network's latency.
"""

import cmath
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from kp_tf.config.schema import Crop
from kp_tf.errors import UserError

# Bounds the second pass's scale, in case the first pass's points are degenerate.
MAX_ALIGNMENT_SCALE = 2
MAX_BOX_TO_IMAGE_RATIO = 4

# One row of an affine matrix: the coefficients of column and row, and the offset.
AffineRow = tuple[float, float, float]


class Box(NamedTuple):
    """An axis-aligned rectangle, in pixels.

    Args:
        left: The x coordinate of the left edge.
        top: The y coordinate of the top edge.
        width: The extent along x.
        height: The extent along y.
    """

    left: float
    top: float
    width: float
    height: float

    @classmethod
    def from_points(cls, points: np.ndarray) -> Self:
        """Returns the bounding box of (points, 2) coordinates, ignoring NaN."""
        rows = points.T.copy()
        left, top = np.fmin.reduce(rows, axis=1).tolist()
        right, bottom = np.fmax.reduce(rows, axis=1).tolist()
        return cls(left, top, right - left, bottom - top)

    @classmethod
    def from_batch(cls, points: np.ndarray) -> list[Self]:
        """Returns the bounding boxes of finite (faces, points, 2) coordinates."""
        rows = np.ascontiguousarray(points.mT)
        corners = zip(rows.min(axis=2).tolist(), rows.max(axis=2).tolist(), strict=True)
        return [cls(x, y, right - x, bottom - y) for (x, y), (right, bottom) in corners]

    @classmethod
    def from_frame(cls, width: int, height: int) -> Self:
        """Returns the box that covers an entire image of this size."""
        return cls(-0.5, -0.5, width, height)

    def validate(self, width: int, height: int) -> Self:
        """Returns this box, after checking it against an image's `width` and `height`.

        Raises:
            UserError: The box is empty, outside the image, or over 4 times the image's size.
        """
        intersects = -self.width < self.left < width and -self.height < self.top < height
        max_side = MAX_BOX_TO_IMAGE_RATIO * max(width, height)
        if not (intersects and 0 < self.width <= max_side and 0 < self.height <= max_side):
            raise UserError(f"{self} is empty, too large or outside the {width}x{height} image")
        return self

    def compute_iou(self, other: Box) -> float:
        """Returns the intersection over union with `other`, from 0 to 1."""
        if not (intersection := self._intersect(other)):
            return 0
        return intersection / (self[2] * self[3] + other[2] * other[3] - intersection)

    def compute_overlap(self, other: Box) -> float:
        """Returns the intersection with `other` over the smaller box's area, from 0 to 1."""
        intersection = self._intersect(other)
        return intersection and intersection / min(self[2] * self[3], other[2] * other[3])

    def _intersect(self, other: Box) -> float:
        (x1, y1, width1, height1), (x2, y2, width2, height2) = self, other
        if x1 + width1 <= x2 or x2 + width2 <= x1 or y1 + height1 <= y2 or y2 + height2 <= y1:
            return 0
        width = min(x1 + width1, x2 + width2) - max(x1, x2)
        return width * (min(y1 + height1, y2 + height2) - max(y1, y2))

    @property
    def center(self) -> np.ndarray:
        """The (2,) x and y of the center."""
        return np.array([self.left + self.width / 2, self.top + self.height / 2])

    @property
    def side(self) -> float:
        """The length of the longer side."""
        return max(self.width, self.height)


class BoxIndex:
    """A spatial hash for non-maximum suppression. Boxes overlap if their IoU exceeds `max_iou`."""

    CELL_SIZE = 256
    # Up to this many boxes, a linear scan is faster than hashing.
    MAX_SCAN_COUNT = 24

    def __init__(self, max_iou: float) -> None:
        self.max_iou = max_iou
        self.boxes: list[Box] = []
        self._cells: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._hashed_count = 0

    def find_nearby(self, box: Box) -> Iterable[int]:
        """Returns ascending indices that include every stored box that intersects `box`."""
        if len(self.boxes) <= self.MAX_SCAN_COUNT:
            return range(len(self.boxes))
        for index in range(self._hashed_count, len(self.boxes)):
            for cell in self._get_cells(self.boxes[index]):
                self._cells[cell].append(index)
        self._hashed_count = len(self.boxes)
        return sorted({i for cell in self._get_cells(box) for i in self._cells.get(cell, ())})

    def find_overlap(self, box: Box) -> int | None:
        """Returns the index of the first stored box that overlaps `box`, or None."""
        for index in self.find_nearby(box):
            if box.compute_iou(self.boxes[index]) > self.max_iou:
                return index
        return None

    def add_box(self, box: Box) -> None:
        self.boxes.append(box)

    def add_if_distinct(self, box: Box) -> bool:
        """Adds `box` unless it overlaps a stored box. Returns whether it was added."""
        if is_distinct := self.find_overlap(box) is None:
            self.add_box(box)
        return is_distinct

    def _get_cells(self, box: Box) -> Iterable[tuple[int, int]]:
        (left, top, width, height), size = box, self.CELL_SIZE
        columns = range(int(left // size), int((left + width) // size) + 1)
        return product(columns, range(int(top // size), int((top + height) // size) + 1))


def box_to_axis(box: Box, roll: float) -> np.ndarray:
    """Returns the (2, 2) endpoints of a segment of length `box.side` through the box's center."""
    half_axis = box.side / 2 * np.array([np.cos(roll), np.sin(roll)])
    return box.center + np.array([-half_axis, half_axis])


def axis_to_box(axis: np.ndarray) -> Box:
    """Returns the square with the center and length of a segment's (2, 2) endpoints."""
    side = float(np.hypot(*(axis[1] - axis[0])))
    left, top = (axis.mean(axis=0) - side / 2).tolist()
    return Box(left, top, side, side)


def compute_crop_matrix(crop: Crop, box: Box, roll: float = 0) -> np.ndarray:
    """Returns the (3, 3) transform from image pixels to the model's input.

    A frame is stretched to fit. A face box gets the crop's margin and keeps its aspect ratio. A
    clockwise `roll`, in radians, is undone about the box's center.
    """
    if crop.region == "frame":
        scale_x, scale_y = crop.width / box.width, crop.height / box.height
    else:
        box_to_crop = max(box.width / crop.width, box.height / crop.height)
        scale_x = scale_y = 1 / box_to_crop / (1 + 2 * crop.margin)
    cos, sin = math.cos(roll), math.sin(roll)
    a, b, c, d = scale_x * cos, scale_x * sin, -scale_y * sin, scale_y * cos
    x, y = box.left + box.width / 2, box.top + box.height / 2
    dx, dy = (crop.width - 1) / 2 - a * x - b * y, (crop.height - 1) / 2 - c * x - d * y
    return np.array([[a, b, dx], [c, d, dy], [0, 0, 1]])


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Applies (..., 3, 3) affine transforms to (..., points, 2) coordinates."""
    return points @ matrix[..., :2, :2].mT + matrix[..., None, :2, 2]


def fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns the (..., 3, 3) least-squares similarity transform from `source` to `target`.

    Both are (..., points, 2) and broadcast. Points that are NaN in either are ignored.
    """
    start, end = np.broadcast_arrays(source @ [1, 1j], target @ [1, 1j])
    valid_mask = np.isfinite(start + end)
    count = np.maximum(valid_mask.sum(axis=-1), 1)
    start_mean = start.sum(axis=-1, where=valid_mask) / count
    end_mean = end.sum(axis=-1, where=valid_mask) / count
    start, end = start - start_mean[..., None], end - end_mean[..., None]
    variance = np.sum(abs(start) ** 2, axis=-1, where=valid_mask)
    covariance = np.sum(start.conj() * end, axis=-1, where=valid_mask)
    factor = np.where(variance > 0, covariance / np.where(variance > 0, variance, 1), 1)
    offset = end_mean - factor * start_mean
    rows = [[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]]
    rows.append([0 * count, 0 * count, 0 * count + 1])
    return np.moveaxis(np.array(rows, float), (0, 1), (-2, -1))


def compute_cell_centers(cell_count: int, length: int) -> np.ndarray:
    """Returns the centers of `cell_count` equal cells along an axis of `length` pixels."""
    return ((np.arange(cell_count) + 0.5) * length / cell_count - 0.5).astype(np.float32)


def compute_cell_grid(rows: int, columns: int, crop: Crop) -> np.ndarray:
    """Returns the (rows, columns, 2) centers of a feature map's cells, in crop pixels."""
    xs, ys = compute_cell_centers(columns, crop.width), compute_cell_centers(rows, crop.height)
    return np.stack(np.meshgrid(xs, ys), axis=-1)


def estimate_roll(points: np.ndarray, mean_shape: np.ndarray) -> float:
    """Returns the clockwise rotation of (points, 2) relative to `mean_shape`, in radians.

    This is the angle of `fit_similarity(mean_shape, points)`, in closed form for prediction.
    """
    face, mean = _to_complex(points), _to_complex(mean_shape)
    return cmath.phase(np.vdot(mean - mean.sum() / len(mean), face))


def estimate_head_turn(
    points: np.ndarray, mean_shape: np.ndarray, mirror_pairs: Sequence[int]
) -> float:
    """Returns a yaw proxy: the horizontal spread of mirror pairs' midpoints over the face size."""
    pairs = list(mirror_pairs)
    valid_mask = ~np.isnan(points[:, 0] + points[pairs, 0])
    if valid_mask.sum() < 3:
        return math.nan
    roll = estimate_roll(points[valid_mask], mean_shape[valid_mask])
    upright = _to_complex(points) * np.exp(-1j * roll)
    midpoints = (upright + upright[pairs]).real[valid_mask] / 2
    return float(midpoints.std() / (_compute_extent(upright[valid_mask])[1] or math.nan))


class ShapeAligner:
    """Undoes the roll of faces and matches their bounding boxes to that of a (points, 2) shape."""

    def __init__(self, shape: np.ndarray) -> None:
        target = _to_complex(shape)
        self.center, self.side = _compute_extent(target)
        self.weights = (target - target.mean()).conj()

    def measure_faces(self, points: np.ndarray) -> list[tuple[Box, float]]:
        """Returns the square around each of (faces, points, 2) before its rotation, and its roll.

        The roll is that of `estimate_roll`, and the rotation is about the square's center.
        """
        faces, results = _to_complex(points), []
        rolls = np.angle(faces @ self.weights)
        boxes = Box.from_batch((faces * np.exp(-1j * rolls)[:, None])[..., None].view(float))
        for (x, y, width, height), roll in zip(boxes, rolls.tolist(), strict=True):
            center, side = (
                cmath.rect(1, roll) * complex(x + width / 2, y + height / 2),
                max(width, height),
            )
            results.append((Box(center.real - side / 2, center.imag - side / 2, side, side), roll))
        return results

    def compute_inverses(self, points: np.ndarray, steps: Iterable[float]) -> np.ndarray:
        """Returns (faces, 2, 3) transforms from the shape's coordinates to those of `points`.

        Each scale is within `MAX_ALIGNMENT_SCALE` of the face's entry in `steps`.
        """
        rows = []
        for ((x, y, side, _), roll), step in zip(self.measure_faces(points), steps, strict=True):
            scale = max(side / (self.side or 1), step / MAX_ALIGNMENT_SCALE)
            a = cmath.rect(min(scale, step * MAX_ALIGNMENT_SCALE), roll)
            shift = complex(x + side / 2, y + side / 2) - a * self.center
            rows.append(((a.real, -a.imag, shift.real), (a.imag, a.real, shift.imag)))
        return np.array(rows)


def invert_matrix(matrix: np.ndarray) -> tuple[AffineRow, AffineRow]:
    """Returns the two rows of the inverse of a (2, 3) or (3, 3) affine transform."""
    (a, b, dx), (c, d, dy), *_ = matrix.tolist()
    det = a * d - b * c
    return (d / det, -b / det, (b * dy - d * dx) / det), (
        -c / det,
        a / det,
        (c * dx - a * dy) / det,
    )


def round_values(values: Any, digits: int = 3) -> Any:
    """Rounds a scalar or array to Python floats, for serialization."""
    return np.asarray(values, float).round(digits).tolist()


def _to_complex(points: np.ndarray) -> np.ndarray:
    """Views (..., 2) as x + iy, so that multiplication rotates and scales."""
    return np.ascontiguousarray(points, float).view(complex)[..., 0]


def _compute_extent(points: np.ndarray) -> tuple[complex, float]:
    """Returns the center and longer side of the bounding box of complex points."""
    left, top, width, height = Box.from_points(points[:, None].view(float))
    return complex(left + width / 2, top + height / 2), max(width, height)
