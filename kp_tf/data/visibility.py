"""Completes the visibility labels of faces that have visibility flags."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kp_tf.formats.records import FaceRecord


def mark_unlabeled_as_occluded(faces: Sequence[FaceRecord]) -> list[FaceRecord]:
    """Sets the visibility of unlabeled keypoints to 0, as COCO and MERL-RAV mean them.

    A keypoint that a source never labels, or a face without any flag, stays unknown.
    """
    is_flagged: dict[str, np.ndarray] = defaultdict(lambda: np.array(False))
    for face in faces:
        if face.visibility is not None:
            is_flagged[face.source] = is_flagged[face.source] | ~np.isnan(face.visibility)

    def complete(face: FaceRecord) -> FaceRecord:
        if face.visibility is None or face.pseudo_labeled:
            return face
        is_hidden = np.isnan(face.points[:, 0]) & is_flagged[face.source]
        return replace(face, visibility=np.where(is_hidden, 0, face.visibility))

    return list(map(complete, faces))
