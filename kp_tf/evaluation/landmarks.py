"""Error statistics of predicted keypoints."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kp_tf.config.metadata import Metadata
from kp_tf.formats.records import FaceRecord
from kp_tf.inference.networks import Network
from kp_tf.inference.predictor import LandmarkPredictor, Predictions
from kp_tf.labeling.prediction import DecodedImage, decode_images, predict_faces
from kp_tf.layouts import Layout

FAILURE_NME = 8
CONFIDENCE_BINS = 10
PERCENTILES = range(0, 101, 2)


def score_landmark_model(
    network: Network, metadata: Metadata, faces: Sequence[FaceRecord]
) -> dict[str, Any]:
    """Predicts each face from the box type that the model trained on, and scores the result."""
    image_sizes: list[tuple[int, ...]] = []

    def record_sizes() -> Iterator[DecodedImage]:
        for pixels, image_faces in decode_images(faces, metadata.crop.image_mode):
            image_sizes.extend([pixels.shape[1::-1]] * len(image_faces))
            yield pixels, image_faces

    predictions = predict_faces(LandmarkPredictor(network, metadata), record_sizes())
    y_true = np.array([face.points for face in faces])
    return score_predictions(predictions, y_true, np.array(image_sizes), metadata.layout)


def score_predictions(
    predictions: Predictions, y_true: np.ndarray, image_sizes: np.ndarray, layout: Layout
) -> dict[str, Any]:
    """Scores against (faces, points, 2) labels, NaN where unlabeled. Sizes are (faces, 2)."""
    errors = predictions.points.astype(float) - y_true
    valid_mask = ~np.isnan(y_true)
    distances, mean_distances, nme = compute_face_errors(predictions.points, y_true, layout)
    scores: dict[str, Any] = {
        "faces": len(y_true),
        "mse": float(np.mean((errors / image_sizes[:, None])[valid_mask] ** 2)),
        "rmse_px": float(np.sqrt(np.mean(errors[valid_mask] ** 2))),
        "mae_px": float(np.mean(np.abs(errors[valid_mask]))),
    }
    if len(nme := nme[~np.isnan(nme)]):
        scores |= {
            "nme": float(nme.mean()),
            "auc_at_8": 100 * float(np.clip(1 - nme / FAILURE_NME, 0, 1).mean()),
            "failures_at_8": 100 * float((nme > FAILURE_NME).mean()),
            "nme_faces": len(nme),
            "nme_percentiles": _compute_percentiles(nme),
        }
    point_errors = zip(layout.points, distances.mean(axis=0).tolist(), strict=True)
    return scores | {
        "face_error_px_percentiles": _compute_percentiles(mean_distances),
        "error_by_point_px": {name: error for name, error in point_errors if error is not None},
        "error_by_confidence": _bin_by_confidence(
            predictions.confidence[~distances.mask], distances.compressed()
        ),
    }


def compute_face_errors(
    y_pred: np.ndarray, y_true: np.ndarray, layout: Layout
) -> tuple[np.ma.MaskedArray, np.ndarray, np.ndarray]:
    """Returns the (faces, points) distances, each face's mean distance, and its NME or NaN."""
    distances = np.ma.array(
        np.linalg.norm(y_pred - y_true, axis=2), mask=np.isnan(y_true).any(axis=2)
    )
    right, left = layout.eye_corners or (0, 0)
    eye_distances = np.linalg.norm(y_true[:, right] - y_true[:, left], axis=1)
    mean_distances = distances.mean(axis=1).filled(np.nan)
    nme = 100 * mean_distances / np.where(eye_distances > 0, eye_distances, np.nan)
    return distances, mean_distances, nme


def _compute_percentiles(values: np.ndarray) -> list[float]:
    return np.percentile(values, PERCENTILES).round(4).tolist()


def _bin_by_confidence(confidence: np.ndarray, distances: np.ndarray) -> list[dict[str, float]]:
    """Returns the mean confidence and distance of each decile, in ascending confidence."""
    order = np.argsort(confidence, kind="stable")
    return [
        {"confidence": float(confidence[part].mean()), "error_px": float(distances[part].mean())}
        for part in np.array_split(order, min(CONFIDENCE_BINS, len(order)))
    ]
