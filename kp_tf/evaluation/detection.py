"""Recall and localization error of a detector."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kp_tf.config.defaults import MIN_FACE
from kp_tf.config.metadata import Metadata
from kp_tf.formats.records import FaceRecord
from kp_tf.geometry import axis_to_box, box_to_axis
from kp_tf.inference.detector import MIN_FACE_FRACTION, Detector
from kp_tf.inference.networks import Network
from kp_tf.labeling.prediction import decode_images

MATCH_IOU = 0.5


def score_detector(
    network: Network, metadata: Metadata, faces: Sequence[FaceRecord]
) -> dict[str, Any]:
    """Scores the faces above the detector's minimum size. Errors are those of the axis ends."""
    detector, errors = Detector(network, metadata), []
    expected_count = unmatched_count = 0
    for pixels, image_faces in decode_images(faces):
        detections, matched = detector(pixels), set()
        for face, box in ((face, face.box) for face in image_faces if face.box):
            axis = box_to_axis(box, face.roll or 0)
            ious = [axis_to_box(axis).compute_iou(detection.box) for detection in detections]
            is_expected = box.side >= MIN_FACE_FRACTION * MIN_FACE and not face.ignored
            expected_count += is_expected
            if max(ious, default=0) > MATCH_IOU:
                matched.add(best_index := int(np.argmax(ious)))
                if is_expected:
                    errors.append(np.abs(box_to_axis(*detections[best_index][:2]) - axis))
        unmatched_count += len(detections) - len(matched)
    scores: dict[str, Any] = {"faces": expected_count}
    if expected_count:
        scores["found"] = 100 * len(errors) / expected_count
    scores["other_detections"] = unmatched_count
    if errors:
        scores["mae_px"] = float(np.mean(errors))
    return scores
