"""Infers which keypoint each one becomes in a flipped image, from names and the mean shape."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from kp_tf.errors import UserError, suggest_name
from kp_tf.layouts import Layout

MirrorPairs = tuple[int, ...]

OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
SIDE_PATTERN = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
# The maximum distance between a keypoint and its partner's reflection, as a fraction of the face.
# Pairs that names confirm may be further apart, since most heads in a set can face one way.
MAX_RESIDUAL, MAX_NAMED_RESIDUAL = 0.07, 0.3
# Named pairs are rejected if their cost is this many times that of the best pairs.
MAX_COST_RATIO = 1.5
# Pairs that are inferred from the shape must be the same in this many bootstrap samples.
BOOTSTRAP_COUNT, MIN_FACES, MAX_FACES = 6, 4, 2000
# The assignment is cubic in the number of keypoints.
MAX_POINTS = 1000
ROLL_ANGLES = np.radians(np.arange(-30, 31, 3))


def infer_mirror_pairs(layout: Layout, points: np.ndarray, width: int) -> MirrorPairs | None:
    """Infers the pairs from (faces, points, 2) in crops of `width`. Returns None if uncertain."""
    if len(layout.points) > MAX_POINTS:
        return None
    named = layout.mirror_pairs or _match_names(layout.points)
    if len(layout.points) == 1:
        return named
    points = points[:: 1 + len(points) // MAX_FACES]
    shape = _compute_mean_shape(points)
    if shape is None:
        return None
    costs = _compute_costs(shape)
    best = _assign_pairs(costs)
    if named and _is_valid(costs, named, MAX_NAMED_RESIDUAL):
        excess = (
            _select_costs(costs, named).sum() - MAX_COST_RATIO * _select_costs(costs, best).sum()
        )
        if excess <= 1e-4:
            return named
    # A side name without a counterpart is a keypoint without a partner, whatever the shape is.
    sides = Counter(
        word[0] for name in layout.points for word in SIDE_PATTERN.findall(name.lower())
    )
    if sides["l"] != sides["r"]:
        return None
    is_centered = abs(np.nanmean(points[..., 0]) / width - 0.5) < 0.1
    if not (is_centered and len(points) >= MIN_FACES and _is_valid(costs, best, MAX_RESIDUAL)):
        return None
    rng = np.random.default_rng(0)
    shapes = (_compute_mean_shape(rng.choice(points, len(points))) for _ in range(BOOTSTRAP_COUNT))
    is_stable = all(s is not None and _assign_pairs(_compute_costs(s)) == best for s in shapes)
    return best if is_stable else None


def parse_mirror_pairs(layout: Layout, pairs: Sequence[Sequence[int | str]]) -> MirrorPairs:
    """Converts `data.mirror`, which has names or indices. Other keypoints lie on the midline."""
    mirror = list(range(len(layout.points)))
    indices = [[_find_index(layout, point) for point in pair] for pair in pairs]
    if len(np.unique(indices)) < np.size(indices):
        raise UserError("data.mirror: name each point at most once")
    for first, second in indices:
        mirror[first], mirror[second] = second, first
    return tuple(mirror)


def format_mirror_pairs(layout: Layout) -> str:
    """Returns the pairs in the form that `data.mirror` takes."""
    if layout.mirror_pairs is None:
        return "unknown"
    return str([[index, other] for index, other in enumerate(layout.mirror_pairs) if index < other])


def _find_index(layout: Layout, point: int | str) -> int:
    if point in layout.points:
        return layout.points.index(str(point))
    if isinstance(point, int) and 0 <= point < len(layout.points):
        return point
    raise UserError(f"data.mirror: no point '{point}'; {suggest_name(point, layout.points)}")


def _match_names(names: Sequence[str]) -> MirrorPairs | None:
    indices = {name.lower(): index for index, name in enumerate(names)}
    swapped = [
        SIDE_PATTERN.sub(lambda word: OPPOSITE_SIDES[word[0]], name.lower()) for name in names
    ]
    if swapped == list(indices) or not indices.keys() >= set(swapped):
        return None
    return tuple(indices[name] for name in swapped)


def _compute_mean_shape(points: np.ndarray) -> np.ndarray | None:
    """Returns the mean of the normalized faces as complex points, centered and of size 1."""
    faces = np.ma.masked_invalid(points @ [1, 1j])
    shape = faces.mean(axis=0)
    if np.ma.is_masked(shape):
        return None
    for _ in range(3):
        targets = np.ma.array(np.tile(shape, (len(faces), 1)), mask=faces.mask)
        sources, centers = faces - faces.mean(axis=1)[:, None], targets.mean(axis=1)[:, None]
        scales = abs(targets - centers).mean(axis=1) / abs(sources).mean(axis=1)
        shape = (sources * scales[:, None] + centers).mean(axis=0).filled(shape)
    size = max(np.ptp(shape.real), np.ptp(shape.imag))
    return (shape - shape.mean()) / size if size else None


def _compute_costs(shape: np.ndarray) -> np.ndarray:
    """Returns squared distances from each reflected point to each point, at the best roll."""
    rotated = (shape * np.exp(1j * angle) for angle in ROLL_ANGLES)
    candidates = (np.abs(points.conj()[:, None] + points) ** 2 for points in rotated)
    return min(candidates, key=lambda costs: costs.min(axis=1).sum())


def _assign_pairs(costs: np.ndarray) -> MirrorPairs:
    from scipy.optimize import linear_sum_assignment

    return tuple(linear_sum_assignment(costs)[1].tolist())


def _select_costs(costs: np.ndarray, pairs: MirrorPairs) -> np.ndarray:
    return costs[np.arange(len(pairs)), pairs]


def _is_valid(costs: np.ndarray, pairs: MirrorPairs, max_residual: float) -> bool:
    is_mutual = all(pairs[other] == index for index, other in enumerate(pairs))
    return is_mutual and bool(_select_costs(costs, pairs).max() <= max_residual**2)
