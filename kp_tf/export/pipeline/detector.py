"""The graph form of `inference.detector`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kp_tf.config.defaults import DETECTOR_STRIDE
from kp_tf.export.pipeline.geometry import (
    EPSILON,
    Boxes,
    CropTransform,
    compute_norm,
    to_rotation_matrix,
)
from kp_tf.export.pipeline.pyramid import ImagePyramid
from kp_tf.export.pipeline.tensor import Tensor, concatenate, where
from kp_tf.inference import detector as reference
from kp_tf.inference.detector import MAX_REFINEMENTS, REFINEMENT_CROP, Detector
from kp_tf.inference.pyramid import MIN_RELIABLE_FACE, Level
from kp_tf.inference.search import MAX_SIDE_RATIO

# Exceeds any face size, so that a priority orders by level first and by size second.
LEVEL_PRIORITY = 20_000


class Detection(NamedTuple):
    """A face's (2,) center, (2,) half axis and scalar confidence, as in `reference.Candidate`."""

    center: Tensor
    half_axis: Tensor
    confidence: Tensor


class GraphDetector:
    """Holds one candidate per cell of `levels`, which are ordered coarsest first.

    `confidence` is 0 for a cell below the threshold. `priority` is the order of `FaceSearch`: by
    level, with undersized candidates after the next level, and then by size. `max_sides` caps each
    candidate's size at what the coarser levels may have missed.
    """

    def __init__(
        self, detector: Detector, pyramid: ImagePyramid, levels: Sequence[Level], min_face: int
    ) -> None:
        self.detector, self.pyramid, self.graph = detector, pyramid, pyramid.graph
        outputs, cells, max_side = [], [], LEVEL_PRIORITY
        for index, level in enumerate(levels):
            rank = len(levels) - index
            size = [side + reference.compute_input_padding(side) for side in level.image.shape]
            outputs.append(self._predict_cells(pyramid.get_level(level, *size)))
            min_side = reference.compute_min_side(level, min_face)
            for row, column in np.ndindex(*(side // DETECTOR_STRIDE for side in size)):
                cells.append((column, row, level.factor, min_side, max_side, rank))
            max_side = MIN_RELIABLE_FACE * level.factor
        table = np.array(cells)
        self.factors, min_sides, max_sides, ranks = table[:, 2:].T
        axes, confidence = map(concatenate, zip(*outputs, strict=True))
        axes = axes * self.factors[:, None]
        self.centers = axes[:, :2] + (
            DETECTOR_STRIDE * (table[:, :2] + 0.5) * self.factors[:, None] - 0.5
        )
        self.half_axes = axes[:, 2:]
        radii = compute_norm(self.half_axes)[:, None]
        self.boxes = Boxes(self.centers - radii, self.centers + radii)
        sides = 2 * radii.reshape(-1)
        is_reliable = sides >= MIN_RELIABLE_FACE * self.factors * (ranks > 1)
        self.priority = where(is_reliable, 2 * ranks + 3, 2 * ranks) * LEVEL_PRIORITY + sides
        self.max_sides = (sides * MAX_SIDE_RATIO).minimum(max_sides)
        is_candidate = (confidence > detector.cell_threshold) & (sides >= min_sides)
        self.confidence = where(is_candidate, confidence, 0)

    def select_candidate(self, confidence: Tensor, min_side: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether a candidate may exceed `min_side`, and the index of the first."""
        priority = where((confidence > 0) & (self.max_sides > min_side), self.priority, 0)
        return priority.max() > 0, priority.argmax()

    def pop_proposal(self, confidence: Tensor, index: Tensor) -> tuple[Detection, Tensor]:
        """Returns the best cluster around a candidate, and `confidence` without that cluster."""
        factor = self.graph.add_constant(self.factors)[index]
        in_level = abs(factor - self.factors) < 0.5

        def find_neighbors(cell: Tensor) -> Tensor:
            ious = self.boxes.compute_iou(Boxes(self.boxes.low[cell], self.boxes.high[cell]))
            return (ious > reference.NMS_IOU) & in_level

        best = where(find_neighbors(index), confidence, 0).argmax()
        in_cluster = find_neighbors(best)
        same_direction = (self.half_axes * self.half_axes[best]).sum() > 0
        weights = where(in_cluster & same_direction, confidence, 0)[None]
        weights = weights / weights.sum()
        center, half_axis = (weights @ self.centers)[0], (weights @ self.half_axes)[0]
        return Detection(center, half_axis, confidence[best]), where(in_cluster, 0, confidence)

    def refine_proposal(self, proposal: Detection) -> Detection:
        """Runs the refinement pass, unless the proposal is confident and upright."""
        if not self.detector.has_refinement:
            return proposal
        is_uncertain = proposal.confidence <= reference.SKIP_REFINEMENT_CONFIDENCE
        condition = is_uncertain | _is_rolled(proposal.half_axis)
        refine = partial(self._run_refinement, proposal, MAX_REFINEMENTS)
        return self.graph.cond(condition, refine, proposal)

    def _run_refinement(self, proposal: Detection, max_passes: int) -> Detection:
        """Averages both passes' log-odds, and uses the second pass's box if it detects a face."""
        (center, half_axis, first), crop = proposal, REFINEMENT_CROP
        transform = CropTransform(center, half_axis * (2 * (1 + 2 * crop.margin) / crop.width))
        axes, confidence = self._predict_cells(self.pyramid.crop_image(transform, crop, sharp=True))
        axis, second = axes[len(axes) // 2], confidence[len(axes) // 2]
        shift, new_half_axis = axis.reshape(2, 2) @ to_rotation_matrix(transform.step)
        is_face = second > reference.MIN_PROPOSAL_CONFIDENCE
        updated = where(is_face, center + shift, center), where(is_face, new_half_axis, half_axis)
        positive, negative = (first * second).sqrt(), ((1 - first) * (1 - second)).sqrt()
        refined = Detection(*updated, positive / (positive + negative + EPSILON))
        if max_passes == 1:
            return refined
        repeat = partial(self._run_refinement, Detection(*updated, first), max_passes - 1)
        return self.graph.cond(is_face & _is_rolled(axis[2:]), repeat, refined)

    def _predict_cells(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (cells, 4) axes and (cells,) confidences."""
        outputs = self.graph.call_network(self.detector.network, image)
        return outputs["points"].reshape(-1, 4), outputs["confidence"].reshape(-1)


def _is_rolled(half_axis: Tensor) -> Tensor:
    return half_axis[0] < compute_norm(half_axis) * math.cos(reference.MAX_UPRIGHT_ROLL)
