"""Separates the pupils, which train as keypoints 68 and 69, into an output of their own."""

from dataclasses import replace

import keras
import numpy as np

from kp_tf.config.metadata import Metadata
from kp_tf.data.crops import Crops
from kp_tf.data.training_data import TrainingData
from kp_tf.layouts import IBUG

POINT_COUNT = len(IBUG.points)


def split_pupil_output(model: keras.Model) -> keras.Model:
    """Returns a serving model with 68 `points`, and `pupils`. It shares its layers with `model`."""
    outputs = dict(model.output)
    outputs["pupils"] = keras.layers.Cropping1D((POINT_COUNT, 0), name="points_pupils")(
        outputs["points"]
    )
    for name in outputs.keys() & {"points", "confidence", "visibility"}:
        outputs[name] = outputs[name][:, :POINT_COUNT]
    return keras.Model(model.input, outputs, name=model.name)


def split_pupil_metadata(metadata: Metadata) -> Metadata:
    """Returns the metadata of the model that `split_pupil_output` returns."""
    model = metadata.model.model_copy(update={"pupils": True})
    mean_shape = metadata.mean_shape[:POINT_COUNT]
    return metadata.model_copy(update={"layout": IBUG, "mean_shape": mean_shape, "model": model})


def remove_pupil_labels(data: TrainingData) -> TrainingData:
    """Returns the data in iBUG's layout, without validation faces that have only pupils."""

    def convert(crops: Crops) -> Crops:
        faces = [replace(f, points=f.points[:POINT_COUNT], visibility=None) for f in crops.faces]
        return replace(crops, faces=faces)

    validation = convert(data.validation)
    validation = validation.select(np.array([face.has_points for face in validation.faces]))
    return replace(data, train=convert(data.train), validation=validation, layout=IBUG)
