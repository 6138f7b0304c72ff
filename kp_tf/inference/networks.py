"""Loads every model format behind one callable interface."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from kp_tf.config.architecture import TaskName
from kp_tf.config.metadata import find_model_file, read_metadata
from kp_tf.errors import UserError
from kp_tf.inference.tensorflow_files import TensorFlowNetwork
from kp_tf.inference.tflite import TFLiteNetwork

# Maps (batch, height, width, channels) float32 images, from 0 to 255, to named outputs.
Network = Callable[[np.ndarray], dict[str, np.ndarray]]

TASK_MISMATCH_MESSAGES = {
    "landmarks": "is a detector, not a landmark model; pass it to predict as --detector",
    "detection": "is a landmark model, not a detector",
}


class ModelFile:
    """A model's file, metadata and lazily loaded network. Raises `UserError` if not for `task`."""

    def __init__(self, name: str | Path, task: TaskName | None = None) -> None:
        self.name, self.file = name, find_model_file(name)
        self.metadata = read_metadata(self.file)
        if task and self.metadata.model.task != task:
            raise UserError(f"{name}: {TASK_MISMATCH_MESSAGES[task]}")

    @cached_property
    def network(self) -> Network:
        return open_network(self.file)


def open_network(file: Path) -> Network:
    """Loads a TFLite file, a Keras file or a SavedModel directory."""
    if file.is_dir() or file.suffix.lower() == ".keras":
        return TensorFlowNetwork(file)
    return TFLiteNetwork(file.read_bytes(), str(file))
