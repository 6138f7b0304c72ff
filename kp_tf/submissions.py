"""Submission tables for the Kaggle competition and the course competition."""

from pathlib import Path

import numpy as np
import pandas as pd

from kp_tf.errors import UserError
from kp_tf.formats import kaggle, read_faces
from kp_tf.formats.records import FaceSet
from kp_tf.inference.predictor import LandmarkPredictor
from kp_tf.labeling.prediction import decode_images, predict_faces
from kp_tf.layouts import Layout

COURSE_TEST_FILE = "labels_ibug_300W_test_parsed.xml"


def create_submission(predictor: LandmarkPredictor, path: Path) -> pd.DataFrame:
    """Predicts the test faces at `path`: the Kaggle directory or the course's test XML."""
    if not path.exists():
        raise UserError(f"{path}: no such file or directory")
    if (path / COURSE_TEST_FILE).is_file():
        path /= COURSE_TEST_FILE
    if path.suffix.lower() == ".xml":
        face_set = read_faces(path)
        values = _predict_keypoints(predictor, face_set, face_set.layout).ravel()
        return pd.DataFrame({"Id": range(len(values)), "Predicted": values})
    return _create_kaggle_submission(predictor, path if path.is_dir() else path.parent)


def _create_kaggle_submission(predictor: LandmarkPredictor, directory: Path) -> pd.DataFrame:
    face_set, lookup = kaggle.read_test(directory)
    faces, (points, axes) = lookup["face"].to_numpy(), divmod(lookup["feature"].to_numpy(), 2)
    layout = face_set.layout
    if predictor.layout.points == kaggle.BOTH_CONVENTIONS.points:
        # The keypoints requested for a face identify the labeling convention that it follows.
        requested_mask = np.zeros((len(face_set.faces), len(layout.points)), bool)
        requested_mask[faces, points] = True
        layout = kaggle.BOTH_CONVENTIONS
        points = np.array(list(map(kaggle.get_convention_indices, requested_mask)))[faces, points]
    values = _predict_keypoints(predictor, face_set, layout)[faces, points, axes]
    return pd.DataFrame(
        {"RowId": lookup["RowId"], "Location": values.clip(0, kaggle.IMAGE_SIZE - 1)}
    )


def _predict_keypoints(
    predictor: LandmarkPredictor, face_set: FaceSet, layout: Layout
) -> np.ndarray:
    """Returns (faces, points, 2) keypoints in the order of `layout`."""
    names, required = predictor.layout.points, layout.points
    if set(names) != set(required):
        raise UserError(f"the model predicts {len(names)} points, not the {len(required)} required")
    images = decode_images(face_set.faces, predictor.crop.image_mode)
    return predict_faces(predictor, images).points[:, list(map(names.index, required))]
