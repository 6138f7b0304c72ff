"""The evidence below a report's verdict: accuracy, convergence, uncertainty and outliers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kp_tf.report import verdict
from kp_tf.report.face_errors import FaceErrors
from kp_tf.report.runs import SavedRun, format_number

BASELINE_NAMES = {"mean_shape": "The mean shape", "starting_model": "The starting model"}
MIN_VALIDATION_FACES = 30


def summarize_run(run: SavedRun, faces: FaceErrors | None) -> list[str]:
    """Returns the summary's paragraphs. `faces` is None if the validation faces are unavailable."""
    paragraphs = [" ".join(_describe_accuracy(run)), _describe_convergence(run)]
    # The errors of a diverged model say nothing about the labels or the validation split.
    is_informative = not verdict.has_diverged(run)
    if is_informative and "faces" in run.scores:
        errors = faces.errors if faces else np.empty(0)
        paragraphs.append(_describe_uncertainty(run.scores["faces"], errors))
    if faces is None:
        paragraphs.append("No faces are shown: the run saved none, and its data is unavailable.")
    elif is_informative and len(faces.errors):
        paragraphs.append(_describe_outliers(faces))
    return paragraphs + [f"Terms: {text}" for text in run.terms]


def _describe_accuracy(run: SavedRun) -> Iterator[str]:
    scores, baselines = run.scores, run.metrics.get("baselines", {})
    if not scores:
        yield "This run has not finished, so it has no scores."
        return
    yield f"On {scores['faces']} validation faces, the model {_describe_scores(scores)}."
    for key, baseline in baselines.items():
        yield f"{BASELINE_NAMES[key]} {_describe_scores(baseline)}."


def _describe_scores(scores: dict[str, Any]) -> str:
    if "found" in scores:
        return (
            f"has {scores['found']:.1f}% recall and {scores['other_detections']} other detections"
        )
    if "mae_px" not in scores:
        return "has no score"
    nme = f" (NME {format_number(scores['nme'], 3)}%)" if "nme" in scores else ""
    return f"has a mean absolute error of {format_number(scores['mae_px'], 3)} px{nme}"


def _describe_convergence(run: SavedRun) -> str:
    losses = run.validation_losses
    if verdict.has_diverged(run):
        first, last = (format_number(loss, 3) for loss in run.history["loss"].iloc[[0, -1]])
        error = format_number(run.history["val_mae_crop_px"].iloc[-1], 3)
        crop = run.config.crop
        text = (
            f"The training loss went from {first} to {last}. The validation error ended at "
            f"{error} px, in a crop of {crop.width}x{crop.height} px."
        )
        if verdict.has_collapsed(run):
            text += " The model learned almost nothing, which is typical of such a high rate."
        return text
    best_epoch, epoch_count = int(losses.argmin()) + 1, len(losses)
    text = f"The best epoch was {best_epoch} of {epoch_count}"
    if run.metrics and (skipped_count := run.config.train.epochs - epoch_count) > 0:
        text += f", and train.patience stopped the run {skipped_count} epoch(s) early"
    if verdict.is_overfitting(losses):
        rise = verdict.compute_loss_rise(losses)
        return (
            f"{text}. The validation loss ended {rise:.0%} above its minimum, so the later epochs "
            "overfitted or had no effect: add data or augmentation, lower train.learning_rate, "
            "or train for fewer epochs."
        )
    if verdict.is_improving(losses):
        return f"{text}. The validation loss had not converged: more epochs may help."
    return f"{text}. The validation loss converged, with no sign of overfitting."


def _describe_uncertainty(face_count: int, errors: np.ndarray) -> str:
    interval = ""
    if len(errors) > 1 and errors.any():
        margin = 2 * errors.std(ddof=1) / np.sqrt(face_count) / errors.mean()
        interval = f" The mean error is uncertain by {margin:.0%} (two standard errors)."
    if face_count < MIN_VALIDATION_FACES:
        return (
            f"The validation split is too small to be reliable: {face_count} faces both selected "
            f"the epoch and gave the score.{interval} Label more, or raise data.validation_share."
        )
    return f"The validation split is large enough to compare runs.{interval}"


def _describe_outliers(faces: FaceErrors) -> str:
    hint = f"To rank the training labels too, run: {verdict.RANK_LABELS_COMMAND}"
    if not (names := verdict.find_outliers(faces)):
        return f"No validation face appears to be mislabeled. {hint}"
    return (
        f"Check the labels of {', '.join(names)}, where the error is over "
        f"{verdict.OUTLIER_RATIO} times the median. {hint}"
    )
