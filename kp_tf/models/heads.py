"""Heads, which turn feature maps into named outputs.

Stored models identify their layers by name, so the names of layers with weights must not change.
"""

import math

import numpy as np
from keras import KerasTensor, initializers, layers, ops

from kp_tf.config.architecture import DenseHead, SpatialHead
from kp_tf.config.defaults import DETECTOR_STRIDE
from kp_tf.config.schema import Crop
from kp_tf.geometry import compute_cell_grid
from kp_tf.models.blocks import (
    Pyramid,
    apply_conv_norm,
    apply_relu6,
    create_batch_norm,
    create_dropout,
    get_initializer,
)

Outputs = dict[str, KerasTensor]

# The outputs that saved and exported models keep. The others are only for training.
SERVING_OUTPUTS = ("points", "confidence", "presence", "visibility")
# Layers with this prefix hold coordinates, and stay float32 in mixed precision and in int8 files.
FLOAT32_PREFIX = "points"
# The layers whose output channels each belong to one keypoint.
POINT_LAYERS = ("points_offsets", "heatmaps", "votes_x", "votes_y", "sureness", "visibility")
# The name prefixes of all layers with weights that belong to a head.
HEAD_PREFIXES = (*POINT_LAYERS, "dense", "lateral", "merge", "presence", "axes", "faces")
HEATMAP_LAYER = "points_logits"
CONFIDENCE_LOGITS_LAYER = "points_sureness"
PRESENCE_CHANNELS = 64
# The dense head's unit of output, as a fraction of the crop: a typical offset from the mean shape.
OFFSET_UNIT = 0.1
# The maximum distance of a vote from its cell's center, in cells. It keeps int8's steps small.
VOTE_RADIUS = 1.5


def apply_dense_head(
    x: KerasTensor, config: DenseHead, crop: Crop, mean_shape: np.ndarray
) -> Outputs:
    """Regresses each keypoint's offset from `mean_shape`."""
    is_flattened = config.pooling == "flatten" or len(x.shape) != 4
    x = (layers.Flatten if is_flattened else layers.GlobalAveragePooling2D)(name="features")(x)
    for index, units in enumerate(config.units, 1):
        initializer = get_initializer(config.activation)
        x = layers.Dense(
            units, config.activation, kernel_initializer=initializer, name=f"dense{index}"
        )(x)
        if config.dropout:
            x = create_dropout(config.dropout, config.activation, f"dense{index}_dropout")(x)
    offsets = layers.Dense(
        mean_shape.size, kernel_initializer=_create_small_initializer(), name="points_offsets"
    )(x)
    unit = OFFSET_UNIT * max(crop.width, crop.height)
    values = layers.Rescaling(unit, mean_shape.ravel().tolist(), name="points_pixels")(offsets)
    points = layers.Reshape(mean_shape.shape, name="points")(values)
    return {"points": points} | _apply_confidence_probe(x, len(mean_shape))


def apply_heatmap_head(x: KerasTensor, crop: Crop, point_count: int) -> Outputs:
    """Computes each keypoint as the expectation of its heatmap (soft argmax)."""
    logits, heatmaps = _apply_heatmaps(x, point_count)
    centers = compute_cell_grid(x.shape[1], x.shape[2], crop)
    # An elementwise product, because a GPU's TF32 matrix product is off by a tenth of a pixel.
    coordinates = [
        _sum_cells(
            layers.Rescaling(values.ravel().tolist(), name=f"points_{axis}_weighted")(heatmaps),
            f"points_{axis}",
        )
        for axis, values in zip("xy", np.moveaxis(centers, 2, 0), strict=True)
    ]
    features = layers.GlobalAveragePooling2D(name="features")(x)
    outputs = {"points": _stack_coordinates(coordinates), "heatmap_logits": logits}
    return outputs | _apply_confidence_probe(features, point_count)


