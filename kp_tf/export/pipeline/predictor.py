"""The graph form of `inference.predictor`, for one face at a time."""

import math

import numpy as np

from kp_tf.export.pipeline.detector import Detection
from kp_tf.export.pipeline.geometry import Boxes, CropTransform, compute_norm, to_rotation_matrix
from kp_tf.export.pipeline.graph import Graph
from kp_tf.export.pipeline.pyramid import ImagePyramid
from kp_tf.export.pipeline.tensor import Tensor, where
from kp_tf.geometry import MAX_ALIGNMENT_SCALE, ShapeAligner
from kp_tf.inference.predictor import (
    MAX_IGNORED_ROLL,
    LandmarkPredictor,
    Predictions,
    average_views,
    map_fields,
)


def create_empty_slots(graph: Graph, predictor: LandmarkPredictor, *slot_count: int) -> Predictions:
    """Returns all-zero predictions with one row per slot, or of one face without `slot_count`."""
    count = len(predictor.layout.points)
    pupils = (2, 2) if predictor.has_pupils else None
    shapes = Predictions(
        (count, 2), (count,), (), pupils, (count,) if predictor.has_visibility else None
    )
    return map_fields(lambda shape: graph.add_constant(np.zeros((*slot_count, *shape))), shapes)


def name_outputs(slots: Predictions) -> dict[str, Tensor]:
    """Returns a signature's outputs. The slots' `presence` field holds the scores."""
    outputs = {name: tensor for name, tensor in slots._asdict().items() if tensor is not None}
    return {"score" if name == "presence" else name: tensor for name, tensor in outputs.items()}


class GraphPredictor:
    """Runs the passes of `predictor` on a `pyramid` in its color mode."""

    def __init__(self, predictor: LandmarkPredictor, pyramid: ImagePyramid) -> None:
        self.predictor, self.pyramid, self.crop = predictor, pyramid, predictor.crop
        # Frame pixels per crop pixel, for each pixel of a box's width and height.
        self.steps = (1 + 2 * self.crop.margin) / np.array([self.crop.width, self.crop.height])

    def run_first_pass(self, detection: Detection) -> Predictions:
        radius = compute_norm(detection.half_axis)
        is_upright = detection.half_axis[0] >= radius * math.cos(MAX_IGNORED_ROLL)
        half_axis = where(is_upright, radius * [1, 0], detection.half_axis)
        transform = CropTransform(detection.center, half_axis * (2 * self.steps.max()))
        return self._predict_views([transform], self.predictor.first_pass_flips)

    def run_second_pass(self, detection: Detection, first: Predictions) -> Predictions:
        """Returns `first` blended with the second pass, or unchanged for a one-pass model."""
        if self.predictor.passes == 1:
            return first
        first_step = compute_norm(detection.half_axis) * (2 * self.steps.max())
        return self.predictor.blend_passes(first, self._predict_aligned(first.points, first_step))

    def refine_points(self, points: Tensor) -> Predictions:
        """Runs only the second pass, around approximate (points, 2) keypoints."""
        low, high = Boxes.from_points(points)
        return self._predict_aligned(points, ((high - low) * self.steps).max())

    def measure_face(self, points: Tensor) -> Detection:
        """The graph form of `ShapeAligner.measure_faces`, with a confidence of 1."""
        weights = self.predictor.aligners[0].weights
        basis = np.stack([weights.real, weights.imag, -weights.imag, weights.real], axis=1)
        direction = (points.reshape(1, -1) @ basis.reshape(-1, 2))[0]
        direction = direction / compute_norm(direction)
        box = Boxes.from_points(points @ to_rotation_matrix(direction * [1, -1]))
        center = (box.center[None] @ to_rotation_matrix(direction))[0]
        return Detection(center, direction * (box.side * 0.5), points.graph.add_constant(1))

    def _predict_aligned(self, points: Tensor, previous_step: Tensor) -> Predictions:
        face, aligners = self.measure_face(points), self.predictor.aligners
        transforms = [self._align_crop(face, aligner, previous_step) for aligner in aligners]
        return self._predict_views(transforms, self.predictor.second_pass_flips)

    def _align_crop(
        self, face: Detection, aligner: ShapeAligner, previous_step: Tensor
    ) -> CropTransform:
        """The graph form of `ShapeAligner.compute_inverses`."""
        radius = compute_norm(face.half_axis)
        limits = previous_step / MAX_ALIGNMENT_SCALE, previous_step * MAX_ALIGNMENT_SCALE
        step = face.half_axis * ((radius * (2 / aligner.side)).clip(*limits) / radius)
        offset = self.predictor.crop_center - [aligner.center.real, aligner.center.imag]
        center = CropTransform(face.center, step).map_to_frame(step.graph.add_constant([offset]))
        return CropTransform(center[0], step)

    def _predict_views(self, transforms: list[CropTransform], flips: list[bool]) -> Predictions:
        """Returns the mean prediction over all combinations of `transforms` and `flips`."""
        views = [self._predict_view(transform, flip) for transform in transforms for flip in flips]
        return average_views(views)

    def _predict_view(self, transform: CropTransform, flip: bool) -> Predictions:
        image = self.pyramid.crop_image(transform, self.crop, flip=flip)
        outputs = image.graph.call_network(self.predictor.network, image)
        view = self.predictor.decode_outputs(outputs, flip).select(0)
        return view.map_coordinates(transform.map_to_frame)
