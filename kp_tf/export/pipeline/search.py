"""The `detect` signature: the graph form of `inference.search`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kp_tf.export.pipeline.detector import Detection, GraphDetector
from kp_tf.export.pipeline.geometry import Boxes, compute_norm
from kp_tf.export.pipeline.graph import map_tensors
from kp_tf.export.pipeline.predictor import GraphPredictor, create_empty_slots, name_outputs
from kp_tf.export.pipeline.pyramid import ImagePyramid
from kp_tf.export.pipeline.tensor import Tensor, concatenate, where
from kp_tf.inference import search as reference
from kp_tf.inference.detector import MIN_CONFIDENCE, Detector
from kp_tf.inference.predictor import Predictions
from kp_tf.inference.pyramid import MIN_LEVEL_FACE, MIN_RELIABLE_FACE, Level, build_pyramid
from kp_tf.inference.search import FaceSearch

ROTATION_COUNT = 4
QUARTER_TURN = np.array([[0, 1], [-1, 0]])


class Faces(NamedTuple):
    """One face, or one per slot by descending size. `slots.presence` holds the scores.

    `direction` is the unit vector of the roll. It, `box` and `fit` come from the verifier.
    """

    box: Boxes
    direction: Tensor
    fit: Tensor
    slots: Predictions

    def compute_min_side(self) -> Tensor:
        """Returns the size that a candidate must exceed to change the slots."""
        sides = self.box.side
        for doubt in (
            self.slots.presence < reference.CONFIDENT_SCORE,
            self.fit < reference.POOR_FIT,
        ):
            sides = where(doubt, sides * reference.DOUBTFUL_SIDE_FRACTION, sides)
        return sides.min()


class SearchState(NamedTuple):
    """The confidences of the unprocessed candidates, the next one's index, and the results."""

    pending: Tensor
    candidate: Tensor
    min_side: Tensor
    faces: Faces


def build_detect(search: FaceSearch, max_faces: int, image: Tensor) -> dict[str, Tensor]:
    """Adds the operations that find the `max_faces` largest faces of a frame."""
    graph_search, graph = GraphSearch(search, image), image.graph
    vectors, fits = (graph.add_constant(np.zeros(shape)) for shape in ((max_faces, 2), max_faces))
    slots = create_empty_slots(graph, search.predictor, max_faces)
    faces = Faces(Boxes(vectors, vectors), vectors, fits, slots)
    # The level of factor 4 is worth its cost only where it can replace that of factor 2.
    stop_early = max_faces == 1 or search.min_face >= 4 * MIN_LEVEL_FACE
    levels = build_pyramid(np.zeros(image.shape[1:3], np.uint8), search.min_face, stop_early)
    if max_faces > 1:
        return name_outputs(graph_search.search_levels(levels, faces).slots)
    # The two finest levels dominate the latency, and are skipped once a large face is accepted.
    split = max(len(levels) - 2, 1)
    faces = graph_search.search_levels(levels[:split], faces)
    for previous, level in zip(levels[split - 1 :], levels[split:], strict=False):
        is_needed = faces.compute_min_side() < MIN_RELIABLE_FACE * previous.factor
        faces = graph.cond(is_needed, partial(graph_search.search_levels, [level], faces), faces)
    return name_outputs(faces.slots)


