"""Keras models: networks from a backbone and a head, and the wrappers that train them."""

from kp_tf.models.acceleration import accelerate
from kp_tf.models.detector_model import DetectorModel
from kp_tf.models.factory import create_backbone, create_model
from kp_tf.models.keypoint_model import KeypointModel

__all__ = ["DetectorModel", "KeypointModel", "accelerate", "create_backbone", "create_model"]
