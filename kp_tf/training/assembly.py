"""Turns a config's sections into augmentation layers, a model, a loss and an optimizer."""

import inspect
from types import ModuleType

import keras

from kp_tf import layers, losses, models, optimizers
from kp_tf.config.architecture import HeatmapHead
from kp_tf.config.metadata import Metadata
from kp_tf.config.schema import Config, PixelLayer, Precision
from kp_tf.errors import UserError, suggest_name
from kp_tf.models.augmented_model import AugmentedModel

# Feng et al. (2018) use 10 and 2 pixels on a crop of 256.
WING_WIDTH, WING_CURVATURE = 10 / 256, 2 / 256


def create_network(config: Config, metadata: Metadata) -> keras.Model:
    model = config.model
    assert model.backbone
    assert model.head
    outputs = {"presence": model.presence, "visibility": model.visibility}
    return models.create_model(
        model.backbone, metadata, model.head, pretrained=not model.start_from, **outputs
    )


def wrap_network(
    config: Config, metadata: Metadata, network: keras.Model, source_names: list[str]
) -> AugmentedModel:
    """Returns the `KeypointModel` or `DetectorModel` that trains `network`."""
    arguments = network, metadata, create_augmentation(config, metadata), config.train.averaging
    if config.model.task == "detection":
        return models.DetectorModel(*arguments, source_names)
    sigma = config.model.head.sigma if isinstance(config.model.head, HeatmapHead) else 1
    return models.KeypointModel(*arguments, source_names, config.train.gap_weight, sigma)


def create_augmentation(config: Config, metadata: Metadata) -> list[keras.Layer]:
    """Returns the layers of the `augment` section, in the order in which they run."""
    augment, crop = config.augment, config.crop
    size, tone = (crop.height, crop.width), (augment.brightness, augment.contrast, augment.gamma)
    photometric = [
        augment.noise and layers.RandomNoise(augment.noise),
        augment.blur and layers.RandomBlur(augment.blur),
        augment.shading and layers.RandomShading(augment.shading),
        any(tone) and layers.RandomTone(*tone),
    ]
    sequence: list[object]
    if config.model.task == "detection":
        occlusion = augment.mask, augment.occlusion, augment.clutter
        sequence = [
            layers.RandomSceneAffine(
                size,
                **augment.model_dump(include={"rotation", "shear", "stretch"}),
                flip=bool(augment.flip),
                extra_rotation=augment.rough_rotation,
                extra_rotation_probability=augment.rough_box,
            ),
            any(occlusion) and layers.RandomFaceOcclusion(*occlusion),
            *photometric,
        ]
    else:
        layout = metadata.layout
        sequence = [
            augment.flip and layout.mirror_pairs and layers.RandomKeypointFlip(layout),
            layers.RandomKeypointAffine(
                **augment.model_dump(
                    include={"rotation", "scale", "shift", "shear", "stretch", "bend"}
                ),
                box_jitter=augment.rough_box,
                box_jitter_rotation=augment.rough_rotation,
                box_fraction=1 / (1 + 2 * crop.margin),
                output_size=size,
            ),
            augment.blink and layers.RandomBlink(augment.blink),
            augment.mask and layers.RandomFaceMask(augment.mask),
            augment.sunglasses and layers.RandomSunglasses(augment.sunglasses),
            augment.clutter and layers.RandomClutter(augment.clutter),
            *photometric,
            augment.occlusion and layers.RandomOcclusion(augment.occlusion),
        ]
    enabled = [layer for layer in sequence if isinstance(layer, keras.Layer)]
    return enabled + [create_pixel_layer(layer) for layer in augment.layers]


def create_pixel_layer(config: PixelLayer) -> keras.Layer:
    """Creates a layer of Keras or keras-cv for pixel values of 0 to 255."""
    package, name = config.name.split(".")
    layer_type = getattr(keras.layers if package == "keras" else _import_keras_cv_layers(), name)
    parameters = inspect.signature(layer_type.__init__).parameters.keys() - {"self", "kwargs"}
    for key in config.args.keys() - parameters:
        raise UserError(f"augment.layers: {name} has no '{key}'; {suggest_name(key, parameters)}")
    arguments = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in ({"value_range": (0, 255)} | config.args).items()
        if key in parameters
    }
    try:
        return layer_type(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"augment.layers: {config.name}: {error}") from error


def create_loss(config: Config) -> keras.Loss:
    """Returns the config's loss, on errors that are fractions of the crop's longer side."""
    if config.model.task == "detection":
        return losses.DetectionLoss()
    side = max(config.crop.width, config.crop.height)
    return {
        "mse": losses.MaskedMeanSquaredError(side),
        "l1": losses.MaskedMeanAbsoluteError(side),
        "distance": losses.MaskedMeanDistance(side),
        "wing": losses.MaskedWingLoss(WING_WIDTH, WING_CURVATURE, side),
    }[config.train.loss]


def create_optimizer(config: Config, total_steps: int, precision: Precision) -> keras.Optimizer:
    train = config.train
    schedule = optimizers.WarmupSchedule(
        train.learning_rate, total_steps, train.warmup, train.schedule
    )
    if train.optimizer == "adam":
        return optimizers.FusedAdamW(schedule, train.weight_decay)
    matrix_dtype = "bfloat16" if precision == "mixed_bfloat16" else "float32"
    return optimizers.Muon(schedule, train.weight_decay, matrix_dtype)


def _import_keras_cv_layers() -> ModuleType:
    try:
        import keras_cv
    except ImportError as error:
        raise UserError("augment.layers needs keras-cv: pip install '.[keras-cv]'") from error
    return keras_cv.layers
