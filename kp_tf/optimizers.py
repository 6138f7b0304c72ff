"""Optimizers and the learning rate schedule that configs use.

Example:
    ```python
    schedule = kp_tf.optimizers.WarmupSchedule(2e-3, total_steps=1000, warmup_fraction=0.03)
    optimizer = kp_tf.optimizers.Muon(schedule, weight_decay=0.1)
    ```
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import keras
from keras import ops

from kp_tf.backend import IS_TENSORFLOW, Tensor, get_replica, sum_over_replicas

if IS_TENSORFLOW:
    import tensorflow as tf

__all__ = ["FusedAdamW", "LossScaleOptimizer", "Muon", "WarmupSchedule"]

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7
MUON_MOMENTUM, MUON_MIN_CHANNELS = 0.95, 16
# Jordan et al. (2024): five iterations of this polynomial bring every singular value close to 1.
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.775, 2.0315), 5
# The typical root mean square of Adam's update. Muon matches it, so one learning rate serves both.
ADAM_UPDATE_RMS = 0.2

register = keras.saving.register_keras_serializable("kp_tf")


@register
class FusedAdamW(keras.Optimizer):
    """Keras's default Adam, as one TensorFlow op for each weight, which is faster without XLA.

    Args:
        learning_rate: A float or a schedule.
        weight_decay: Decoupled weight decay. Biases and normalization weights are excluded.
    """

    def __init__(
        self, learning_rate: Any = 1e-3, weight_decay: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, weight_decay or None, **kwargs)
        self.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.moments = self.add_optimizer_variables(variables, ["momentum", "velocity"])

    def get_moments(self, variable: Tensor) -> list[keras.Variable]:
        """Returns the first and second moment of `variable`."""
        # Keras has no public way to look up an optimizer's state for a variable.
        return [moments[self._get_variable_index(variable)] for moments in self.moments]

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        momentum, velocity = self.get_moments(variable)
        step = ops.cast(self.iterations + 1, "float32")
        powers = ops.power(BETA_1, step), ops.power(BETA_2, step)
        if IS_TENSORFLOW:
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=momentum.handle,
                v=velocity.handle,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=learning_rate,
                beta1=BETA_1,
                beta2=BETA_2,
                epsilon=EPSILON,
                grad=gradient,
            )
            return
        self.assign_add(momentum, (1 - BETA_1) * (gradient - momentum))
        self.assign_add(velocity, (1 - BETA_2) * (ops.square(gradient) - velocity))
        step_size = learning_rate * ops.sqrt(1 - powers[1]) / (1 - powers[0])
        self.assign_sub(variable, step_size * momentum / (ops.sqrt(velocity) + EPSILON))


@register
class Muon(FusedAdamW):
    """Updates convolution kernels along their orthogonalized momentum, and other weights by Adam.

    `keras.optimizers.Muon` leaves convolutions to Adam. The cost is cubic in the channel count.

    Args:
        learning_rate: A float or a schedule, on the same scale as Adam's.
        weight_decay: Decoupled weight decay. Biases and normalization weights are excluded.
        matrix_dtype: The dtype of the orthogonalization, "float32" or "bfloat16".
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        weight_decay: float | None = None,
        matrix_dtype: str = "float32",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, **kwargs)
        self.matrix_dtype = matrix_dtype

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if len(variable.shape) != 4 or min(variable.shape[2:]) < MUON_MIN_CHANNELS:
            return super().update_step(gradient, variable, learning_rate)
        momentum = self.get_moments(variable)[0]
        new_momentum = MUON_MOMENTUM * momentum + gradient
        self.assign(momentum, new_momentum)
        matrix = ops.reshape(gradient + MUON_MOMENTUM * new_momentum, (-1, variable.shape[-1]))
        step_size = learning_rate * ADAM_UPDATE_RMS * math.sqrt(max(matrix.shape))
        update = ops.reshape(self._orthogonalize(matrix), variable.shape)
        self.assign_sub(variable, step_size * update)

    def _orthogonalize(self, matrix: Tensor) -> Tensor:
        norm = ops.sqrt(ops.maximum(ops.sum(ops.square(matrix)), 1e-24))
        x, (a, b, c) = ops.cast(matrix / norm, self.matrix_dtype), NEWTON_SCHULZ_COEFFICIENTS
        for _ in range(NEWTON_SCHULZ_ITERATIONS):
            gram = ops.einsum("ki,kj->ij", x, x)
            x @= a * ops.eye(x.shape[1], dtype=self.matrix_dtype) + b * gram + c * gram @ gram
        return ops.cast(x, "float32")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"matrix_dtype": self.matrix_dtype}


@register
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's loss scaling for float16, but all replicas skip a step if any of them overflows.

    Keras checks only the first replica, so another's overflow would reach the weights, or workers
    would disagree and deadlock. `KeypointModel.compile` applies this wrapper when it is needed.
    """

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        if get_replica()[1] > 1:
            overflow_count = sum_over_replicas(ops.cast(~self.check_finite(grads), "float32"))
            index = next(index for index, gradient in enumerate(grads) if gradient is not None)
            grads = list(grads)
            grads[index] += ops.where(overflow_count > 0, math.nan, 0.0)
        super().apply(grads, trainable_variables)


@register
class WarmupSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up, followed by a decay to zero.

    Args:
        learning_rate: The peak learning rate.
        total_steps: The number of steps, including the warm-up.
        warmup_fraction: The fraction of the steps over which the rate rises.
        decay: "linear", "cosine" or "constant".
    """

    def __init__(
        self,
        learning_rate: float,
        total_steps: int,
        warmup_fraction: float = 0.03,
        decay: Literal["linear", "cosine", "constant"] = "linear",
    ) -> None:
        self.learning_rate, self.total_steps = learning_rate, total_steps
        self.warmup_fraction, self.decay = warmup_fraction, decay

    def __call__(self, step: Tensor) -> Tensor:
        step, warmup_steps = ops.cast(step, "float32"), self.warmup_fraction * self.total_steps
        progress = ops.clip((step - warmup_steps) / (self.total_steps - warmup_steps), 0, 1)
        factor = {
            "linear": 1 - progress,
            "cosine": (1 + ops.cos(math.pi * progress)) / 2,
            "constant": 1.0,
        }[self.decay]
        return self.learning_rate * ops.minimum((step + 1) / (warmup_steps + 1), 1) * factor

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))
