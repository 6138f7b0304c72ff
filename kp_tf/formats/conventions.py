"""Detects reversed axes and image-side point names from the labels alone, without a model."""

import re
from dataclasses import replace

import numpy as np

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats import celeba
from kp_tf.formats.records import FaceSet
from kp_tf.formats.shapes import matches_layout
from kp_tf.layouts import COUNTED_LAYOUTS, Layout

# A convention is reported if at least MIN_FACES faces, and this fraction of all, follow it.
MIN_FACES, MAJORITY, MAX_SAMPLES = 3, 0.8, 200
SIDE_WORD = re.compile(
    r"(?i:left|right)|(?<![A-Za-z])[lrLR](?![a-z])(?![A-Z]{2})|(?<=[a-z])[LR](?![a-z])"
)
OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
UPPER_PART, LOWER_PART = re.compile("(?i)eye|brow|pupil"), re.compile("(?i)mouth|lip|chin|nose")
# Limits on the distance of points from their mirror images, as fractions of the shape's size.
MAX_SYMMETRIC_RESIDUAL, MIN_ASYMMETRIC_RESIDUAL, MIN_SYMMETRIC_POINTS = 0.04, 0.09, 5
MAX_SPREAD_RATIO = 0.6
ROLL_ANGLES = np.radians(np.arange(-15, 16, 3))


def swap_sides(layout: Layout) -> Layout:
    """Returns `layout` with left and right exchanged in its point names."""
    return replace(layout, points=tuple(map(_swap_side_words, layout.points)))


def check_conventions(face_set: FaceSet, options: LabelOptions, source: object) -> None:
    """Raises `UserError` if the named points are a mirror image of a face.

    No head pose produces that: a rotated face keeps the subject's left on the same side of the
    line from its eyes to its mouth.
    """
    layout, faces = face_set.layout, face_set.faces[:: 1 + len(face_set.faces) // MAX_SAMPLES]
    if len(faces) < MIN_FACES or not layout.points or layout.points == celeba.LAYOUT.points:
        return
    samples = np.array([face.points for face in faces])
    points, is_counted = np.ma.masked_invalid(samples @ [1, 1j]), layout in COUNTED_LAYOUTS
    # A flip needs pixels, so labels in fractions must get their `units` first.
    if not (pairs := _find_side_pairs(layout)) or not (abs(samples) > 2).any():
        return
    dx = points[:, [left for left, _ in pairs]] - points[:, [right for _, right in pairs]]
    upper, lower = (
        [index for index, name in enumerate(layout.points) if part.search(name)]
        for part in (UPPER_PART, LOWER_PART)
    )
    dy = np.ma.array(np.full(len(points), 1j))
    if upper and lower:
        dy = points[:, lower].mean(axis=1) - points[:, upper].mean(axis=1)
    is_reversed = (dx * dy[:, None].conj()).imag > 0
    reversed_pairs = [
        pair for pair, mask in zip(pairs, is_reversed.T, strict=True) if _is_common(mask)
    ]
    # A layout that was inferred from the point count may not describe these points at all.
    if not reversed_pairs or (is_counted and not matches_layout(list(samples * [1, -1]), layout)):
        return

    def create_error(cause: str, key: str) -> UserError:
        is_set = getattr(options, key)
        return UserError(
            f"{source}: {f'with {key}, ' if is_set else ''}the labels likely {cause}; "
            f"add {options.format_setting(key, not is_set)}"
        )

    if _is_common(dy.imag < -abs(dy.real)):
        raise create_error("count y upward, because the eyes are below the mouth", "flip_y")
    if _is_common(abs(dy.real) > abs(dy.imag)):
        raise create_error("have y before x", "swap_axes")
    if is_counted or not _is_common(dy.imag > abs(dy.real)):
        return
    name = layout.points[reversed_pairs[0][0]]
    if any(_is_common(~mask) for mask in is_reversed.T):
        raise UserError(
            f"{source}: '{name}' is on the subject's right, but other points are named by the "
            "subject's sides; exchange its name with its counterpart's, "
            f"or add {options.format_setting('check_labels', False)}"
        )
    if options.flip_x:
        raise create_error("are mirrored", "flip_x")
    raise create_error(
        f"name the image's sides, not the subject's: '{name}' is on the subject's right "
        "(if x counts leftward instead, see flip_x)",
        "swap_sides",
    )


def has_xs_then_ys(values: np.ndarray) -> bool:
    """Returns whether rows of coordinates are all x values, then all y values.

    Only in the right order does a shape stay the same when its face moves in the image. If the
    faces hardly move, the right order is the one that gives a symmetric shape.
    """
    rows = values[np.isfinite(values).all(axis=1)][:MAX_SAMPLES]
    if len(rows) < MIN_FACES or rows.shape[1] < 2 * MIN_SYMMETRIC_POINTS:
        return False
    xs, ys = np.hsplit(rows, 2)
    as_pairs, as_halves = rows[:, ::2] + 1j * rows[:, 1::2], xs + 1j * ys
    pair_spread, half_spread = (
        (faces - faces.mean(axis=1, keepdims=True)).std(axis=0).mean()
        for faces in (as_pairs, as_halves)
    )
    return half_spread < MAX_SPREAD_RATIO * pair_spread or (
        half_spread <= pair_spread
        and _measure_asymmetry(as_pairs) > MIN_ASYMMETRIC_RESIDUAL
        and _measure_asymmetry(as_halves) < MAX_SYMMETRIC_RESIDUAL
    )


def _measure_asymmetry(faces: np.ndarray) -> float:
    """Returns the mean distance from the mirrored median of complex (faces, points) to itself."""
    faces = faces[:, :: 1 + faces.shape[1] // 500]
    faces = faces - faces.mean(axis=1, keepdims=True)
    faces = faces / np.maximum(abs(faces).max(axis=1, keepdims=True), 1e-9) / 2
    shape = np.median(faces.real, axis=0) + 1j * np.median(faces.imag, axis=0)
    rotated = (shape * np.exp(1j * angle) for angle in ROLL_ANGLES)
    return min(abs(points.conj()[:, None] + points).min(axis=1).mean() for points in rotated)


def _is_common(mask: np.ndarray) -> bool:
    return bool(np.ma.count(mask) >= MIN_FACES and mask.mean() >= MAJORITY)


def _find_side_pairs(layout: Layout) -> list[tuple[int, int]]:
    """Returns the (left, right) indices of the points whose names state a side."""
    indices = {name: index for index, name in enumerate(layout.points)}
    pairs = []
    for name, index in indices.items():
        counterpart = indices.get(_swap_side_words(name))
        if layout.mirror_pairs and counterpart is None:
            counterpart = layout.mirror_pairs[index]
        side = SIDE_WORD.search(name)
        if side and side[0][0] in "lL" and counterpart not in (None, index):
            pairs.append((index, counterpart or 0))
    return pairs


def _swap_side_words(name: str) -> str:
    def swap_word(match: re.Match[str]) -> str:
        word = OPPOSITE_SIDES[match[0].lower()]
        return word.upper() if match[0].isupper() else word.title() if match[0].istitle() else word

    return SIDE_WORD.sub(swap_word, name)
