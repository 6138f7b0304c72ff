"""TensorFlow replacements for built-in layers, with the same weights and results."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers

# Narrower blocks multiply fewer zeros; wider ones spend less time on slicing.
BLOCK_WIDTH = 64

# The outputs, the batch's mean and its variance.
Normalized = tuple[tf.Tensor, tf.Tensor, tf.Tensor]

register = keras.saving.register_keras_serializable("kp_tf")


@register
class FusedBatchNorm(layers.BatchNormalization):
    """Batch normalization of feature maps as one TensorFlow op, where Keras's takes a dozen."""

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: None = None) -> tf.Tensor:
        if not (training and self.trainable):
            return self.normalize_by_moving_statistics(inputs)
        outputs, mean, variance = self.normalize_by_batch(inputs, self.gamma.value, self.beta.value)
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            updated = moving.value * self.momentum + value * (1 - self.momentum)
            # A step that overflows float16 is skipped, so it must not change the statistics either.
            moving.assign(tf.where(tf.math.is_finite(updated), updated, moving.value))
        return outputs

    def normalize_by_batch(
        self, inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor
    ) -> Normalized:
        return tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta, epsilon=self.epsilon)

    def normalize_by_moving_statistics(self, inputs: tf.Tensor) -> tf.Tensor:
        weights = (w.value for w in (self.gamma, self.beta, self.moving_mean, self.moving_variance))
        outputs, _, _ = tf.compat.v1.nn.fused_batch_norm(
            inputs, *weights, self.epsilon, is_training=False
        )
        return outputs


@register
class NarrowBatchNorm(FusedBatchNorm):
    """Batch normalization through XLA, for channel counts on which the CPU's fused op is slow."""

    def normalize_by_batch(
        self, inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor
    ) -> Normalized:
        return _normalize_rows(inputs, *map(tf.identity, (gamma, beta)), self.epsilon)

    def normalize_by_moving_statistics(self, inputs: tf.Tensor) -> tf.Tensor:
        return layers.BatchNormalization.call(self, inputs)


@tf.function(jit_compile=True)
def _normalize_rows(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> Normalized:
    """Operates on entire image rows, which are long enough to vectorize."""
    width, channels = inputs.shape[2:]
    rows = tf.cast(tf.reshape(inputs, (-1, width * channels)), tf.float32)

    def compute_channel_mean(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.reshape(tf.reduce_mean(values, 0), (width, channels)), 0)

    mean = compute_channel_mean(rows)
    centered = rows - tf.tile(mean, [width])
    variance = compute_channel_mean(tf.square(centered))
    scale = gamma * tf.math.rsqrt(variance + epsilon)
    outputs = centered * tf.tile(scale, [width]) + tf.tile(beta, [width])
    return tf.reshape(tf.cast(outputs, inputs.dtype), tf.shape(inputs)), mean, variance


@register
class BlockDiagonalConv(layers.Conv2D):
    """A grouped convolution as a few dense ones, which a CPU runs many times faster."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        block_count = math.gcd(self.groups, max(1, self.filters // BLOCK_WIDTH))
        groups = self.groups // block_count
        diagonal = np.kron(np.eye(groups), np.ones((kernel.shape[2], self.filters // self.groups)))
        blocks = zip(
            tf.split(inputs, block_count, 3), tf.split(kernel, block_count, 3), strict=True
        )
        outputs = [
            tf.nn.conv2d(
                block_inputs,
                tf.concat([block_kernel] * groups, axis=2) * tf.constant(diagonal, inputs.dtype),
                self.strides,
                self.padding.upper(),
            )
            for block_inputs, block_kernel in blocks
        ]
        return tf.concat(outputs, axis=3)
