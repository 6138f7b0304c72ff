"""Geometry on symbolic tensors. Points and vectors are (..., 2) x and y in frame pixels."""

from typing import NamedTuple, Self

import numpy as np

from kp_tf.export.pipeline.tensor import Tensor

EPSILON = 1e-9
# Maps (x, y) to the flattened matrix [[x, y], [-y, x]].
_ROTATION_BASIS = np.array([[1, 0, 0, 1], [0, 1, -1, 0]])


class CropTransform(NamedTuple):
    """A crop's center in the frame, and the frame vector of one crop pixel along x."""

    center: Tensor
    step: Tensor

    def map_to_frame(self, offsets: Tensor) -> Tensor:
        """Maps (points, 2) offsets from the crop's center to frame coordinates."""
        return offsets @ to_rotation_matrix(self.step) + self.center


class Boxes(NamedTuple):
    """Axis-aligned boxes, as their top-left and bottom-right corners."""

    low: Tensor
    high: Tensor

    @classmethod
    def from_points(cls, points: Tensor) -> Self:
        """Returns the bounding boxes of (..., points, 2) coordinates."""
        return cls(points.min(-2), points.max(-2))

    @property
    def center(self) -> Tensor:
        return (self.low + self.high) * 0.5

    @property
    def side(self) -> Tensor:
        return (self.high - self.low).max()

    def compute_iou(self, other: Boxes) -> Tensor:
        intersection = self._intersect(other)
        total = _compute_area(self.high - self.low) + _compute_area(other.high - other.low)
        return intersection / (total - intersection + EPSILON)

    def compute_overlap(self, other: Boxes) -> Tensor:
        """Returns the intersection over the smaller box's area."""
        area = _compute_area(self.high - self.low).minimum(_compute_area(other.high - other.low))
        return self._intersect(other) / (area + EPSILON)

    def _intersect(self, other: Boxes) -> Tensor:
        return _compute_area(
            (self.high.minimum(other.high) - self.low.maximum(other.low)).maximum(0)
        )


def compute_norm(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum() + EPSILON).sqrt()


def to_rotation_matrix(vector: Tensor) -> Tensor:
    """Returns the (2, 2) scaled rotation of row vectors that maps (1, 0) to `vector`."""
    return (vector[None] @ _ROTATION_BASIS).reshape(2, 2)


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes.max() * sizes.min()
