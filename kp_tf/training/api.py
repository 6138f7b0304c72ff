"""`train_model`, which `train.py` and `kp-tf train` call."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kp_tf.config import run_directory
from kp_tf.config.loading import Overrides, load_config
from kp_tf.config.metadata import MODEL_FILE
from kp_tf.data import Datasets
from kp_tf.training import locking
from kp_tf.training.identity import RunIdentity

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingRun:
    """A finished run.

    Attributes:
        directory: The run directory, which `Landmarker`, `evaluate_model` and `export_model` open.
        metrics: The content of its `metrics.json`. It is empty on workers other than the chief.
    """

    directory: Path
    metrics: dict[str, Any]

    @cached_property
    def model(self) -> keras.Model:
        """The best epoch's network, from images to a dict with `points` and `confidence`."""
        import keras

        return keras.saving.load_model(self.directory / MODEL_FILE, compile=False)


def train_model(
    config: str | Path,
    data: str | Path | None = None,
    output_directory: str | Path | None = None,
    *,
    overrides: Overrides = (),
    callbacks: Sequence[keras.callbacks.Callback] = (),
    resume: bool = False,
    strategy: tf.distribute.Strategy | None = None,
) -> TrainingRun:
    """Trains a config, and writes the best model, its scores, TensorBoard logs and a report.

    It seeds Keras's random number generators with the config's `seed`.

    Args:
        config: A YAML file, or the name of a shipped config such as "finetune".
        data: A directory or label file that replaces the config's data.
        output_directory: A new or empty directory. Defaults to `runs/CONFIG`, `runs/CONFIG-2`, ...
        overrides: Config values by dotted key, such as `{"train.epochs": 5}`.
        callbacks: Keras callbacks, which run after the built-in ones.
        resume: Whether to continue an interrupted run. A finished run is returned as it is.
        strategy: Defaults to all GPUs, and to all workers if TF_CONFIG is set.

    Raises:
        UserError: The config or the data is invalid, the directory is in use, or the loss is NaN.
    """
    settings = load_config(config, overrides, data)
    directory = Path(output_directory or locking.get_default_directory(config, resume)).expanduser()
    is_finished, is_chief = resume and run_directory.is_finished(directory), True
    # Without a cluster, everything that can fail without TensorFlow comes before its import.
    if strategy or is_cluster_configured():
        from kp_tf.training import distribution

        strategy = strategy or distribution.join_cluster()
        is_finished = any(distribution.broadcast(strategy, bytes([is_finished])))
        is_chief = distribution.is_chief(strategy)
    else:
        locking.check_available(directory, resume)
    if is_chief and resume and (directory / run_directory.CONFIG_FILE).is_file():
        saved = load_config(directory / run_directory.CONFIG_FILE)
        locking.check_unchanged(directory, RunIdentity.create(saved), RunIdentity.create(settings))

    if is_finished:
        logger.info("This run had already finished")
    else:
        datasets = Datasets(settings)
        is_resumed = resume and (directory / run_directory.STATE_FILE).is_file()
        if is_resumed and (identity := locking.read_identity(directory)).has_old_split:
            datasets = Datasets(settings, identity.migrate_split(datasets.data))
        from kp_tf.training.trainer import run_training

        run_training(datasets, directory, callbacks, resume, strategy)
    return TrainingRun(directory, run_directory.read_metrics(directory) if is_chief else {})


def is_cluster_configured() -> bool:
    """Returns whether TF_CONFIG makes this process one of several workers."""
    return os.environ.get("TF_CONFIG", "").strip() not in ("", "{}")
