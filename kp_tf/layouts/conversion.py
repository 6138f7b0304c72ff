"""Converts keypoints between layouts through their corresponding points."""

import numpy as np

from kp_tf.layouts import IBUG, IBUG_PUPILS, IMM, KAGGLE, WFLW, Layout

# (layout index, iBUG index) pairs. The other IMM and Kaggle points have no iBUG equivalent.
_WFLW_MAP = [
    *zip(range(0, 33, 2), range(17), strict=True),
    *zip([*range(33, 38), *range(42, 47), *range(51, 60)], range(17, 36), strict=True),
    *[(60, 36), (64, 39), (68, 42), (72, 45)],
    *zip(range(76, 96), range(48, 68), strict=True),
]
_IMM_MAP = [(6, 8), (21, 36), (25, 39), (17, 42), (13, 45), (39, 48), (41, 51), (43, 54), (45, 57)]
_KAGGLE_MAP = [(9, 17), (8, 21), (6, 22), (7, 26), (10, 30), (5, 36), (4, 39), (2, 42), (3, 45)]
_KAGGLE_MAP += [(12, 48), (11, 54)]
IBUG_NAMES = {
    layout.points[index]: IBUG.points[ibug]
    for layout, pairs in ((WFLW, _WFLW_MAP), (IMM, _IMM_MAP), (KAGGLE, _KAGGLE_MAP))
    for index, ibug in pairs
} | dict(zip(WFLW.points[96:], IBUG_PUPILS.points[68:], strict=True))
# An eyelid has three points in WFLW and two in iBUG, which lie on the parabola through the three.
EYELID_WEIGHTS = {
    IBUG.points[ibug + step]: dict(zip(WFLW.points[wflw : wflw + 3], weights, strict=True))
    for wflw, ibug in ((61, 37), (65, 40), (69, 43), (73, 46))
    for step, weights in enumerate([(5 / 9, 5 / 9, -1 / 9), (-1 / 9, 5 / 9, 5 / 9)])
}


class LayoutConverter:
    """Converts keypoints from the `source` layout to `target`. Missing points become NaN."""

    def __init__(self, source: Layout, target: Layout) -> None:
        by_name = {IBUG_NAMES.get(name, name): index for index, name in enumerate(source.points)}
        by_name |= {name: index for index, name in enumerate(source.points)}
        # Each target point is a weighted sum of three source points, not necessarily distinct.
        self.indices = np.zeros((len(target.points), 3), int)
        self.weights = np.full((len(target.points), 3), np.nan)
        for row, name in enumerate(target.points):
            if (match := by_name.get(name, by_name.get(IBUG_NAMES.get(name, name)))) is not None:
                self.indices[row], self.weights[row] = match, (1, 0, 0)
            elif name in EYELID_WEIGHTS and EYELID_WEIGHTS[name].keys() <= by_name.keys():
                self.indices[row] = [by_name[part] for part in EYELID_WEIGHTS[name]]
                self.weights[row] = list(EYELID_WEIGHTS[name].values())
        self.valid_mask = ~np.isnan(self.weights[:, 0])

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Maps (..., source points, 2) to (..., target points, 2)."""
        if not self.valid_mask.any():
            return np.full((*points.shape[:-2], len(self.valid_mask), 2), np.nan)
        return (points[..., self.indices, :] * self.weights[..., None]).sum(axis=-2)

    def convert_visibility(self, visibility: np.ndarray | None) -> np.ndarray | None:
        """Maps (source points,) flags. An interpolated point is occluded if any source is."""
        if visibility is None or not self.valid_mask.any():
            return None
        flags = visibility[self.indices]
        flags = np.where((flags == 0).any(axis=1), 0, flags.min(axis=1))
        return np.where(self.valid_mask, flags, np.nan)
