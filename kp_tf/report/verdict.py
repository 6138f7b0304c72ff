"""Diagnoses a run: the verdict at the top of its report, and the command to run next.

Commands are relative to the run directory, so they contain no local path and survive a move.
"""

import shlex
from itertools import count
from typing import NamedTuple

import numpy as np

from kp_tf.config.metadata import MODEL_FILE
from kp_tf.config.run_directory import CONFIG_FILE, STATE_FILE
from kp_tf.config.schema import Train
from kp_tf.report.face_errors import FaceErrors
from kp_tf.report.runs import SavedRun, format_number

# A loss with this multiple of the first epoch's has diverged.
DIVERGED_LOSS_RATIO = 3
# From this rate on, underfitting means that large updates have collapsed the network's output.
UNSTABLE_LEARNING_RATE = 0.03
# A model whose error exceeds this fraction of the mean shape's is underfitting.
UNDERFIT_FRACTION = 0.8
# Relative changes of the validation loss: the rise after its minimum that indicates overfitting,
# and the decrease over the last quarter of the epochs that indicates no convergence.
OVERFIT_RISE, UNCONVERGED_DECREASE = 0.05, 0.05
MIN_CONVERGED_EPOCHS = 4
# A face with this multiple of the median error may be mislabeled.
OUTLIER_RATIO, MAX_LISTED_OUTLIERS = 3, 5
LEARNING_RATE_DIVISOR, EPOCH_FACTOR = 10, 2

INSPECT_COMMAND = f"kp-tf inspect --config {CONFIG_FILE}"
RANK_LABELS_COMMAND = f"{INSPECT_COMMAND} --model {MODEL_FILE}"
TRAIN_COMMAND = f"kp-tf train --config {CONFIG_FILE}"


class Verdict(NamedTuple):
    """A run's outcome, the advice that follows from it, and the shell command for that advice."""

    headline: str
    advice: str
    command: str
    is_failure: bool = False


def diagnose_run(run: SavedRun, faces: FaceErrors | None) -> Verdict:
    """Returns the verdict on the most severe problem of `run`."""
    if has_diverged(run):
        rate = min(run.config.train.learning_rate / LEARNING_RATE_DIVISOR, Train().learning_rate)
        return _advise_learning_rate(run, "The run diverged.", rate)
    if not run.scores:
        if (run.directory / STATE_FILE).is_file():
            command = f"{TRAIN_COMMAND} --out . --resume"
            return Verdict("The run has not finished.", "If it has stopped, resume it.", command)
        advice = "It has no checkpoint to resume from, so train it again."
        command = f"{TRAIN_COMMAND} --out {_format_unused_path(run, '-retry')}"
        return Verdict("The run has not finished.", advice, command)
    return _diagnose_errors(run, faces) or _diagnose_convergence(run)


def has_diverged(run: SavedRun) -> bool:
    """Returns whether the loss or the predictions exploded, or the output collapsed."""
    history, crop = run.history, run.config.crop
    losses = history["loss"].to_numpy()
    return bool(
        not np.isfinite(history[["loss", "val_loss"]].to_numpy()).all()
        or losses[-1] > DIVERGED_LOSS_RATIO * losses[0]
        or history["val_mae_crop_px"].min() > max(crop.width, crop.height)
        or has_collapsed(run)
    )


def has_collapsed(run: SavedRun) -> bool:
    """Returns whether the model learned almost nothing, at a rate that explains it."""
    return _is_underfitting(run) and run.config.train.learning_rate >= UNSTABLE_LEARNING_RATE


def compute_loss_rise(losses: np.ndarray) -> float:
    """Returns the last loss's relative increase over the minimum."""
    return float(losses[-1] / losses.min() - 1) if losses.min() > 0 else 0.0


def is_overfitting(losses: np.ndarray) -> bool:
    """Returns whether the validation loss rose, or was lowest in the first third of the epochs."""
    return compute_loss_rise(losses) > OVERFIT_RISE or 3 * (int(losses.argmin()) + 1) <= len(losses)