def apply_spatial_head(
    pyramid: Pyramid, config: SpatialHead, crop: Crop, point_count: int, visibility: bool = False
) -> Outputs:
    """Each cell votes for each keypoint's position and confidence, weighted by a heatmap."""
    x = _merge_pyramid(pyramid, config, crop)
    rows, columns = x.shape[1:3]
    logits, heatmaps = _apply_heatmaps(x, point_count)
    outputs = {"heatmap_logits": logits}

    def predict_maps(name: str, activation: str | None = None) -> KerasTensor:
        initializer = _create_small_initializer()
        return layers.Conv2D(
            point_count, 1, activation=activation, kernel_initializer=initializer, name=name
        )(x)

    def to_channels_first(maps: KerasTensor, name: str) -> KerasTensor:
        return layers.Permute((3, 1, 2), name=f"{name}_by_point")(maps)

    def compute_expectation(maps: KerasTensor, name: str, unit: int = 1) -> KerasTensor:
        values = layers.Reshape((point_count, rows * columns), name=f"{name}_cells")(maps)
        return _sum_cells(layers.Multiply(name=f"{name}_weighted")([heatmaps, values]), name, unit)

    # Votes are fractions of the crop until they are averaged. TFLite calibrates a layer with the
    # range of the scaling after it, so pixels here would make int8's steps many times too large.
    side = max(crop.width, crop.height)
    centers, coordinates = compute_cell_grid(rows, columns, crop) / side, []
    for index, (axis, cell_size) in enumerate(
        zip("xy", (crop.width / columns, crop.height / rows), strict=True)
    ):
        name = f"points_{axis}"
        scale, offset = VOTE_RADIUS * cell_size / side, centers[..., index, None].tolist()
        votes = predict_maps(f"votes_{axis}", "hard_tanh")
        votes = layers.Rescaling(scale, offset, name=f"{name}_fractions")(votes)
        outputs[f"votes_{axis}"] = to_channels_first(votes, name)
        coordinates.append(compute_expectation(outputs[f"votes_{axis}"], name, side))
    confidence_maps = to_channels_first(predict_maps("sureness"), CONFIDENCE_LOGITS_LAYER)
    confidence_logits = compute_expectation(confidence_maps, CONFIDENCE_LOGITS_LAYER)
    outputs |= _apply_sigmoid(confidence_logits, "confidence")
    if visibility:
        maps = to_channels_first(predict_maps("visibility"), "points_visible")
        outputs |= _apply_sigmoid(compute_expectation(maps, "points_visible"), "visibility")
    return outputs | {"points": _stack_coordinates(coordinates)}


def apply_presence_head(x: KerasTensor) -> Outputs:
    """Predicts (batch, 1): the probability that the crop shows a face."""
    x = apply_conv_norm(x, PRESENCE_CHANNELS, "presence_features", kernel_size=1)
    x = layers.GlobalAveragePooling2D(name="presence_mean")(apply_relu6(x, "presence_features"))
    logits = layers.Identity(name="points_presence_logits")(layers.Dense(1, name="presence")(x))
    return _apply_sigmoid(logits, "presence")


def apply_detector_head(x: KerasTensor) -> Outputs:
    """Each cell predicts the nearest face, and the probability that there is one.

    `points` is (batch, rows, columns, 4) pixels: x and y from the cell's center to the face's, and
    from there to the left end of its axis. `confidence` is (batch, rows, columns).
    """
    axes = layers.Conv2D(4, 1, kernel_initializer=_create_small_initializer(), name="axes")(x)
    logits = layers.Conv2D(
        1,
        1,
        kernel_initializer=_create_small_initializer(),
        bias_initializer=initializers.Constant(-3),
        name="faces",
    )(x)
    outputs = _apply_sigmoid(layers.Identity(name=CONFIDENCE_LOGITS_LAYER)(logits), "confidence")
    points = layers.Rescaling(DETECTOR_STRIDE, [0, 0, DETECTOR_STRIDE, 0], name="points")(axes)
    return outputs | {"points": points, "confidence": ops.squeeze(outputs["confidence"], -1)}


