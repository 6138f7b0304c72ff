"""What `keras.ops` does not cover: replicas and partial XLA compilation on TensorFlow.

On any other Keras backend there is one replica, and the backend compiles the whole step.
"""

from collections.abc import Callable
from typing import Any

import keras

Tensor = Any

IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
if IS_TENSORFLOW:
    import tensorflow as tf


def get_replica() -> tuple[Tensor, int]:
    """Returns the index of the current replica and the number of replicas."""
    context = tf.distribute.get_replica_context() if IS_TENSORFLOW else None
    if context is None or context.num_replicas_in_sync == 1:
        return 0, 1
    return context.replica_id_in_sync_group, context.num_replicas_in_sync


def sum_over_replicas(value: Tensor) -> Tensor:
    """Returns the sum of `value` over all replicas, without a gradient."""
    value = keras.ops.stop_gradient(value)
    if get_replica()[1] == 1:
        return value
    return tf.distribute.get_replica_context().all_reduce("SUM", value)


def is_multi_worker(strategy: Any) -> bool:
    return IS_TENSORFLOW and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def fuse_with_xla(function: Callable) -> Callable:
    """Compiles `function` with XLA inside TensorFlow graphs, even if the enclosing graph is not.

    On a CPU, XLA speeds up elementwise code but slows down convolutions, so it is applied in parts.
    """
    if not IS_TENSORFLOW:
        return function
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return lambda *args: (function if tf.executing_eagerly() else compiled)(*args)
