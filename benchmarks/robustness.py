"""Measures NME on 300-W's test set under box jitter, occlusion, yaw and low resolution.

python benchmarks/robustness.py mobile 300W_DIRECTORY [--detector-boxes CSV]
"""

from pathlib import Path

import numpy as np
import typer
from PIL import Image

from kp_tf.evaluation.landmarks import score_predictions as score
from kp_tf.formats import read_faces
from kp_tf.formats.box_table import read_boxes
from kp_tf.geometry import Box
from kp_tf.inference.predictor import LandmarkPredictor, Predictions

MOUTH, EYES = slice(48, 68), slice(36, 48)
NOSE_TIP, RIGHT_JAW, LEFT_JAW = 30, 2, 14


def jitter_box(
    box: Box, shift: np.ndarray | float = 0, scale: float = 1, square: bool = False
) -> Box:
    size = np.array(box[2:])
    center = box[:2] + size * (0.5 + shift)
    size = scale * (np.full(2, size.max()) if square else size)
    return Box(*(center - size / 2), *size)


def occlude_points(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Fills the points' bounding box with black, with a margin."""
    margin = 0.1 * np.ptp(points, axis=0).max()
    left, top = (points.min(axis=0) - margin).clip(0).astype(int)
    right, bottom = (points.max(axis=0) + margin).astype(int)
    image = image.copy()
    image[top:bottom, left:right] = 0
    return image


def reduce_resolution(image: np.ndarray, factor: float) -> np.ndarray:
    """Downscales by `factor` and back to the original size."""
    original = Image.fromarray(image)
    small = original.resize([round(factor * side) for side in original.size])
    return np.asarray(small.resize(original.size))


def main(model: str, directory: Path, detector_boxes: Path | None = None) -> None:
    """DETECTOR_BOXES is a CSV of file,left,top,width,height with a row for each test image."""
    predictor = LandmarkPredictor.load(model)
    faces = read_faces(directory).filter_labeled("test").faces
    images = [face.image.decode(predictor.crop.image_mode) for face in faces]
    boxes = [face.box for face in faces]
    y_true = np.stack([face.points for face in faces])

    def predict_faces(images=images, boxes=boxes, predictor=predictor) -> Predictions:
        pairs = zip(images, boxes, strict=True)
        return Predictions.concatenate([predictor([image], [box]) for image, box in pairs])

    def print_scores(
        name: str, predictions: Predictions, mask: np.ndarray | slice = slice(None)
    ) -> dict:
        part = predictions.select(mask)
        scores = score(part, y_true[mask], np.ones((len(part.points), 2)), predictor.layout)
        print(f"{name:<34}{scores['faces']:4} faces  NME {scores['nme']:.3f}")
        return scores

    baseline = predict_faces()
    deciles = print_scores("Ground-truth boxes", baseline)["error_by_confidence"]
    print_scores(
        "  one pass, no flip", predict_faces(predictor=LandmarkPredictor.load(model, 1, False))
    )
    if detector_boxes:
        detected = {path.resolve(): box for path, box in read_boxes(detector_boxes)}
        print_scores(
            "Detector boxes",
            predict_faces(boxes=[detected[face.image.path.resolve()] for face in faces]),
        )
    signs = np.random.default_rng(0).choice([-1, 1], (len(faces), 2))
    print_scores("Square", predict_faces(boxes=[jitter_box(box, square=True) for box in boxes]))
    print_scores(
        "Shifted 15% on both axes",
        predict_faces(boxes=list(map(jitter_box, boxes, 0.15 * signs, strict=True))),
    )
    for scale in (0.8, 1.2):
        print_scores(
            f"Scaled by {scale}",
            predict_faces(boxes=[jitter_box(box, scale=scale) for box in boxes]),
        )

    right, left = (
        np.linalg.norm(y_true[:, NOSE_TIP] - y_true[:, jaw], axis=1)
        for jaw in (RIGHT_JAW, LEFT_JAW)
    )
    yaw_proxy = np.abs(np.log(right / left))
    print_scores("Top decile of yaw", baseline, yaw_proxy > np.quantile(yaw_proxy, 0.9))
    for side in (40, 24):
        factors = [min(1, side / max(box[2:])) for box in boxes]
        print_scores(
            f"Faces of {side} px",
            predict_faces(list(map(reduce_resolution, images, factors, strict=True))),
        )
    for name, part in (("Mouth", MOUTH), ("Eyes", EYES)):
        occluded = predict_faces(list(map(occlude_points, images, y_true[:, part], strict=True)))
        print_scores(f"{name} occluded", occluded)
        before, after = (
            predictions.confidence[:, part].mean() for predictions in (baseline, occluded)
        )
        print(f"  confidence: {before:.2f} visible, {after:.2f} occluded")

    print("By confidence decile")
    for key in ("confidence", "error_px"):
        print(f"  {key:<11}", *(f"{decile[key]:5.2f}" for decile in deciles))


if __name__ == "__main__":
    typer.run(main)
