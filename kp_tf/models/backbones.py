"""The sequential CNN and U-Net backbones."""

from keras import KerasTensor, layers

from kp_tf.config.architecture import Cnn, UNet
from kp_tf.errors import UserError
from kp_tf.models.blocks import (
    Pyramid,
    apply_conv_norm,
    create_batch_norm,
    create_dropout,
    get_initializer,
)

# Max pooling commutes with these activations, so they can run on the smaller, pooled map.
MONOTONIC_ACTIVATIONS = {"relu", "leaky_relu", "elu", "selu", "tanh"}


def apply_cnn(x: KerasTensor, config: Cnn) -> Pyramid:
    """Applies the config's convolutions, each with its activation and pooling."""
    pyramid: Pyramid = []
    for stage, (channels, kernel_size, pool_size, pool_stride) in enumerate(config.get_stages(), 1):
        min_size = pool_size + (kernel_size - 1 if config.padding == "valid" else 0)
        if min(x.shape[1:3]) < min_size:
            raise UserError(
                f"model.backbone: convolution {stage} and its pooling need {min_size} pixels a "
                f"side but get {x.shape[2]}x{x.shape[1]}. Pad more, pool less or crop larger."
            )
        x = layers.Conv2D(
            channels,
            kernel_size,
            padding=config.padding,
            use_bias=not config.batch_norm,
            kernel_initializer=get_initializer(config.activation),
            name=f"conv{stage}",
        )(x)
        if config.batch_norm:
            x = create_batch_norm(f"norm{stage}")(x)
        stack = [layers.Activation(config.activation, name=f"activation{stage}")]
        if (pool_size, pool_stride) != (1, 1):
            stack.append(layers.MaxPooling2D(pool_size, pool_stride, name=f"pool{stage}"))
        for layer in reversed(stack) if config.activation in MONOTONIC_ACTIVATIONS else stack:
            x = layer(x)
        if config.dropout:
            x = create_dropout(config.dropout, config.activation, f"dropout{stage}")(x)
        pyramid = [*pyramid[: -1 if pool_stride == 1 else None], x]
    return pyramid


def apply_unet(x: KerasTensor, config: UNet) -> Pyramid:
    """Applies a U-Net. It returns one feature map, at a stride of 2 ** (skip_finest + 1)."""
    max_stride = 2 ** len(config.channels)
    if x.shape[1] % max_stride or x.shape[2] % max_stride:
        raise UserError(f"crop: this U-Net needs a width and height divisible by {max_stride}")

    def apply_conv(x: KerasTensor, channels: int, name: str, stride: int = 1) -> KerasTensor:
        return layers.ReLU(name=f"{name}_relu")(apply_conv_norm(x, channels, name, stride=stride))

    skips = []
    for level, channels in enumerate(config.channels):
        x = apply_conv(x, channels, f"down{level}a", stride=2)
        x = apply_conv(x, channels, f"down{level}b")
        skips.append(x)
    for level in reversed(range(config.skip_finest, len(skips) - 1)):
        channels = config.channels[level]
        x = layers.Conv2DTranspose(channels, 2, 2, use_bias=False, name=f"up{level}")(x)
        x = layers.Concatenate(name=f"up{level}_join")([x, skips[level]])
        x = apply_conv(x, channels, f"up{level}a")
        x = apply_conv(x, channels, f"up{level}b")
    return [x]
