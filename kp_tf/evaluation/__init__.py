"""Scores landmark models and detectors on complete images, in image pixels."""

from collections.abc import Sequence
from typing import Any

from kp_tf.config.metadata import Metadata
from kp_tf.evaluation.detection import score_detector
from kp_tf.evaluation.landmarks import score_landmark_model
from kp_tf.formats import convert_layout
from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.inference.networks import Network
from kp_tf.labeling.boxes import add_rolls


def select_scorable_faces(face_set: FaceSet, metadata: Metadata) -> list[FaceRecord]:
    """Returns the faces that a model can be scored on, converted for `score_model`."""
    if metadata.model.task == "detection":
        return add_rolls(face_set.faces, metadata.crop.boxes)
    return [face for face in convert_layout(face_set, metadata.layout).faces if face.has_points]


def score_model(
    network: Network, metadata: Metadata, faces: Sequence[FaceRecord]
) -> dict[str, Any]:
    """Returns the scores of a landmark model or a detector, by name."""
    score = score_detector if metadata.model.task == "detection" else score_landmark_model
    return score(network, metadata, faces)
