"""Facial keypoints with Keras 3 and TensorFlow: training, evaluation, export and prediction.

    run = kp_tf.train_model("finetune", data="faces")
    for face in kp_tf.Landmarker(run.directory)("image.jpg"):
        print(face.points)

Names are imported on first use, so that prediction loads no TensorFlow.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kp_tf.errors import UserError

if TYPE_CHECKING:
    from kp_tf import callbacks as callbacks
    from kp_tf import data as data
    from kp_tf import layers as layers
    from kp_tf import losses as losses
    from kp_tf import metrics as metrics
    from kp_tf import models as models
    from kp_tf import optimizers as optimizers
    from kp_tf.config.loading import load_config
    from kp_tf.evaluation.evaluate import evaluate_model
    from kp_tf.export.api import export_model
    from kp_tf.inference.drawing import draw
    from kp_tf.inference.face import Face
    from kp_tf.inference.landmarker import Landmarker
    from kp_tf.inference.pose import Pose
    from kp_tf.inference.tracker import Tracker
    from kp_tf.training.api import TrainingRun, train_model
    from kp_tf.video import TrackedFrame, track_video

__all__ = [
    "Face",
    "Landmarker",
    "Pose",
    "TrackedFrame",
    "Tracker",
    "TrainingRun",
    "UserError",
    "draw",
    "evaluate_model",
    "export_model",
    "load_config",
    "track_video",
    "train_model",
]
__version__ = "0.3.0"

_SUBMODULES = ("callbacks", "data", "layers", "losses", "metrics", "models", "optimizers")
_MODULES_BY_NAME = {
    "Face": "inference.face",
    "Landmarker": "inference.landmarker",
    "Pose": "inference.pose",
    "TrackedFrame": "video",
    "Tracker": "inference.tracker",
    "TrainingRun": "training.api",
    "draw": "inference.drawing",
    "evaluate_model": "evaluation.evaluate",
    "export_model": "export.api",
    "load_config": "config.loading",
    "track_video": "video",
    "train_model": "training.api",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"kp_tf.{name}")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'kp_tf' has no attribute '{name}'")
    return getattr(import_module(f"kp_tf.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})


if "keras" in sys.modules:
    # Registers the layers, losses and models, so that `keras.models.load_model` finds them.
    import_module("kp_tf.models")
