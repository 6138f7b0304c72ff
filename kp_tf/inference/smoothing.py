"""Temporal keypoint smoothing: strong at rest, and weak in motion."""

import math
from functools import cache

import numpy as np

from kp_tf.layouts import Layout
from kp_tf.layouts.parts import get_eye_openings, get_mouth_openings, get_part

# In hertz. The cutoff rises by `SPEED_GAIN` for each face size per second of speed.
MIN_CUTOFF, SPEED_GAIN, VELOCITY_CUTOFF = 0.1, 20, 1.0
# An eye or mouth bypasses the filter when its gap changes by this fraction of the face size.
BYPASS_GAP_CHANGE = 0.012


class OneEuroFilter:
    """The One Euro filter (Casiez et al., 2012), with a velocity per keypoint.

    A blink ends before the filtered velocity responds, so sudden eye and mouth changes bypass it.
    Rows of `points` beyond those of `layout` are pupils, whose saccades bypass it too.
    """

    def __init__(self, points: np.ndarray, time: float, layout: Layout) -> None:
        self.points, self.velocity, self.time = points, np.zeros_like(points), time
        self.raw_points, self.frame_count = points, 1
        self.gap_matrix, self.membership = _build_gap_matrices(layout, len(points))

    def __call__(self, points: np.ndarray, time: float, face_side: float) -> np.ndarray:
        """Returns the smoothed (points, 2) keypoints of the frame at `time`."""
        if time > self.time:
            dt, side, delta = time - self.time, max(face_side, 1), points - self.points
            velocity = (points - self.raw_points) / dt
            self.velocity += _compute_alpha(VELOCITY_CUTOFF, dt) * (velocity - self.velocity)
            speed = np.hypot(self.velocity[:, :1], self.velocity[:, 1:]) / side
            self.frame_count += 1
            # Starts as a running mean, or the first frame's error would take seconds to decay.
            alpha = _compute_alpha(MIN_CUTOFF + SPEED_GAIN * speed, dt)
            alpha = np.maximum(alpha, 1 / self.frame_count)
            gaps = np.square(self.gap_matrix @ delta).sum(axis=1, keepdims=True)
            bypass = self.membership @ np.minimum(gaps / (BYPASS_GAP_CHANGE * side) ** 2, 1) ** 2
            points, self.raw_points = self.points + np.maximum(alpha, bypass) * delta, points
        self.points, self.time = points, time
        return points


def _compute_alpha(cutoff: float | np.ndarray, dt: float) -> float | np.ndarray:
    """Returns the smoothing factor of a first-order low-pass filter."""
    rate = 2 * math.pi * dt * cutoff
    return rate / (1 + rate)


@cache
def _build_gap_matrices(layout: Layout, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (openings, points) map to mean gaps, and the (points, openings) membership."""
    eyes, mouths = get_eye_openings(layout), get_mouth_openings(layout)
    pupils = range(len(layout.points), row_count)
    shape = (2, len(eyes) + len(mouths) + len(pupils), row_count)
    gap_matrix, membership = np.zeros(shape, np.float32)
    # A pupil's gap is its offset from the face's centroid.
    for row, pupil in enumerate(pupils, len(eyes) + len(mouths)):
        gap_matrix[row, : pupils.start] = -1 / pupils.start
        gap_matrix[row, pupil] = membership[row, pupil] = 1
    for row, opening in enumerate([*eyes, *mouths]):
        upper, lower = np.array(opening[1:]).T
        gap_matrix[row, upper], gap_matrix[row, lower] = -1 / len(upper), 1 / len(upper)
        membership[row, np.r_[upper, lower] if opening in eyes else get_part(layout, "mouth")] = 1
    return gap_matrix, membership.T
