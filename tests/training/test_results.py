from dataclasses import replace

import numpy as np

from kp_tf.data.preparation import prepare_data
from kp_tf.geometry import transform_points
from kp_tf.inference.predictor import LandmarkPredictor
from kp_tf.training.results import measure_asymmetry
from tests.samples import load_tiny_config


def test_asymmetry_measures_only_horizontal_bias(spatial_run):
    predictor = LandmarkPredictor.load(spatial_run)
    train = prepare_data(load_tiny_config("data.path=synthetic:60")).train
    moved = transform_points(np.linalg.inv(train.matrices), train.points + np.array([1.5, 3]))
    faces = [replace(face, points=points) for face, points in zip(train.faces, moved, strict=True)]
    change = measure_asymmetry(predictor, replace(train, faces=faces)) - measure_asymmetry(
        predictor, train
    )
    np.testing.assert_allclose(change, [[1.5, 0]] * len(change), atol=0.01)


def test_run_stores_antisymmetric_offsets(spatial_run):
    predictor = LandmarkPredictor.load(spatial_run)
    assert predictor.offsets.any()
    np.testing.assert_allclose(
        predictor.offsets[predictor.mirror_indices] * [1, -1], predictor.offsets
    )
