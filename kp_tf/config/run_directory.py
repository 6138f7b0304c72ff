"""The files of a run directory."""

import json
from pathlib import Path
from typing import Any

from kp_tf.errors import UserError
from kp_tf.files import write_text_atomically

CONFIG_FILE, METRICS_FILE, HISTORY_FILE = "config.yaml", "metrics.json", "history.csv"
FACES_FILE = "report_faces.npz"
# Removed when the run ends.
RESUME_DIRECTORY = Path("resume")
LOCK_FILE, IDENTITY_FILE, STATE_FILE = (
    RESUME_DIRECTORY / "lock",
    RESUME_DIRECTORY / "run.json",
    RESUME_DIRECTORY / "state.npz",
)
FORMAT_VERSION = 1


def is_finished(directory: Path) -> bool:
    return (directory / METRICS_FILE).is_file() and not (directory / STATE_FILE).exists()


def save_metrics(directory: Path, metrics: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION} | metrics, indent=2)
    write_text_atomically(directory / METRICS_FILE, text + "\n")


def read_metrics(directory: Path) -> dict[str, Any]:
    try:
        metrics = json.loads((directory / METRICS_FILE).read_bytes())
    except ValueError as error:
        raise UserError(f"{directory / METRICS_FILE}: is damaged ({error})") from error
    if metrics.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{directory / METRICS_FILE}: is damaged, or was written by a newer kp_tf")
    return metrics
