"""Builds functional models of built-in Keras layers from a backbone and a head."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kp_tf.config import architecture
from kp_tf.config.loading import validate_section
from kp_tf.config.metadata import Metadata
from kp_tf.config.schema import Crop
from kp_tf.errors import UserError
from kp_tf.models import heads
from kp_tf.models.applications import apply_application, apply_keras_backbone
from kp_tf.models.backbones import apply_cnn, apply_unet
from kp_tf.models.blocks import Pyramid, apply_conv_norm, apply_relu6
from kp_tf.models.mobile import apply_mobile
from kp_tf.models.resnet import VARIANTS, apply_resnet
from kp_tf.models.timm_weights import GRAY_MEAN, GRAY_STD, RGB_MEAN, RGB_STD, load_timm_weights

# What a backbone's bare name stands for.
DEFAULT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "cnn": {"channels": [16, 32, 64], "padding": "same", "batch_norm": True},
    "unet": {"channels": [16, 48, 96, 128], "skip_finest": 1},
    "mobile": {"channels": [16, 32, 64, 112], "blocks": [0, 1, 2, 2]},
}
# The spatial head's cost grows with the square of the channels, of which Keras backbones have many.
MAX_PYRAMID_CHANNELS = 96

Specification = str | Mapping[str, Any] | architecture.Section


def create_model(
    backbone: keras.Model | Specification,
    metadata: Metadata,
    head: Specification = "spatial",
    *,
    presence: bool = False,
    visibility: bool = False,
    pretrained: bool = True,
) -> keras.Model:
    """Builds a network from images to keypoints, for `KeypointModel` to train.

    Args:
        backbone: A Keras model from images of 0 to 255 to a feature map; a name such as "resnet18",
            "mobile" or "MobileNetV3Small"; or a dict like a config's `model.backbone`. The momentum
            of a Keras model's batch normalization is lowered to 0.9, to converge in short runs.
        metadata: `datasets.metadata`, which gives the input shape and the keypoints.
        head: "spatial", "heatmap", "dense", "detector", or a dict like a config's `model.head`.
        presence: Whether to add an output for the probability that the crop shows a face.
        visibility: Whether the spatial head also predicts which keypoints are not occluded.
        pretrained: Whether a named backbone downloads its ImageNet weights.

    Returns:
        A functional model from (batch, height, width, channels) values of 0 to 255 to a dict:
        `points`, (batch, points, 2) pixels; `confidence`, (batch, points); and the logits and votes
        that the auxiliary losses use.

    Raises:
        UserError: A name or argument is invalid, or the backbone does not fit the images or head.
    """
    head_config = _parse("head", head)
    crop, mean_shape = metadata.crop, np.array(metadata.mean_shape)
    is_detector = isinstance(head_config, architecture.DetectorHead)
    if visibility and not isinstance(head_config, architecture.SpatialHead):
        raise UserError(f"visibility needs head='spatial'. Received: '{head_config.type}'")
    size = (None, None) if is_detector else (crop.height, crop.width)
    image = keras.Input((*size, crop.channels), name="image")
    if isinstance(backbone, keras.Model):
        name, pyramid, is_external = backbone.name, apply_keras_backbone(image, backbone), True
    else:
        config = _parse("backbone", backbone)
        name, pyramid = config.type, _apply_backbone(image, config, pretrained)
        is_external = isinstance(config, architecture.KerasApplication)

    if isinstance(head_config, architecture.DenseHead):
        outputs = heads.apply_dense_head(pyramid[-1], head_config, crop, mean_shape)
    elif len(pyramid[-1].shape) != 4:
        raise UserError(
            f"head='{head_config.type}' needs a feature map, but the backbone returns shape "
            f"{pyramid[-1].shape}. Create it with include_top=False and pooling=None."
        )
    elif isinstance(head_config, architecture.HeatmapHead):
        outputs = heads.apply_heatmap_head(pyramid[-1], crop, len(mean_shape))
    elif isinstance(head_config, architecture.SpatialHead):
        pyramid = _limit_channels(pyramid) if is_external else pyramid
        outputs = heads.apply_spatial_head(pyramid, head_config, crop, len(mean_shape), visibility)
    else:
        outputs = heads.apply_detector_head(pyramid[-1])
    if presence:
        outputs |= heads.apply_presence_head(pyramid[-1])
    model = keras.Model(image, outputs, name=name)
    for layer in model.layers:
        if layer.name.startswith(heads.FLOAT32_PREFIX):
            layer.dtype_policy = "float32"
    return model


def create_backbone(backbone: Specification, crop: Crop, pretrained: bool = True) -> keras.Model:
    """Builds a named backbone alone, for a custom head.

    Args:
        backbone: A name or a dict, as for `create_model`.
        crop: `metadata.crop`, which gives the input shape.
        pretrained: Whether to download its ImageNet weights.

    Returns:
        A model from images of 0 to 255 to a list of feature maps, finest first.
    """
    image = keras.Input((crop.height, crop.width, crop.channels), name="image")
    config = _parse("backbone", backbone)
    return keras.Model(image, _apply_backbone(image, config, pretrained), name=config.type)


def _parse(key: str, value: Specification) -> Any:
    """Validates a backbone or head that is given as a name, a dict or a config section."""
    if isinstance(value, str) and key == "backbone" and value[:1].isupper():
        value = {"type": "keras", "name": value}
    elif isinstance(value, str):
        value = {"type": value, **DEFAULT_ARGUMENTS.get(value, {})}
    return getattr(validate_section(architecture.Model, {key: value}, "create_model"), key)


def _apply_backbone(
    image: keras.KerasTensor, config: architecture.Backbone, pretrained: bool
) -> Pyramid:
    if isinstance(config, architecture.KerasApplication):
        return apply_application(image, config, pretrained)
    mean, deviation = (RGB_MEAN, RGB_STD) if image.shape[3] == 3 else (GRAY_MEAN, GRAY_STD)
    scale, offset = 1 / 255 / np.array(deviation), -np.divide(mean, deviation)
    x = keras.layers.Rescaling(scale.tolist(), offset.tolist(), name="standardise")(image)
    if isinstance(config, architecture.Cnn):
        return apply_cnn(x, config)
    if isinstance(config, architecture.UNet):
        return apply_unet(x, config)
    if isinstance(config, architecture.Mobile):
        return apply_mobile(x, config)
    variant = VARIANTS[config.type]
    pyramid = apply_resnet(x, variant)[: config.stages]
    if pretrained and config.weights:
        source = variant.hub_id if config.weights == "imagenet" else config.weights
        load_timm_weights(keras.Model(image, pyramid, name=config.type), source)
    return pyramid


def _limit_channels(pyramid: Pyramid) -> Pyramid:
    return [
        apply_relu6(
            apply_conv_norm(x, MAX_PYRAMID_CHANNELS, f"lateral{index}", 1), f"lateral{index}"
        )
        if x.shape[3] > MAX_PYRAMID_CHANNELS
        else x
        for index, x in enumerate(pyramid)
    ]
