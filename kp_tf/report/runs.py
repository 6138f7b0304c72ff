"""Reads run directories, and creates the score and config sections for one or several runs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from kp_tf.config.loading import flatten_config, load_config
from kp_tf.config.metadata import MODEL_FILE, read_metadata
from kp_tf.config.run_directory import CONFIG_FILE, HISTORY_FILE, METRICS_FILE, read_metrics
from kp_tf.config.schema import Config
from kp_tf.errors import UserError
from kp_tf.report import figures
from kp_tf.report.page import Section, write_page

REQUIRED_COLUMNS = ["epoch", "loss", "val_loss", "mae_crop_px", "val_mae_crop_px"]
SCORE_LABELS = {
    "faces": "Validation faces",
    "found": "Recall, %",
    "other_detections": "Unmatched detections",
    "mae_px": "Mean absolute error per coordinate, px",
    "rmse_px": "Root mean squared error, px",
    "mse": "Mean squared error, in fractions of the image size",
    "nme": "NME, % of the distance between the outer eye corners",
    "failures_at_8": "Faces with an NME over 8, %",
    "auc_at_8": "Area under the error curve up to an NME of 8, %",
    "training_faces": "Training faces",
    "best_epoch": "Best epoch",
    "seconds": "Training time, s",
    "replicas": "Replicas",
}


class SavedRun(NamedTuple):
    """The contents of a run directory. `metrics` is empty if the run has not finished."""

    name: str
    config: Config
    history: pd.DataFrame
    metrics: dict[str, Any]
    terms: list[str]
    directory: Path

    @classmethod
    def read(cls, directory: Path) -> Self:
        history_file, model_file = directory / HISTORY_FILE, directory / MODEL_FILE
        if not history_file.is_file():
            raise UserError(f"{directory}: is not a run directory with a completed epoch")
        try:
            history = pd.read_csv(history_file, dtype=float)
        except ValueError as error:
            raise UserError(f"{history_file}: is corrupt ({error})") from error
        if history.empty or not set(REQUIRED_COLUMNS) <= set(history):
            raise UserError(f"{history_file}: is corrupt; expected {', '.join(REQUIRED_COLUMNS)}")
        metrics = read_metrics(directory) if (directory / METRICS_FILE).is_file() else {}
        terms = read_metadata(model_file).terms if model_file.is_file() else []
        config = load_config(directory / CONFIG_FILE)
        directory = directory.resolve()
        return cls(directory.name, config, history, metrics, terms, directory)

    @property
    def scores(self) -> dict[str, Any]:
        return self.metrics.get("validation", {})

    @property
    def validation_losses(self) -> np.ndarray:
        return self.history["val_loss"].to_numpy()


def write_comparison(directories: Sequence[Path], file: Path) -> None:
    """Writes a report that compares the runs in `directories`."""
    runs = list(map(SavedRun.read, directories))
    if len({run.name for run in runs}) < len(runs):
        runs = [run._replace(name=f"{number}: {run.name}") for number, run in enumerate(runs, 1)]
    terms = [f"Terms of {run.name}: {text}" for run in runs for text in run.terms]
    sections = [create_config_section(runs), *create_score_sections(runs)]
    write_page(file, f"{len(runs)} runs compared", sections, terms)


def create_score_sections(runs: Sequence[SavedRun]) -> Iterator[Section]:
    columns = {}
    for run in runs:
        columns[run.name] = _format_scores(run.scores | run.metrics)
        for source, scores in run.metrics.get("sources", {}).items():
            title = f"{run.name}, {source}" if len(runs) > 1 else f"On {source}"
            columns[title] = _format_scores(scores)
    yield Section("Scores", "Validation scores of the best epoch.", table=_create_table(columns))
    curves = figures.plot_histories({run.name: run.history for run in runs})
    yield Section("Curves", "Solid: validation. Dashed: training, with augmentation.", curves)
    if len(runs) == 1 and (components := figures.plot_loss_components(runs[0].history)):
        yield Section("Loss by term and source", "On the validation split.", components)

    key, unit = "face_error_px_percentiles", "mean distance per face, px"
    if runs := [run for run in runs if key in run.scores]:
        if all("nme_percentiles" in run.scores for run in runs):
            key, unit = "nme_percentiles", "NME, %"
        figure = figures.plot_cumulative_error({run.name: run.scores[key] for run in runs}, unit)
        yield Section("Cumulative error", "Higher is better.", [figure])


def create_config_section(runs: Sequence[SavedRun]) -> Section:
    """Lists the config of one run, or the keys in which several runs differ."""
    header, *rows = _create_table({run.name: flatten_config(run.config) for run in runs})
    rows = [row for row in rows if len(runs) == 1 or len(set(row[1:])) > 1]
    table = [header, *([key, *map(_strip_directories, values)] for key, *values in rows)]
    if len(runs) == 1:
        return Section("Settings", "From config.yaml, with directories removed.", table=table)
    text = "A different seed or dataset gives a different validation split." if rows else "None."
    return Section("Settings that differ", text, table=table if rows else ())


def format_number(value: float, digits: int) -> str:
    """Rounds `value` to significant `digits`, without scientific notation."""
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def _format_scores(scores: dict[str, Any]) -> dict[str, str]:
    return {
        label: format_number(scores[key], 4) if isinstance(scores[key], float) else str(scores[key])
        for key, label in SCORE_LABELS.items()
        if key in scores
    }


def _strip_directories(value: str) -> str:
    """Keeps only the last component of a path, so that a shared report reveals no directories."""
    is_path = re.match(r"(tfds:)?([/\\~]|\.\.|[A-Za-z]:[/\\])", value)
    return PureWindowsPath(value).name if is_path else value


def _create_table(columns: Mapping[str, dict[str, str]]) -> list[list[str]]:
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    rows = [[key, *(column.get(key, "") for column in columns.values())] for key in keys]
    return [["", *columns], *rows]
