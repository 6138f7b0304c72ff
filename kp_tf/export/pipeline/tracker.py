"""The `track` signature: the graph form of one `Tracker` update."""

import numpy as np

from kp_tf.export.pipeline.geometry import Boxes, compute_norm
from kp_tf.export.pipeline.predictor import GraphPredictor, create_empty_slots, name_outputs
from kp_tf.export.pipeline.pyramid import ImagePyramid
from kp_tf.export.pipeline.tensor import Tensor, where
from kp_tf.inference.landmarker import Landmarker
from kp_tf.inference.predictor import Predictions, map_fields
from kp_tf.inference.search import DUPLICATE_FACE_IOU
from kp_tf.inference.tracker import LARGE_MOTION, MAX_PASSES_PER_FRAME, compute_track_threshold

MAX_COORDINATE = 1e6

# The number of passes that each slot may still run, and the slots.
State = tuple[Tensor, Predictions]


def build_track(landmarker: Landmarker, image: Tensor, points: Tensor) -> dict[str, Tensor]:
    """Adds a loop that refines one slot per iteration, and repeats a slot after a large motion."""
    graph, model = image.graph, landmarker.predictor
    predictor = GraphPredictor(model, ImagePyramid(image, model.crop.color_mode))
    # A track's initial confidence is not an input, so its lower bound is used.
    threshold = compute_track_threshold(landmarker, landmarker.min_score)

    def update_slot(state: State) -> tuple[Tensor, State]:
        passes_left, slots = state
        index = passes_left.minimum(1).argmax()
        slot_mask = graph.add_constant(np.eye(len(points)))[index] > 0
        face = predictor.refine_points(slots.points[index])
        before, after = Boxes.from_points(slots.points[index]), Boxes.from_points(face.points)
        is_large_motion = compute_norm(after.center - before.center) > LARGE_MOTION * before.side
        repeats = is_large_motion & (passes_left[index] > 1)
        ious = where(slots.presence > 0, Boxes.from_points(slots.points).compute_iou(after), 0)
        survives = (face.presence >= threshold) & (ious.max() <= DUPLICATE_FACE_IOU)
        is_final = slot_mask & survives & ~repeats
        passes_left = where(slot_mask, where(repeats, passes_left - 1, 0), passes_left)
        new_points = where(repeats | survives, face.points, 0)
        updated = map_fields(
            lambda rows, row: where(is_final.reshape(-1, *[1] * len(row.shape)), row, rows),
            slots._replace(points=None),
            face,
        )._replace(points=where(slot_mask[:, None, None], new_points, slots.points))
        return passes_left.max() > 0, (passes_left, updated)

    # Non-finite points would gather out of bounds and fail the entire invocation.
    points = where(abs(points) < MAX_COORDINATE, points, 0)
    is_occupied = Boxes.from_points(points).side > 0
    passes_left = where(is_occupied, MAX_PASSES_PER_FRAME, 0)
    slots = create_empty_slots(graph, model, len(points))
    state = passes_left, slots._replace(points=where(is_occupied[:, None, None], points, 0))
    return name_outputs(graph.while_loop(passes_left.max() > 0, state, update_slot)[1])
