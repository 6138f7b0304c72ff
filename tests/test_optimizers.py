import keras
import numpy as np
import pytest
import tensorflow as tf

from kp_tf.optimizers import FusedAdamW, Muon, WarmupSchedule


def test_fused_adam_matches_keras_adam():
    results = []
    for optimizer_type in (keras.optimizers.Adam, FusedAdamW):
        weight, optimizer = keras.Variable([1.0, -2.0, 0.5]), optimizer_type(0.1, weight_decay=0.05)
        for _ in range(5):
            optimizer.apply([tf.sin(weight)], [weight])
        results.append(weight.numpy())
    np.testing.assert_allclose(*results, atol=1e-5)


def test_muon_update_is_nearly_orthogonal():
    gradient = np.random.default_rng(0).normal(size=(144, 16)) * np.geomspace(1, 30, 16)
    kernel = keras.Variable(np.zeros((3, 3, 16, 16), np.float32))
    Muon(0.1).apply([tf.constant(gradient.reshape(kernel.shape), tf.float32)], [kernel])
    step = kernel.numpy().reshape(144, 16)
    spectrum = np.linalg.svd(step, compute_uv=False)
    assert spectrum.max() < 2 * spectrum.min()
    assert step.std() == pytest.approx(0.2 * 0.1, rel=0.25)
    assert (step * gradient).sum(axis=0).max() < 0


@pytest.mark.parametrize(
    ("name", "late"), [("linear", [0.75, 0]), ("cosine", [0.8536, 0]), ("constant", [1, 1])]
)
def test_schedule_warms_up_and_decays(name, late):
    schedule = WarmupSchedule(1, 100, 0.2, name)
    rates = [float(schedule(step)) for step in (0, 20, 40, 100)]
    assert rates == pytest.approx([1 / 21, 1, *late], abs=1e-4)
