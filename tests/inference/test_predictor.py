from dataclasses import replace

import numpy as np
import pytest

from kp_tf.config.schema import Crop, Predict
from kp_tf.errors import UserError
from kp_tf.geometry import Box
from kp_tf.inference.predictor import LandmarkPredictor
from kp_tf.layouts import Layout
from tests.samples import compute_centroid, create_metadata, draw_dot

CROP = Crop(width=64, height=64, region="box", margin=0.5)
EYES = Layout(("right", "left"), mirror_pairs=(1, 0))
MEAN_SHAPE = np.array([[17.5, 31.5], [45.5, 31.5]])
Y_TRUE = np.array([[70.3, 80.1], [125.6, 108.9]])
IMAGE = sum(draw_dot(200, 200, *point, sigma=3) for point in Y_TRUE).round().astype(np.uint8)


class CentroidNetwork:
    """Returns the centroid of each half of a crop, shifted right by `bias`. Records its outputs."""

    def __init__(self, bias=0):
        self.bias, self.outputs = bias, []

    def __call__(self, crops):
        left = np.arange(64) < 32
        points = [
            [compute_centroid(crop[..., 0] * half) for half in (left, ~left)] for crop in crops
        ]
        self.outputs.append(np.add(points, [self.bias, 0]))
        return {"points": self.outputs[-1], "confidence": np.tile([0.2, 0.6], (len(crops), 1))}


def predict_points(network, **settings):
    metadata = create_metadata(EYES, CROP, MEAN_SHAPE)
    predictor = LandmarkPredictor(
        network, metadata.model_copy(update={"predict": Predict(**settings)})
    )
    return predictor([IMAGE], [Box(60, 50, 80, 80)])


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("passes", [1, 2])
def test_points_are_returned_in_image_pixels(passes, mirror):
    network = CentroidNetwork()
    result = predict_points(network, passes=passes, mirror=mirror)
    np.testing.assert_allclose(result.points[0], Y_TRUE, atol=0.1)
    assert len(network.outputs) == passes + mirror


def test_second_pass_crop_is_aligned_to_mean_shape():
    network = CentroidNetwork()
    result = predict_points(network, passes=2, zooms=[1, 1.5])
    first, unscaled, scaled = (output[0] for output in network.outputs)
    assert np.abs(first - MEAN_SHAPE).max() > 3
    np.testing.assert_allclose(
        [unscaled, scaled], [MEAN_SHAPE, [[10.5, 31.5], [52.5, 31.5]]], atol=0.1
    )
    np.testing.assert_allclose(result.points[0], Y_TRUE, atol=0.1)


def test_blend_combines_first_pass_with_flipped_second_pass():
    network = CentroidNetwork()
    result = predict_points(network, passes=2, blend=0.25)
    assert len(network.outputs) == 2
    np.testing.assert_allclose(result.points[0], Y_TRUE, atol=0.1)
    np.testing.assert_allclose(result.confidence, [[0.5, 0.3]])


def test_mirror_averaging_cancels_horizontal_bias():
    assert np.abs(predict_points(CentroidNetwork(bias=2)).points[0] - Y_TRUE).max() > 4
    result = predict_points(CentroidNetwork(bias=2), mirror=True)
    np.testing.assert_allclose(result.points[0], Y_TRUE, atol=0.1)
    np.testing.assert_allclose(result.confidence, [[0.4, 0.4]])


@pytest.mark.parametrize("mirror", [False, True])
def test_offsets_are_independent_of_mirror_averaging(mirror):
    offsets = [(1, 0.5), (-0.25, 2)]
    metadata = create_metadata(EYES, CROP, MEAN_SHAPE).model_copy(update={"offsets": offsets})
    result = LandmarkPredictor(CentroidNetwork(), metadata, mirror=mirror)(
        [IMAGE], [Box(60, 50, 80, 80)]
    )
    np.testing.assert_allclose(result.points[0], Y_TRUE + np.multiply(offsets, 160 / 64), atol=0.1)


def test_options_unsupported_by_layout_are_rejected():
    with pytest.raises(UserError, match="no mirror pairs"):
        LandmarkPredictor(
            CentroidNetwork(),
            create_metadata(replace(EYES, mirror_pairs=None), CROP, MEAN_SHAPE),
            mirror=True,
        )
    with pytest.raises(UserError, match="two points"):
        LandmarkPredictor(
            CentroidNetwork(), create_metadata(EYES.select([0]), CROP, MEAN_SHAPE[:1]), passes=2
        )