def is_improving(losses: np.ndarray) -> bool:
    """Returns whether more epochs are likely to lower the validation loss."""
    return not is_overfitting(losses) and bool(
        len(losses) < MIN_CONVERGED_EPOCHS
        or losses[-1 - len(losses) // 4] > (1 + UNCONVERGED_DECREASE) * losses[-1]
    )


def find_outliers(faces: FaceErrors) -> list[str]:
    """Returns the file names of the faces that may be mislabeled, by descending error."""
    worst = np.argsort(-faces.errors)[:MAX_LISTED_OUTLIERS]
    threshold = OUTLIER_RATIO * np.median(faces.errors)
    return faces.names[worst[faces.errors[worst] > threshold]].tolist()


def _get_baseline_error(run: SavedRun, name: str) -> float:
    return run.metrics.get("baselines", {}).get(name, {}).get("mae_px", np.inf)


def _is_underfitting(run: SavedRun) -> bool:
    if "found" in run.scores:
        return run.scores["found"] == 0
    return run.scores.get("mae_px", 0) > UNDERFIT_FRACTION * _get_baseline_error(run, "mean_shape")


def _diagnose_errors(run: SavedRun, faces: FaceErrors | None) -> Verdict | None:
    error, is_detector = run.scores.get("mae_px", 0), "found" in run.scores
    if not is_detector and error > _get_baseline_error(run, "starting_model"):
        rate = run.config.train.learning_rate / LEARNING_RATE_DIVISOR
        return _advise_learning_rate(run, "Training made the starting model worse.", rate)
    if _is_underfitting(run):
        if is_detector:
            return _advise_on_underfitting(run, "The detector finds no validation face.")
        comparison = "no" if error >= _get_baseline_error(run, "mean_shape") else "barely"
        headline = f"The model underfits: it is {comparison} better than the mean shape."
        return _advise_on_underfitting(run, headline)
    if faces and len(faces.errors) and find_outliers(faces):
        headline = "The model trained successfully, but a few faces have large errors."
        advice = "Check their labels. This lists the labels that the model most disagrees with."
        return Verdict(headline, advice, RANK_LABELS_COMMAND)
    return None


def _diagnose_convergence(run: SavedRun) -> Verdict:
    if is_improving(run.validation_losses):
        return _advise_more_epochs(run, "The model trained successfully, and was still improving.")
    headline, advice = "The model trained successfully, and converged.", "Export it."
    if is_overfitting(run.validation_losses):
        headline = "The model trained successfully, but its later epochs did not improve it."
        advice = "The run saved the best epoch. Export it."
    command = f"kp-tf export . --format tflite --out {_format_unused_path(run, '', '.tflite')}"
    return Verdict(headline, advice, command)


def _advise_on_underfitting(run: SavedRun, headline: str) -> Verdict:
    if is_improving(run.validation_losses):
        return _advise_more_epochs(run, headline)._replace(is_failure=True)
    advice = "The validation loss had stopped decreasing, so check the labels and the crops."
    return Verdict(headline, advice, INSPECT_COMMAND, is_failure=True)


def _advise_learning_rate(run: SavedRun, headline: str, rate: float) -> Verdict:
    text = format_number(rate, 3)
    advice = f"Lower the learning rate from {run.config.train.learning_rate:g}, and train again."
    output = _format_unused_path(run, f"-lr{text}")
    command = f"{TRAIN_COMMAND} --set train.learning_rate={text} --out {output}"
    return Verdict(headline, advice, command, is_failure=True)


def _advise_more_epochs(run: SavedRun, headline: str) -> Verdict:
    epochs = EPOCH_FACTOR * run.config.train.epochs
    output = _format_unused_path(run, f"-epochs{epochs}")
    command = f"{TRAIN_COMMAND} --set train.epochs={epochs} --out {output}"
    return Verdict(headline, "Train for more epochs.", command)


def _format_unused_path(run: SavedRun, suffix: str, extension: str = "") -> str:
    """Returns a shell-quoted relative path beside the run directory, which does not exist yet."""
    names = (f"{run.name}{suffix}{f'-{n}' if n > 1 else ''}{extension}" for n in count(1))
    name = next(name for name in names if not (run.directory.parent / name).exists())
    return shlex.quote(f"../{name}")
