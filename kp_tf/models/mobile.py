"""The mobile backbone: a small ResNet of the ops that int8 hardware runs best."""

from keras import KerasTensor, layers, ops

from kp_tf.config.architecture import Mobile
from kp_tf.errors import UserError
from kp_tf.models.blocks import (
    Pyramid,
    apply_conv_norm,
    apply_relu6,
    create_batch_norm,
)

STEM_STRIDE = 4
ROWS_LAYER = "stem_rows"


def apply_mobile(x: KerasTensor, config: Mobile) -> Pyramid:
    """Applies the stages. The first has a stride of 4, and each later one doubles it."""
    x = _apply_stem(x, config.channels[0])
    pyramid = []
    for stage, (channels, depth) in enumerate(zip(config.channels, config.blocks, strict=True)):
        if stage:
            x = apply_relu6(
                apply_conv_norm(x, channels, f"stage{stage}", stride=2), f"stage{stage}"
            )
        for index in range(depth):
            x = _apply_residual_block(x, config.separable, f"stage{stage}_block{index}")
        pyramid.append(x)
    return pyramid


def _apply_stem(x: KerasTensor, channels: int) -> KerasTensor:
    """Applies an 8x8 convolution, with pixels packed into channels to fill SIMD vectors."""
    height, width, input_channels = x.shape[1:]
    if width is None:
        # Reshape needs a static size, so a model for any size packs squares of pixels.
        x = ops.space_to_depth(x, STEM_STRIDE)
        return apply_relu6(apply_conv_norm(x, channels, "stem", 2), "stem")
    if width % STEM_STRIDE:
        raise UserError(f"crop: the mobile backbone needs a width divisible by {STEM_STRIDE}")
    packed_shape = height, width // STEM_STRIDE, STEM_STRIDE * input_channels
    x = layers.Reshape(packed_shape, name=ROWS_LAYER)(x)
    x = layers.Conv2D(channels, (8, 2), (STEM_STRIDE, 1), "same", use_bias=False, name="stem")(x)
    return apply_relu6(create_batch_norm("stem_norm")(x), "stem")


def _apply_residual_block(x: KerasTensor, separable: bool, name: str) -> KerasTensor:
    def apply_conv(x: KerasTensor, name: str) -> KerasTensor:
        if separable:
            x = layers.DepthwiseConv2D(3, padding="same", use_bias=False, name=f"{name}_depth")(x)
        return apply_conv_norm(x, x.shape[-1], name, kernel_size=1 if separable else 3)

    branch = apply_conv(apply_relu6(apply_conv(x, f"{name}a"), f"{name}a"), f"{name}b")
    return apply_relu6(layers.Add(name=f"{name}_add")([x, branch]), name)
