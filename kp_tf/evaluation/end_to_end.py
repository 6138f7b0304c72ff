"""Scores a landmark model on the faces that it detects, as `kp-tf predict` does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kp_tf.evaluation.landmarks import score_predictions
from kp_tf.formats.records import FaceRecord
from kp_tf.geometry import Box
from kp_tf.inference.face import Face
from kp_tf.inference.landmarker import Landmarker
from kp_tf.inference.predictor import Predictions
from kp_tf.labeling.prediction import decode_images

# A prediction is of another face if its mean distance exceeds this fraction of the face size.
MAX_MATCH_DISTANCE = 0.25


def score_detected_faces(landmarker: Landmarker, faces: Sequence[FaceRecord]) -> dict[str, Any]:
    """Returns the percentage of `faces` that is `found`, and the errors of those faces."""
    rows, unmatched_count = [], 0
    for pixels, labels in decode_images(faces, "RGB"):
        predicted = landmarker(pixels)
        pairs = match_faces(labels, predicted)
        rows += [(a.points, pixels.shape[1::-1], b.points, b.confidence) for a, b in pairs]
        unmatched_count += len(predicted) - len(pairs)
    scores = {
        "faces": len(faces),
        "found": 100 * len(rows) / len(faces),
        "other_detections": unmatched_count,
    }
    if not rows:
        return scores
    y_true, sizes, points, confidence = map(np.array, zip(*rows, strict=True))
    layout = landmarker.predictor.layout
    errors = score_predictions(Predictions(points, confidence, None), y_true, sizes, layout)
    return scores | errors | scores


def match_faces(
    labels: Sequence[FaceRecord], predicted: Sequence[Face]
) -> list[tuple[FaceRecord, Face]]:
    """Pairs labels with predictions one to one, nearest first."""
    candidates = []
    for row, label in enumerate(labels):
        label_side = max(Box.from_points(label.points).side, label.box.side if label.box else 0)
        for column, face in enumerate(predicted):
            distance = np.nanmean(np.linalg.norm(face.points - label.points, axis=1))
            # A single point without a box has no size to compare the distance with.
            if distance <= MAX_MATCH_DISTANCE * (max(label_side, face.box.side) or np.inf):
                candidates.append((distance, row, column))
    columns: dict[int, int] = {}
    for _, row, column in sorted(candidates):
        if row not in columns and column not in columns.values():
            columns[row] = column
    return [(labels[row], predicted[column]) for row, column in sorted(columns.items())]
