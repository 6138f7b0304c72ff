"""ResNet and ResNeXt. Layers have timm's names, so that its weights load by name."""

from typing import NamedTuple

from keras import KerasTensor, layers

from kp_tf.models.blocks import Pyramid, create_batch_norm


class Variant(NamedTuple):
    hub_id: str
    depths: tuple[int, ...]
    width: int
    out_width: int
    groups: int = 1


VARIANTS = {
    "resnet18": Variant("timm/resnet18.a1_in1k", (2, 2, 2, 2), 64, 64),
    "resnet50": Variant("timm/resnet50.a1_in1k", (3, 4, 6, 3), 64, 256),
    "resnext50": Variant("timm/resnext50_32x4d.a1h_in1k", (3, 4, 6, 3), 128, 256, groups=32),
}


def apply_resnet(x: KerasTensor, variant: Variant) -> Pyramid:
    """Applies the four stages, whose strides are 4 to 32."""
    x = _apply_conv_norm(x, 64, kernel=7, stride=2, conv="conv1", norm="bn1")
    # Pooling before the ReLU gives the same values from a quarter of the work.
    x = layers.ZeroPadding2D(1, name="pool.pad")(x)
    x = layers.MaxPooling2D(3, 2, name="pool")(x)
    x = layers.ReLU(name="act1")(x)
    stages = []
    for stage, depth in enumerate(variant.depths):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            x = _apply_block(x, variant, 2**stage, stride, f"layer{stage + 1}.{index}")
        stages.append(x)
    return stages


def _apply_block(
    x: KerasTensor, variant: Variant, multiplier: int, stride: int, name: str
) -> KerasTensor:
    width, out_width = variant.width * multiplier, variant.out_width * multiplier
    if width == out_width:
        convolutions = [(width, 3, stride, 1), (width, 3, 1, 1)]
    else:
        convolutions = [(width, 1, 1, 1), (width, 3, stride, variant.groups), (out_width, 1, 1, 1)]

    shortcut = x
    if stride > 1 or x.shape[-1] != out_width:
        shortcut = _apply_conv_norm(
            x, out_width, 1, stride, conv=f"{name}.downsample.0", norm=f"{name}.downsample.1"
        )
    for step, shape in enumerate(convolutions, 1):
        x = _apply_conv_norm(x, *shape, conv=f"{name}.conv{step}", norm=f"{name}.bn{step}")
        if step == len(convolutions):
            x = layers.Add(name=f"{name}.add")([x, shortcut])
        x = layers.ReLU(name=f"{name}.act{step}")(x)
    return x


def _apply_conv_norm(
    x: KerasTensor, width: int, kernel: int, stride: int, groups: int = 1, *, conv: str, norm: str
) -> KerasTensor:
    # With a stride, "same" pads one side more than the other; the weights expect symmetric padding.
    if stride > 1 and kernel > 1:
        x = layers.ZeroPadding2D(kernel // 2, name=f"{conv}.pad")(x)
    padding = "valid" if stride > 1 else "same"
    x = layers.Conv2D(width, kernel, stride, padding, groups=groups, use_bias=False, name=conv)(x)
    return create_batch_norm(norm)(x)
