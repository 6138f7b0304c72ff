"""Replaces the operations that LiteRT's GPU accelerator rejects or computes incorrectly."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

# Keras does not export the class of the operation that `ops.squeeze` creates.
_probe = keras.Input((1,))
SQUEEZE_TYPE = type(keras.Function(_probe, ops.squeeze(_probe, -1)).operations[-1])


def rewrite_for_gpu(model: keras.Model) -> keras.Model:
    """Returns an equivalent model, which shares all unchanged layers with `model`."""
    return keras.models.clone_model(
        model, clone_function=_widen_kernel, call_function=_call_without_squeeze, recursive=True
    )


def _widen_kernel(layer: keras.Operation) -> keras.Operation:
    """Zero-pads a 1x1 convolution of stride 2, such as a ResNet shortcut, to 2x2."""
    is_pointwise = isinstance(layer, layers.Conv2D) and layer.kernel_size == (1, 1)
    if not (is_pointwise and layer.strides == (2, 2)):
        return layer
    widened = layer.from_config(layer.get_config() | {"kernel_size": 2, "padding": "same"})
    widened.build_from_config(layer.get_build_config())
    kernel, *bias = layer.get_weights()
    widened.set_weights([np.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)]), *bias])
    return widened


def _call_without_squeeze(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
    # The accelerator has no SQUEEZE, and a reshape needs shape arithmetic for dynamic dimensions.
    if isinstance(operation, SQUEEZE_TYPE) and operation.get_config()["axis"] is not None:
        return ops.max(args[0], operation.get_config()["axis"])
    return operation(*args, **kwargs)
