"""Detects faces with a fully convolutional network over an image pyramid."""

import cmath
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np

from kp_tf.config.defaults import DETECTOR_STRIDE, MIN_FACE
from kp_tf.config.metadata import Metadata
from kp_tf.config.schema import Crop
from kp_tf.geometry import Box, BoxIndex, compute_crop_matrix
from kp_tf.images.cropping import BORDER_MODE, crop_image
from kp_tf.inference.networks import ModelFile, Network
from kp_tf.inference.pyramid import SMALL_IMAGE_SIDE, Level, build_pyramid

# Inputs are padded to a multiple of `DETECTOR_STRIDE`, and to this side length for close-ups.
MIN_INPUT_SIDE = 96
# Candidates below this fraction of `min_face`, or this many level pixels, are discarded.
MIN_FACE_FRACTION, MIN_LEVEL_PIXELS = 0.75, 12
# This threshold is low because the landmark model verifies each detection.
MIN_CONFIDENCE = 0.3
NMS_IOU = 0.3
# A two-pass detector accepts weaker proposals and refines each in an upright crop, except those
# that are both confident and within `MAX_UPRIGHT_ROLL`.
MIN_PROPOSAL_CONFIDENCE, SKIP_REFINEMENT_CONFIDENCE = 0.25, 0.85
MAX_UPRIGHT_ROLL, MAX_REFINEMENTS = math.radians(30), 2
REFINEMENT_CROP = Crop(width=80, height=80, region="box", margin=0.5)


class Detection(NamedTuple):
    """A face's box before rotation, its clockwise roll in radians, and its confidence."""

    box: Box
    roll: float = 0
    confidence: float = 1


class Candidate(NamedTuple):
    """One cell's prediction, as x + iy in image pixels.

    `half_axis` points from the center to the box's edge on the subject's left.
    """

    confidence: float
    center: complex
    half_axis: complex

    @property
    def box(self) -> Box:
        radius = abs(self.half_axis)
        return Box(self.center.real - radius, self.center.imag - radius, 2 * radius, 2 * radius)