class GraphSearch:
    """Verifies one proposal per iteration, until no candidate can be one of the largest faces."""

    def __init__(self, search: FaceSearch, image: Tensor) -> None:
        self.search, self.graph, self.gray = search, image.graph, ImagePyramid(image)
        predictor, verifier = search.predictor, search.verifier
        source = ImagePyramid(image, "rgb") if predictor.crop.color_mode == "rgb" else self.gray
        self.predictor = GraphPredictor(predictor, source)
        self.verifier = GraphPredictor(verifier, source if verifier is predictor else self.gray)

    def search_levels(self, levels: Sequence[Level], faces: Faces) -> Faces:
        """Returns `faces`, updated with those of `levels`."""
        assert isinstance(self.search.detector, Detector)
        detector = GraphDetector(self.search.detector, self.gray, levels, self.search.min_face)
        pending, min_side = detector.confidence, faces.compute_min_side()
        if len(faces.fit) == 1:
            pending = _drop_redundant(detector, pending, map_tensors(lambda rows: rows[0], faces))
        has_candidate, index = detector.select_candidate(pending, min_side)
        state = SearchState(pending, index, min_side, faces)
        return self.graph.while_loop(
            has_candidate, state, partial(self._verify_next, detector)
        ).faces

    def _verify_next(
        self, detector: GraphDetector, state: SearchState
    ) -> tuple[Tensor, SearchState]:
        """The loop body."""
        proposal, pending = detector.pop_proposal(state.pending, state.candidate)
        detection, min_score = detector.refine_proposal(proposal), self.search.min_score
        weight = reference.compute_score_weight(detection.confidence, self.search.verifier)
        unchanged = pending, state.min_side, state.faces

        def verify_detection() -> tuple[Tensor, Tensor, Faces]:
            face = self._verify_rotations(detection, weight)

            def accept_face() -> tuple[Tensor, Tensor, Faces]:
                faces = _insert_face(state.faces, self._predict_face(face))
                return _drop_redundant(detector, pending, face), faces.compute_min_side(), faces

            return self.graph.cond(face.slots.presence >= min_score, accept_face, unchanged)

        can_pass = (detection.confidence > MIN_CONFIDENCE) & (weight >= min_score)
        remaining, min_side, faces = self.graph.cond(can_pass, verify_detection, unchanged)
        has_candidate, index = detector.select_candidate(remaining, min_side)
        return has_candidate, SearchState(remaining, index, min_side, faces)

    def _verify_rotations(self, detection: Detection, weight: Tensor) -> Faces:
        """Verifies a detection, and the other 90-degree rotations if it needs a retry."""
        if not self.search.verifier.has_presence:
            return self._run_verifier(detection, weight)

        def try_rotation(state: tuple[Tensor, Tensor, Faces]) -> tuple[Tensor, tuple]:
            count, half_axis, best = state
            face = self._run_verifier(detection._replace(half_axis=half_axis), weight)
            is_retry = count > 0
            is_best = ~is_retry | ((face.fit >= reference.GOOD_FIT) & (face.fit > best.fit))
            best = map_tensors(partial(where, is_best), face, best)
            goes_on = is_retry | reference.needs_retry(detection.confidence, face.fit)
            state = count + 1, (half_axis[None] @ QUARTER_TURN)[0], best
            return goes_on & (count < ROTATION_COUNT - 1), state

        zero, vector = self.graph.add_constant(0), self.graph.add_constant([0, 0])
        slot = create_empty_slots(self.graph, self.search.verifier)
        state = zero, detection.half_axis, Faces(Boxes(vector, vector), vector, zero, slot)
        return self.graph.while_loop(weight > 0, state, try_rotation)[2]

    def _run_verifier(self, detection: Detection, weight: Tensor) -> Faces:
        result = self.verifier.run_first_pass(detection)
        score = result.presence * weight
        if self.search.verifier.passes > 1:
            run_second_pass = partial(self.verifier.run_second_pass, detection, result)
            result = self.graph.cond(score >= self.search.min_score, run_second_pass, result)
        direction = detection.half_axis / compute_norm(detection.half_axis)
        box, fit = Boxes.from_points(result.points), result.confidence.mean()
        return Faces(box, direction, fit, result._replace(presence=score))

    def _predict_face(self, face: Faces) -> Faces:
        """Replaces the verifier's keypoints with the predictor's, cropped around them."""
        if self.search.verifier is self.search.predictor:
            return face
        detection = self.verifier.measure_face(face.slots.points)
        result = self.predictor.run_second_pass(detection, self.predictor.run_first_pass(detection))
        return face._replace(slots=result._replace(presence=face.slots.presence))


def _insert_face(faces: Faces, face: Faces) -> Faces:
    """The graph form of `MatchSet.add`, which keeps the slots in order of size."""
    is_better = face.slots.presence * face.fit > faces.slots.presence * faces.fit
    is_duplicate = reference.is_duplicate(
        faces.box.compute_iou(face.box),
        faces.box.compute_overlap(face.box),
        (faces.direction * face.direction).sum(),
        where(is_better, faces.fit, face.fit),
    )
    is_rejected = where(is_duplicate & ~is_better, 1, 0).max() > 0
    old_sides = where(is_duplicate & ~is_rejected, 0, faces.box.side)
    sides = concatenate([old_sides, where(is_rejected, 0, face.box.side)[None]])
    order = sides.top_k_indices(len(faces.fit))
    # An empty slot takes the row of zeros after the new face.
    order = where(sides[order] > 0, order.astype(np.float32), len(sides)).astype(np.int32)

    def insert_row(rows: Tensor, row: Tensor) -> Tensor:
        zeros = rows.graph.add_constant(np.zeros((1, *row.shape)))
        return concatenate([rows, row[None], zeros])[order]

    return map_tensors(insert_row, faces, face)


def _drop_redundant(detector: GraphDetector, pending: Tensor, face: Faces) -> Tensor:
    ious = detector.boxes.compute_iou(face.box)
    return where(reference.is_redundant(ious, pending, face.slots.presence, face.fit), 0, pending)
