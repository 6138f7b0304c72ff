"""Saves the state that resuming needs after each epoch, with the best model and the history."""

import io
import time
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import pandas as pd
from pydantic import BaseModel

from kp_tf.config.metadata import MODEL_FILE
from kp_tf.config.run_directory import HISTORY_FILE, STATE_FILE
from kp_tf.config.schema import Config
from kp_tf.errors import UserError
from kp_tf.files import write_atomically, write_text_atomically
from kp_tf.models.augmented_model import AugmentedModel, select_serving_outputs
from kp_tf.models.storage import save_model
from kp_tf.training.pupils import split_pupil_metadata, split_pupil_output


class Progress(BaseModel):
    """A run's history. `setup` names the precision and batch size, which must match on resume."""

    format_version: Literal[1, 2, 3] = 3
    setup: str
    history: list[dict[str, float]] = []
    seconds: float = 0

    @property
    def best_epoch(self) -> int:
        return 1 + int(np.argmin([epoch["val_loss"] for epoch in self.history]))


class RunCheckpoint(keras.callbacks.Callback):
    """Tracks the best epoch and stops early. With a `directory`, it also writes the run's files."""

    def __init__(
        self, directory: Path | None, config: Config, setup: str, start_time: float
    ) -> None:
        super().__init__()
        self.directory, self.start_time = directory, start_time
        self.settings, self.has_pupils = config.train, config.model.pupils
        self.progress = Progress(setup=setup)

    @property
    def is_finished(self) -> bool:
        epoch_count, max_epochs = len(self.progress.history), self.settings.epochs
        epochs_since_best = epoch_count - self.progress.best_epoch if epoch_count else 0
        return epoch_count >= max_epochs or epochs_since_best >= (
            self.settings.patience or max_epochs
        )

    def restore(self, content: bytes) -> None:
        """Restores the variables and the history from the bytes of a state file."""
        try:
            archive = np.load(io.BytesIO(content), allow_pickle=False)
            progress = Progress.model_validate_json(str(archive["progress"]))
            if progress.setup != self.progress.setup:
                raise UserError(
                    f"Cannot resume: the run had {progress.setup}, "
                    f"and this machine gives {self.progress.setup}"
                )
            values = [archive[f"arr_{index}"] for index in range(len(archive) - 1)]
            if progress.format_version < 3:
                values = _migrate_state(values, self.model)
            for variable, value in zip(self._variables, values, strict=True):
                variable.assign(value)
        except (ValueError, KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"{STATE_FILE}: is damaged, or was written by a newer kp_tf") from error
        self.progress = progress.model_copy(update={"format_version": 3})
        self.start_time -= progress.seconds
        # The run may have been killed between writing its state and these files.
        self._write_model_and_history()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        self.progress.history.append({key: float(logs[key]) for key in sorted(logs)})
        self.progress.seconds = time.monotonic() - self.start_time
        self.model.stop_training |= self.is_finished
        if self.directory:
            values = [variable.numpy() for variable in self._variables]
            with write_atomically(self.directory / STATE_FILE) as temporary_path:
                np.savez(temporary_path, *values, progress=self.progress.model_dump_json())
        self._write_model_and_history()

    @cached_property
    def _variables(self) -> list[keras.Variable]:
        return _list_state_variables(self.model)

    @cached_property
    def _serving_model(self) -> keras.Model:
        return self.model.get_serving_model()

    def _write_model_and_history(self) -> None:
        if not self.directory:
            return
        if self.progress.best_epoch == len(self.progress.history):
            self._serving_model.set_weights([w.numpy() for w in _list_serving_weights(self.model)])
            model, metadata = self._serving_model, self.model.metadata
            if self.has_pupils:
                model, metadata = split_pupil_output(model), split_pupil_metadata(metadata)
            save_model(model, metadata, self.directory / MODEL_FILE)
        history = pd.DataFrame(self.progress.history)
        history.index += 1
        write_text_atomically(self.directory / HISTORY_FILE, history.to_csv(index_label="epoch"))


def _list_state_variables(model: AugmentedModel) -> list[keras.Variable]:
    """Returns the weights, their averages, the RNG states and the optimizer's state."""
    variables = list(select_serving_outputs(model.network).variables)
    if model.weight_averaging:
        variables += [*_list_serving_weights(model), model.average_step_count]
    variables += [variable for layer in model.augmentation for variable in layer.variables]
    return variables + model.optimizer.variables


def _list_serving_weights(model: AugmentedModel) -> list[keras.Variable]:
    """Returns the weights to save, which are the averages if there are any, in the saved order."""
    weights = select_serving_outputs(model.network).weights
    averages = dict(zip(map(id, model.network.weights), model.average_weights, strict=False))
    return [averages.get(id(weight), weight) for weight in weights]


def _migrate_state(values: list[np.ndarray], model: AugmentedModel) -> list[np.ndarray]:
    """Converts versions 1 and 2, which had no state for kp_tf's own augmentation.

    They store the network's variables, the averaged network's, and last the optimizer's. Arrays
    that fit no variable, such as version 1's heatmap cell centers, are skipped.
    """
    stored: Iterator[np.ndarray] = iter(values)

    def read_network() -> dict[int, Any]:
        variables = select_serving_outputs(model.network).variables
        matches = (next((x for x in stored if x.shape == v.shape), None) for v in variables)
        return dict(zip(map(id, variables), matches, strict=True))

    migrated = read_network()
    if model.weight_averaging:
        averaged = read_network()
        for weight, average in zip(model.network.weights, model.average_weights, strict=True):
            migrated[id(average)] = averaged[id(weight)]
    optimizer_values = values[-len(model.optimizer.variables) :]
    migrated |= dict(zip(map(id, model.optimizer.variables), optimizer_values, strict=True))
    if model.weight_averaging:
        iterations = model.optimizer.iterations
        migrated[id(model.average_step_count)] = migrated[id(iterations)].astype(np.int32)
    return [
        migrated.get(id(variable), variable.numpy()) for variable in _list_state_variables(model)
    ]
