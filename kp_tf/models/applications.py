"""Adapts models of `keras.applications`, and any other Keras backbone, to the heads."""

import math
import sys

import keras
import numpy as np
from keras import KerasTensor, layers

from kp_tf.config.architecture import KerasApplication
from kp_tf.errors import UserError, suggest_name
from kp_tf.models.blocks import BATCH_NORM_MOMENTUM, Pyramid


def apply_application(image: KerasTensor, config: KerasApplication, load_weights: bool) -> Pyramid:
    """Applies a model of `keras.applications`, with its preprocessing, to values of 0 to 255."""
    names = [name for name in dir(keras.applications) if name[0].isupper()]
    if config.name not in names:
        raise UserError(
            f"model.backbone.name: '{config.name}' is not in keras.applications; "
            + suggest_name(config.name, names)
        )
    constructor = getattr(keras.applications, config.name)
    weights = config.weights if load_weights else None
    try:
        backbone = constructor(
            input_shape=(*image.shape[1:3], 3), include_top=False, weights=weights
        )
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise UserError(
            f"model.backbone: cannot create {config.name} ({error!s:.200}). Without a network "
            "connection, set model.backbone.weights=null."
        ) from error

    # Every application's preprocessing is an affine map of colors, so a 1x1 convolution equals it.
    colors = np.float32(255 * np.eye(4, 3)).reshape(1, 1, 4, 3)
    *primaries, black = sys.modules[constructor.__module__].preprocess_input(colors)[0, 0]
    kernel = (np.array(primaries) - black) / 255
    preprocess = layers.Conv2D(3, 1, trainable=False, name="preprocess")
    x = preprocess(image)
    kernel = kernel if image.shape[3] == 3 else kernel.sum(axis=0, keepdims=True)
    preprocess.set_weights([kernel[None, None], black])
    return apply_keras_backbone(x, backbone)


def apply_keras_backbone(image: KerasTensor, backbone: keras.Model) -> Pyramid:
    """Calls any Keras model, and returns its last feature map at each resolution."""
    for layer in list_layers(backbone):
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = min(layer.momentum, BATCH_NORM_MOMENTUM)
    if image.shape[3] == 1 and getattr(backbone, "input_shape", (None,))[-1] == 3:
        image = layers.Concatenate(name="grayscale_to_rgb")([image] * 3)
    try:
        outputs = keras.tree.flatten(backbone(image))
    except ValueError as error:
        raise UserError(
            f"The backbone does not accept images of shape {image.shape[1:]}. Match image_size "
            f"and color_mode to its input ({error!s:.200})"
        ) from error
    if not isinstance(backbone, keras.Function) or len(outputs) > 1 or len(outputs[0].shape) != 4:
        return outputs

    candidates = [
        layer.output
        for layer in backbone.layers
        if not isinstance(layer, keras.Model | layers.InputLayer | layers.ZeroPadding2D)
        and len(getattr(layer.output, "shape", ())) == 4
    ]
    feature_maps = keras.Model(backbone.inputs[0], [*candidates, backbone.outputs[0]])(image)
    # The stride's exponent. Later layers replace earlier ones, and pooled branches are omitted.
    levels = [
        round(math.log2(image.shape[2] / x.shape[2])) for x in keras.tree.flatten(feature_maps)
    ]
    by_level = dict(zip(levels, [*candidates, backbone.outputs[0]], strict=True))
    selected = [by_level[level] for level in sorted(by_level) if level <= levels[-1]]
    return keras.tree.flatten(keras.Model(backbone.inputs[0], selected, name="backbone")(image))


def list_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers of a model and of the models nested in it."""
    if not isinstance(model, keras.Model):
        return [model]
    return [layer for child in model.layers for layer in list_layers(child)]
