"""Keypoint layouts: point names and mirror pairs. Left and right are the subject's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from kp_tf.errors import UserError


@dataclass(frozen=True)
class Layout:
    """The names and symmetry of a face's keypoints.

    Args:
        points: The point names, in the order of a (points, 2) array's rows.
        mirror_pairs: For each point, its index after a horizontal flip. None if unknown.
        eye_corners: The indices of the two outer eye corners, whose distance normalizes NME.
            None if unknown.
    """

    points: tuple[str, ...]
    mirror_pairs: Annotated[tuple[int, ...] | None, Field(alias="mirror")] = None
    eye_corners: tuple[int, ...] | None = None

    def select(self, indices: Sequence[int]) -> Layout:
        """Returns the layout of a subset of the points.

        Args:
            indices: The points to keep, in their new order.

        Returns:
            A layout whose `mirror_pairs` or `eye_corners` is None if it needs a dropped point.

        Raises:
            UserError: An index is repeated or out of range.
        """
        if max(indices) >= len(self.points) or len(set(indices)) < len(indices):
            raise UserError(
                f"data.points: expected unique indices from 0 to {len(self.points) - 1}"
            )

        def reindex(original: Sequence[int] | None) -> tuple[int, ...] | None:
            return (
                tuple(map(indices.index, original))
                if original and set(original) <= set(indices)
                else None
            )

        return Layout(
            tuple(self.points[index] for index in indices),
            reindex(self.mirror_pairs and [self.mirror_pairs[index] for index in indices]),
            reindex(self.eye_corners),
        )


def _generate_names(prefix: str, **counts: int) -> tuple[str, ...]:
    parts = [part for part, count in counts.items() for _ in range(count)]
    return tuple(f"{prefix}{index}_{part}" for index, part in enumerate(parts))


def _expand_ranges(*ranges: tuple[int, int]) -> tuple[int, ...]:
    """Concatenates inclusive (first, last) ranges, each ascending or descending."""
    runs = (range(a, b + 1) if a <= b else range(a, b - 1, -1) for a, b in ranges)
    return tuple(index for run in runs for index in run)


IBUG = Layout(
    _generate_names(
        "ibug", jaw=17, right_brow=5, left_brow=5, nose=9, right_eye=6, left_eye=6, lips=12, mouth=8
    ),
    _expand_ranges(
        *[(16, 0), (26, 17), (27, 30), (35, 31)],
        *[(45, 42), (47, 46), (39, 36), (41, 40)],
        *[(54, 48), (59, 55), (64, 60), (67, 65)],
    ),
    eye_corners=(36, 45),
)

IBUG_PUPILS = Layout(
    (*IBUG.points, "right_pupil", "left_pupil"),
    (*(IBUG.mirror_pairs or ()), 69, 68),
    IBUG.eye_corners,
)

IMM = Layout(
    _generate_names(
        "imm", jaw=13, left_eye=8, right_eye=8, left_brow=5, right_brow=5, lips=8, nose=11
    ),
    _expand_ranges((12, 0), (21, 28), (13, 20), (34, 38), (29, 33), (43, 39), (46, 44), (57, 47)),
    eye_corners=(21, 13),
)

WFLW = Layout(
    _generate_names(
        "wflw",
        **{"jaw": 33, "right_brow": 9, "left_brow": 9, "nose": 9, "right_eye": 8, "left_eye": 8},
        **{"lips": 12, "mouth": 8, "right_pupil": 1, "left_pupil": 1},
    ),
    _expand_ranges(
        *[(32, 0), (46, 42), (50, 47), (37, 33), (41, 38), (51, 54), (59, 55)],
        *[(72, 68), (75, 73), (64, 60), (67, 65)],
        *[(82, 76), (87, 83), (92, 88), (95, 93), (97, 96)],
    ),
    eye_corners=(60, 72),
)

KAGGLE = Layout(
    (
        "left_eye_center",
        "right_eye_center",
        "left_eye_inner_corner",
        "left_eye_outer_corner",
        "right_eye_inner_corner",
        "right_eye_outer_corner",
        "left_eyebrow_inner_end",
        "left_eyebrow_outer_end",
        "right_eyebrow_inner_end",
        "right_eyebrow_outer_end",
        "nose_tip",
        "mouth_left_corner",
        "mouth_right_corner",
        "mouth_center_top_lip",
        "mouth_center_bottom_lip",
    ),
    (1, 0, 4, 5, 2, 3, 8, 9, 6, 7, 10, 12, 11, 13, 14),
    eye_corners=(5, 3),
)

SYNTHETIC = Layout(("right_eye", "left_eye", "nose", "mouth_right", "mouth_left"), (1, 0, 2, 4, 3))

# The detector's target: the endpoints from `geometry.box_to_axis`.
AXIS = Layout(("axis_right", "axis_left"), (1, 0))
NO_POINTS = Layout(())
NAMED_LAYOUTS = {"ibug": IBUG, "wflw": WFLW, "imm": IMM, "kaggle": KAGGLE}
# The layouts that a point count identifies.
COUNTED_LAYOUTS = (IBUG, IMM, WFLW)


def get_layout_by_count(point_count: int) -> Layout:
    """Returns the built-in layout with `point_count` points, or else a numbered layout."""
    for layout in COUNTED_LAYOUTS:
        if point_count == len(layout.points):
            return layout
    return create_numbered_layout(point_count)


def create_numbered_layout(point_count: int) -> Layout:
    """Returns a layout with generated names and no mirror pairs."""
    return Layout(tuple(f"point{index}_of_{point_count}" for index in range(point_count)))


def get_layout_by_names(names: Sequence[str], source: object) -> Layout:
    """Returns the layout of `names`. Sequential names, such as `0` or `kpt-1`, are ignored."""
    if len({name.lower() for name in names}) < len(names):
        raise UserError(f"{source}: point names must be unique, ignoring case")
    for layout in NAMED_LAYOUTS.values():
        if tuple(names) == layout.points:
            return layout
        if names and layout in COUNTED_LAYOUTS and set(names) <= set(layout.points):
            return layout.select(list(map(layout.points.index, names)))
    if set(names) - set(IBUG.points) and set(names) <= set(IBUG_PUPILS.points):
        return IBUG_PUPILS.select(list(map(IBUG_PUPILS.points.index, names)))
    matches = [re.fullmatch(r"(\D*)(\d+)", name) for name in names]
    sequences = {(match[1], int(match[2]) - index) for index, match in enumerate(matches) if match}
    if all(matches) and len(sequences) == 1:
        return get_layout_by_count(len(names))
    outer_corners = tuple(
        index
        for index, name in enumerate(names)
        if re.search(r"eye(?!.?brow)", name.lower()) and "outer" in name.lower()
    )
    return Layout(tuple(names), eye_corners=outer_corners if len(outer_corners) == 2 else None)