def _create_small_initializer() -> initializers.Initializer:
    """Returns an initializer with which a layer's outputs start near zero."""
    return initializers.VarianceScaling(0.01)


def _merge_pyramid(pyramid: Pyramid, config: SpatialHead, crop: Crop) -> KerasTensor:
    """Upsamples and adds each map to the next finer one, down to the one nearest the stride."""
    stride_errors = [abs(math.log(crop.width / x.shape[2] / config.stride)) for x in pyramid]
    *skips, x = pyramid[int(np.argmin(stride_errors)) :]
    for level, skip in reversed(list(enumerate(skips))):
        name, channels = f"merge{level}", skip.shape[-1]
        x = layers.Conv2DTranspose(channels, 2, 2, use_bias=False, name=f"{name}_up")(x)
        x = _match_size(create_batch_norm(f"{name}_up_norm")(x), skip, name)
        x = apply_relu6(layers.Add(name=f"{name}_add")([x, skip]), f"{name}_add")
        x = apply_relu6(apply_conv_norm(x, channels, name), name)
    return x


def _match_size(x: KerasTensor, target: KerasTensor, name: str) -> KerasTensor:
    """Pads or crops `x` to the size of `target`, which differs after odd sizes or valid padding.

    `keras.layers.Resizing` is unsuitable: it switches the layers after it to training mode.
    """
    deficit = np.subtract(target.shape[1:3], x.shape[1:3])
    for layer_type, amounts in ((layers.ZeroPadding2D, deficit), (layers.Cropping2D, -deficit)):
        if (amounts > 0).any():
            sides = [(amount // 2, amount - amount // 2) for amount in amounts.clip(0).tolist()]
            x = layer_type(sides, name=f"{name}_{layer_type.__name__.lower()}")(x)
    return x


def _apply_heatmaps(x: KerasTensor, point_count: int) -> tuple[KerasTensor, KerasTensor]:
    """Returns (batch, points, rows, columns) logits and their (batch, points, cells) softmax."""
    x = layers.Conv2D(point_count, 1, name="heatmaps")(x)
    x = layers.Permute((3, 1, 2), name="heatmaps_by_point")(x)
    logits = layers.Identity(name=HEATMAP_LAYER)(x)
    x = layers.Reshape((point_count, -1), name="points_cells")(logits)
    return logits, layers.Softmax(name="points_heatmaps")(x)


def _sum_cells(values: KerasTensor, name: str, unit: int = 1) -> KerasTensor:
    """Sums (batch, points, cells) over the cells, and multiplies by `unit`."""
    mean = layers.GlobalAveragePooling1D("channels_first", name=f"{name}_mean")(values)
    return layers.Rescaling(unit * values.shape[2], name=name)(mean)


def _stack_coordinates(coordinates: list[KerasTensor]) -> KerasTensor:
    """Stacks (batch, points) x and y."""
    named = zip("xy", coordinates, strict=True)
    columns = [layers.Reshape((-1, 1), name=f"points_{axis}_column")(x) for axis, x in named]
    return layers.Concatenate(name="points")(columns)


def _apply_confidence_probe(features: KerasTensor, point_count: int) -> Outputs:
    """Predicts confidences from pooled features, without a gradient into the backbone."""
    probe = layers.Dense(point_count, kernel_initializer="zeros", name="sureness")
    logits = layers.Identity(name=CONFIDENCE_LOGITS_LAYER)(probe(ops.stop_gradient(features)))
    return _apply_sigmoid(logits, "confidence")


def _apply_sigmoid(logits: KerasTensor, name: str) -> Outputs:
    probabilities = layers.Activation("sigmoid", name=f"points_{name}")(logits)
    return {name: probabilities, f"{name}_logits": logits}
