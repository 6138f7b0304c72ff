"""Measures how far each face's labels are from the positions that a model expects.

For a keypoint that the model lacks, the expected position is the model's nearest landmark plus the
label's median offset from it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.geometry import Box, fit_similarity
from kp_tf.inference.landmarker import Landmarker
from kp_tf.labeling.fit import compute_median_shape, find_nearest_face, match_landmarks, to_complex
from kp_tf.labeling.prediction import decode_images, predict_faces
from kp_tf.layouts import Layout

# The lower bound on a keypoint's median error, in face sizes.
MIN_MEDIAN_ERROR = 0.008


class Disagreement(NamedTuple):
    """A face, its (points, 2) expected positions, and the keypoint with the largest error `ratio`.

    `ratio` is that keypoint's error relative to its median error over all faces.
    """

    face: FaceRecord
    expected: np.ndarray
    point_name: str
    error_px: float
    ratio: float


def find_disagreements(face_set: FaceSet, model: str | Path) -> list[Disagreement]:
    """Returns a `Disagreement` for each face that has keypoints, in order."""
    faces, names = [face for face in face_set.faces if face.has_points], face_set.layout.points
    if not faces:
        return []
    landmarker = Landmarker(model)
    model_names, shape = landmarker.predictor.layout.points, landmarker.predictor.target_shapes[0]
    points = _predict_landmarks(landmarker, faces, face_set.layout)
    # Each face's size and roll, as a complex factor of shape (faces, 1).
    matrices = fit_similarity(shape / (Box.from_points(shape).side or 1), points)
    poses = matrices[:, None, :2, 0] @ [1, 1j]

    labels, landmarks = to_complex(np.array([face.points for face in faces])), points @ [1, 1j]
    anchors = landmarks[:, match_landmarks(labels / poses, landmarks / poses)]
    expected = anchors + poses * compute_median_shape((labels - anchors) / poses).filled(np.nan)
    for index, name in enumerate(names):
        if name in model_names:
            expected[:, index] = landmarks[:, model_names.index(name)]

    errors_px = abs(labels - expected)
    errors = errors_px / abs(poses)
    ratios = errors / np.maximum(np.ma.median(errors, axis=0), MIN_MEDIAN_ERROR)
    expected = np.stack([expected.real, expected.imag], axis=-1)
    return [
        Disagreement(
            faces[row], expected[row], names[worst], errors_px[row, worst], ratios[row, worst]
        )
        for row, worst in enumerate(ratios.argmax(axis=1))
    ]


def _predict_landmarks(
    landmarker: Landmarker, faces: Sequence[FaceRecord], layout: Layout
) -> np.ndarray:
    """Returns (faces, landmarks, 2). Labels in another layout give no usable box, so it detects."""
    images = decode_images(faces, landmarker.predictor.crop.image_mode)
    if layout.points == landmarker.predictor.layout.points:
        return predict_faces(landmarker.predictor, images).points
    rows = []
    for pixels, image_faces in images:
        detections = landmarker(pixels) or landmarker(
            pixels, [Box.from_frame(*pixels.shape[1::-1])]
        )
        candidates = np.array([detection.points for detection in detections])
        rows += [find_nearest_face(candidates, face.points) for face in image_faces]
    return np.array(rows)
