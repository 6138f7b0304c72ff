"""Layer combinations that several backbones and heads share."""

from keras import KerasTensor, layers

# A backbone's last (batch, rows, columns, channels) feature map at each resolution, finest first.
Pyramid = list[KerasTensor]

# Lower than Keras's default, so that the moving statistics converge within a short run.
BATCH_NORM_MOMENTUM = 0.9


def create_batch_norm(name: str) -> layers.Layer:
    # timm's ImageNet weights expect this epsilon.
    return layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, epsilon=1e-5, name=name)


def apply_conv_norm(
    x: KerasTensor, channels: int, name: str, kernel_size: int = 3, stride: int = 1
) -> KerasTensor:
    x = layers.Conv2D(channels, kernel_size, stride, "same", use_bias=False, name=name)(x)
    return create_batch_norm(f"{name}_norm")(x)


def apply_relu6(x: KerasTensor, name: str) -> KerasTensor:
    """Applies a ReLU that is capped at 6, which keeps int8's quantization steps small."""
    return layers.Activation("relu6", name=f"{name}_relu")(x)


def get_initializer(activation: str) -> str:
    return "lecun_normal" if activation == "selu" else "glorot_uniform"


def create_dropout(rate: float, activation: str, name: str) -> layers.Layer:
    """Creates a dropout layer; for SELU, the variant that preserves the mean and variance."""
    return (layers.AlphaDropout if activation == "selu" else layers.Dropout)(rate, name=name)
