"""Aligns faces to the ArcFace and FFHQ templates."""

from typing import Literal

import numpy as np

from kp_tf.errors import UserError, suggest_name
from kp_tf.geometry import fit_similarity, transform_points
from kp_tf.layouts import Layout
from kp_tf.layouts.parts import get_parts

Template = Literal["arcface", "ffhq"]

# The eyes, nose and mouth corners of ArcFace (Deng et al., 2019), in a 112 px crop.
ARCFACE_SIDE = 112
ARCFACE_X = (38.2946, 73.5318, 56.0252, 41.5493, 70.7299)
ARCFACE_Y = (51.6963, 51.5014, 71.7366, 92.3655, 92.2041)
# Candidate names for each of those five points, in order of preference.
ANCHOR_NAMES = (
    ("right_eye_center", "right_eye"),
    ("left_eye_center", "left_eye"),
    ("nose_tip", "imm52_nose", "nose"),
    ("mouth_right_corner", "mouth_right", "right_mouth"),
    ("mouth_left_corner", "mouth_left", "left_mouth"),
)
# InsightFace centers the template in a wider crop for multiples of this size.
ARCFACE_WIDE_SIDE = 128
# Least squares shrinks points that do not resemble the template. A profile keeps about 0.7 of the
# template's spread, and a fit below this fraction is rescaled to the full spread.
MIN_SPREAD_FRACTION = 0.5
SIZES = range(8, 2049)


def compute_template_matrix(
    points: np.ndarray, layout: Layout, size: int, template: Template
) -> np.ndarray:
    """Returns the (3, 3) transform from image pixels to `template`, in a crop of `size` pixels."""
    if template not in TEMPLATES:
        raise UserError(f"unknown template '{template}'; {suggest_name(template, TEMPLATES)}")
    if size not in SIZES:
        raise UserError(f"size must be an integer from {SIZES[0]} to {SIZES[-1]}, not {size!r}")
    return TEMPLATES[template](_get_anchors(points, layout), size)


def _get_anchors(points: np.ndarray, layout: Layout) -> np.ndarray:
    """Returns the (5, 2) points of `ANCHOR_NAMES`. A region contributes its centroid."""
    parts, anchors = get_parts(layout), np.empty((len(ANCHOR_NAMES), 2))
    for row, names in enumerate(ANCHOR_NAMES):
        indices = next((parts[name] for name in names if name in parts), None)
        if indices is None:
            raise UserError(f"aligning a face needs its {names[-1]}, which this model lacks")
        anchors[row] = points[indices].reshape(-1, 2).mean(axis=0, dtype=float)
    if np.array_equal(anchors[0], anchors[1]):
        raise UserError("cannot align a face whose eye centers coincide")
    # Names may give the image's left and right, so each pair is ordered by the face's geometry.
    down_x, down_y = anchors[3:].mean(axis=0) - anchors[:2].mean(axis=0)
    for pair in (anchors[:2], anchors[3:]):
        if (pair[1] - pair[0]) @ [down_y, -down_x] < 0:
            pair[:] = pair[[1, 0]]
    return anchors


def _fit_arcface(anchors: np.ndarray, size: int) -> np.ndarray:
    is_wide = size % ARCFACE_WIDE_SIDE == 0 and size % ARCFACE_SIDE != 0
    side = ARCFACE_WIDE_SIDE if is_wide else ARCFACE_SIDE
    target = (np.c_[ARCFACE_X, ARCFACE_Y] + [(side - ARCFACE_SIDE) / 2, 0]) * size / side
    matrix, center = fit_similarity(anchors, target), target.mean(axis=0)
    spread = np.linalg.norm(transform_points(matrix, anchors) - center)
    if 0 < (fraction := spread / np.linalg.norm(target - center)) < MIN_SPREAD_FRACTION:
        matrix[:2] /= fraction
        matrix[:2, 2] += center * (1 - 1 / fraction)
    return matrix


def _fit_ffhq(anchors: np.ndarray, size: int) -> np.ndarray:
    """Maps the oriented square of FFHQ (Karras et al., 2019) onto the crop."""
    eyes = anchors[:2].mean(axis=0)
    eye_to_eye, eye_to_mouth = anchors[1] - anchors[0], anchors[3:].mean(axis=0) - eyes
    half_axis = eye_to_eye + eye_to_mouth[::-1] * [1, -1]
    half_axis *= max(2 * np.hypot(*eye_to_eye), 1.8 * np.hypot(*eye_to_mouth)) / np.hypot(
        *half_axis
    )
    source = eyes + 0.1 * eye_to_mouth + np.array([-half_axis, half_axis])
    return fit_similarity(source, np.array([[0, size / 2], [size, size / 2]]) - 0.5)


TEMPLATES = {"arcface": _fit_arcface, "ffhq": _fit_ffhq}
