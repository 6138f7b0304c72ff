import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kp_tf.models.acceleration import accelerate
from tests.samples import build_network, load_tiny_config


@pytest.mark.parametrize(
    ("channels", "make_layer"),
    [
        (4, lambda: layers.BatchNormalization(momentum=0.5)),
        (16, lambda: layers.BatchNormalization(momentum=0.5)),
        (128, lambda: layers.Conv2D(128, 3, padding="same", groups=32)),
        (32, lambda: layers.Conv2D(64, 3, strides=2, groups=4)),
    ],
)
def test_fused_layer_matches_values_gradients_and_statistics(channels, make_layer):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((15, 13, channels))
    builtin = keras.Model(inputs, make_layer()(inputs))
    builtin.set_weights([weight + 0.1 * np.cos(weight) for weight in builtin.get_weights()])
    fast = accelerate(builtin)
    assert type(fast.layers[1]) is not type(builtin.layers[1])

    x = tf.random.normal((8, 15, 13, channels), mean=1, stddev=2)
    results = []
    for model in (builtin, fast):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = model(x, training=True)
            loss = tf.reduce_sum(tf.sin(outputs))
        gradients = tape.gradient(loss, [x, *model.trainable_weights])
        results.append([outputs, *gradients, *model.get_weights(), model(x)])
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("head", ["dense", "heatmap", "spatial"])
@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_coordinates_stay_float32(head, half):
    config = load_tiny_config(f"model.head.type={head}")
    fast = accelerate(build_network(config), f"mixed_{half}")
    assert fast.get_layer("conv1").compute_dtype == half
    assert {output.dtype for output in fast.outputs} == {"float32"}
