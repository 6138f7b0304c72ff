"""float16 on several replicas, with a loss scale that grows so fast that it keeps overflowing."""

import functools
import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from kp_tf import optimizers
from kp_tf.data import Datasets
from tests.samples import load_tiny_config
from tests.training.test_resume import create_cluster_configs, start_training
from tests.training.test_trainer import create_model, fit

SETTINGS = ["train={epochs: 3, repeats: 12, batch_size: 8, precision: mixed_float16, loss: l1}"]
OVERFLOWING = """
import functools, sys
from kp_tf.cli import main
from kp_tf.optimizers import LossScaleOptimizer as Scaled
Scaled.__init__ = functools.partialmethod(Scaled.__init__, dynamic_growth_steps=2)
main(["train", *sys.argv[1:]])
"""


@pytest.mark.parametrize("overflowing_replica", [0, 1])
def test_two_replicas_skip_the_same_steps(monkeypatch, overflowing_replica):
    initialize = functools.partialmethod(
        optimizers.LossScaleOptimizer.__init__, dynamic_growth_steps=2
    )
    monkeypatch.setattr(optimizers.LossScaleOptimizer, "__init__", initialize)
    datasets = Datasets(load_tiny_config(*SETTINGS))
    model = create_model(datasets, replicas=2)
    images, keypoints = next(datasets.build_train(12).as_numpy_iterator())
    # A replica without labels has zero gradients, which never overflow.
    keypoints = np.where(
        np.arange(12)[:, None, None] // 6 == overflowing_replica, keypoints, np.nan
    )
    fit(model, tf.data.Dataset.from_tensors((images, keypoints)).repeat(60))
    assert 10 < model.optimizer.inner_optimizer.iterations.numpy() < 60
    assert model.optimizer.dynamic_scale.numpy() > 1000
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_two_workers_skip_the_same_steps(tmp_path):
    processes = [
        start_training(
            tmp_path / str(index), SETTINGS, ("-c", OVERFLOWING), TF_CONFIG=json.dumps(task)
        )
        for index, task in enumerate(create_cluster_configs())
    ]
    try:
        errors = [process.communicate(timeout=180)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors
    history = pd.read_csv(tmp_path / "0/history.csv")
    assert history["loss"].is_monotonic_decreasing
    # The rate falls to 0 over the steps that are taken, so skipped ones leave some of it.
    assert history["learning_rate"].iloc[-1] > 1e-4
    weights = keras.saving.load_model(tmp_path / "0/model.keras").get_weights()
    assert all(np.isfinite(weight).all() for weight in weights)