class Detector:
    """Runs a detector network on (height, width) grayscale images."""

    def __init__(self, network: Network, metadata: Metadata) -> None:
        self.network, self.has_refinement = network, metadata.predict.passes > 1
        self.cell_threshold = MIN_PROPOSAL_CONFIDENCE if self.has_refinement else MIN_CONFIDENCE

    @classmethod
    def load(cls, name: str | Path) -> Self:
        """Loads a run directory, an exported detector or the bundled detector."""
        model = ModelFile(name, "detection")
        return cls(model.network, model.metadata)

    def __call__(
        self, image: np.ndarray, min_face: int = MIN_FACE, *, stop_early: bool = False
    ) -> list[Detection]:
        """Returns the detections of all pyramid levels, by descending confidence."""
        levels = build_pyramid(image, min_face, stop_early)
        candidates = (c for level in levels for c in self._find_candidates(level, min_face))
        return self.refine_proposals(image, _merge_candidates(candidates))

    def find_proposals(self, level: Level, min_face: int) -> list[Detection]:
        """Returns the first-pass detections of one level, by descending confidence."""
        return _merge_candidates(self._find_candidates(level, min_face))

    def refine_proposals(self, image: np.ndarray, proposals: list[Detection]) -> list[Detection]:
        """Refines `proposals`, and returns those that pass, by descending confidence."""
        if not (self.has_refinement and proposals):
            return proposals
        refined = [self._refine_proposal(image, proposal) for proposal in proposals]
        refined.sort(key=lambda detection: -detection.confidence)
        index = BoxIndex(NMS_IOU)
        return [
            d for d in refined if d.confidence > MIN_CONFIDENCE and index.add_if_distinct(d.box)
        ]

    def _predict_cells(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (rows, columns, 4) axes and (rows, columns) confidences."""
        outputs = self.network(image.astype(np.float32)[None, ..., None])
        return outputs["points"][0], outputs["confidence"][0]

    def _find_candidates(self, level: Level, min_face: int) -> Iterator[Candidate]:
        (image, factor), min_side = level, compute_min_side(level, min_face)
        bottom, right = map(compute_input_padding, image.shape)
        padded = cv2.copyMakeBorder(image, 0, bottom, 0, right, BORDER_MODE)
        axes, confidences = self._predict_cells(padded)
        rows, columns = (confidences > self.cell_threshold).nonzero()
        cells = (
            a.tolist() for a in (rows, columns, axes[rows, columns], confidences[rows, columns])
        )
        for row, column, (x, y, dx, dy), confidence in zip(*cells, strict=True):
            if 2 * factor * math.hypot(dx, dy) >= min_side:
                center = factor * complex(
                    x + DETECTOR_STRIDE * (column + 0.5), y + DETECTOR_STRIDE * (row + 0.5)
                )
                yield Candidate(confidence, center - (0.5 + 0.5j), factor * complex(dx, dy))

    def _refine_proposal(
        self, image: np.ndarray, proposal: Detection, max_passes: int = MAX_REFINEMENTS
    ) -> Detection:
        """Averages both passes' log-odds, and uses the second pass's box if it detects a face."""
        (box, roll, first), crop = proposal, REFINEMENT_CROP
        if first > SKIP_REFINEMENT_CONFIDENCE and abs(roll) < MAX_UPRIGHT_ROLL:
            return proposal
        matrix = compute_crop_matrix(crop, box, roll)
        axes, confidences = self._predict_cells(crop_image(image, matrix, crop, sharp=True))
        center_cell = (len(confidences) // 2,) * 2
        (x, y, dx, dy), second = axes[center_cell].tolist(), confidences.item(center_cell)
        if second > MIN_PROPOSAL_CONFIDENCE:
            step = cmath.rect(box.side * (1 + 2 * crop.margin) / crop.width, roll)
            center = complex(box.left, box.top) + box.side * (0.5 + 0.5j) + step * complex(x, y)
            candidate = Candidate(second, center, step * complex(dx, dy))
            box, roll = candidate.box, cmath.phase(candidate.half_axis)
            if max_passes > 1 and abs(math.atan2(dy, dx)) > MAX_UPRIGHT_ROLL:
                return self._refine_proposal(image, Detection(box, roll, first), max_passes - 1)
        positive, negative = math.sqrt(first * second), math.sqrt((1 - first) * (1 - second))
        return Detection(box, roll, positive and positive / (positive + negative))


def compute_input_padding(side: int) -> int:
    """Returns the padding that makes an image side valid for the network."""
    return max(-side % DETECTOR_STRIDE, MIN_INPUT_SIDE - side)


def compute_min_side(level: Level, min_face: int) -> float:
    """Returns the size of the smallest candidate that `level` may yield, in image pixels."""
    if level.factor == 1 and max(level.image.shape) <= SMALL_IMAGE_SIDE:
        return MIN_LEVEL_PIXELS
    return max(MIN_FACE_FRACTION * min_face, MIN_LEVEL_PIXELS * level.factor)


def _merge_candidates(candidates: Iterable[Candidate]) -> list[Detection]:
    """Weighted non-maximum suppression: averages each cluster around its best candidate."""
    clusters: list[list[Candidate]] = []
    leaders = BoxIndex(NMS_IOU)
    for candidate in sorted(candidates, key=lambda candidate: -candidate.confidence):
        if (index := leaders.find_overlap(box := candidate.box)) is None:
            clusters.append([candidate])
            leaders.add_box(box)
        # Axes that point in opposite directions would cancel out.
        elif (candidate.half_axis * clusters[index][0].half_axis.conjugate()).real > 0:
            clusters[index].append(candidate)
    return list(map(_average_cluster, clusters))


def _average_cluster(cluster: list[Candidate]) -> Detection:
    weight = sum(member.confidence for member in cluster)
    center = sum(member.confidence * member.center for member in cluster) / weight
    half_axis = sum(member.confidence * member.half_axis for member in cluster) / weight
    box = Candidate(1, center, half_axis).box
    return Detection(box, cmath.phase(half_axis), cluster[0].confidence)
