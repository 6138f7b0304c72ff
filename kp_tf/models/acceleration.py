"""Clones a network for fast training, and back to built-in float32 layers for saving."""

from collections.abc import Callable

import keras
from keras import layers

from kp_tf.backend import IS_TENSORFLOW
from kp_tf.config.schema import Precision
from kp_tf.models.heads import FLOAT32_PREFIX

if IS_TENSORFLOW:
    import tensorflow as tf

    from kp_tf.models import fused_layers

# The CPU's fused batch normalization is many times slower on channels that do not fill its vectors.
VECTOR_WIDTH = 16


def accelerate(network: keras.Model, precision: Precision = "float32") -> keras.Model:
    """Returns a copy of `network` that trains faster on TensorFlow, with the same results.

    It uses fused batch normalization, and on a CPU block-diagonal grouped convolutions.

    Args:
        network: A functional or sequential model, such as `create_model` returns.
        precision: The dtype policy. The coordinate layers of kp_tf's heads stay float32.
    """
    return _clone_network(network, precision, _select_fast_type if IS_TENSORFLOW else type)


def restore_builtin_layers(network: keras.Model) -> keras.Model:
    """Returns a float32 copy of `network` without the layers that `accelerate` substitutes."""

    def select_type(layer: keras.Layer) -> type[keras.Layer]:
        substitutes = f"{__package__}.fused_layers"
        return next(base for base in type(layer).__mro__ if base.__module__ != substitutes)

    return _clone_network(network, "float32", select_type)


def _clone_network(
    network: keras.Model, precision: Precision, select_type: Callable[[keras.Layer], type]
) -> keras.Model:
    def clone_layer(layer: keras.Operation) -> keras.Operation:
        if not isinstance(layer, keras.Layer):
            return layer.from_config(layer.get_config())
        clone = select_type(layer).from_config(layer.get_config())  # type: ignore[attr-defined]
        clone.dtype_policy = "float32" if layer.name.startswith(FLOAT32_PREFIX) else precision
        return clone

    clone = keras.models.clone_model(network, clone_function=clone_layer, recursive=True)
    clone.set_weights(network.get_weights())
    return clone


def _select_fast_type(layer: keras.Layer) -> type[keras.Layer]:
    is_cpu = not tf.config.list_logical_devices("GPU")
    if type(layer) is layers.BatchNormalization and layer.center and layer.scale:
        shape = layer.input.shape
        if len(shape) == 4 and layer.axis in (-1, 3) and not layer.synchronized:
            is_narrow = is_cpu and shape[3] % VECTOR_WIDTH
            return fused_layers.NarrowBatchNorm if is_narrow else fused_layers.FusedBatchNorm
    if type(layer) is layers.Conv2D and layer.groups > 1 and layer.dilation_rate == (1, 1):
        return fused_layers.BlockDiagonalConv if is_cpu else type(layer)
    return type(layer)
