"""Saves and loads serving models: float32 networks of built-in layers, with named outputs."""

import zipfile
from pathlib import Path

import keras

from kp_tf.config.metadata import ENCODED_PREFIX, Metadata, write_metadata
from kp_tf.errors import UserError
from kp_tf.files import write_atomically
from kp_tf.models.augmented_model import AugmentedModel


def attach_metadata(model: keras.Model, metadata: Metadata) -> keras.Model:
    """Adds an identity layer whose name holds `metadata`, so that Keras's `save` preserves it."""
    confidence = keras.layers.Identity(name=metadata.encode())(model.output["confidence"])
    return keras.Model(model.input, {**model.output, "confidence": confidence}, name=model.name)


def save_model(model: keras.Model, metadata: Metadata, file: Path) -> None:
    """Saves a serving model, which Keras can load without kp_tf."""
    with write_atomically(file) as temporary_path:
        attach_metadata(model, metadata).save(temporary_path)
        write_metadata(metadata, temporary_path)


def load_serving_model(file: Path) -> keras.Model:
    """Loads the serving model of a Keras file, without metadata. It runs no code from the file."""
    try:
        model = keras.saving.load_model(file, compile=False, safe_mode=True)
    except (ValueError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{file}: Keras cannot load this model ({error!s:.200})") from error
    if isinstance(model, AugmentedModel):
        return model.get_serving_model()
    for layer in model.layers:
        if layer.name.startswith(ENCODED_PREFIX):
            outputs = {**model.output, "confidence": layer.input}
            return keras.Model(model.input, outputs, name=model.name)
    return model
