from unittest.mock import Mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kp_tf.config.schema import Crop
from kp_tf.data.crops import load_crops
from kp_tf.formats.records import FaceRecord
from kp_tf.geometry import (
    Box,
    ShapeAligner,
    compute_crop_matrix,
    estimate_roll,
    fit_similarity,
    transform_points,
)
from kp_tf.images.cropping import crop_image
from kp_tf.images.loading import ImageFile
from kp_tf.inference.predictor import LandmarkPredictor
from kp_tf.layouts import Layout
from tests.samples import compute_centroid, create_metadata, create_noise, draw_dot, write_image

sides = st.integers(40, 90)
crops = st.builds(Crop, width=sides, height=sides, region=st.just("box"), margin=st.floats(0.2, 1))
boxes = st.builds(
    Box, st.floats(-20, 90), st.floats(-20, 90), st.floats(90, 130), st.floats(90, 130)
)


def test_frame_crop_maps_corners_to_corners():
    matrix = compute_crop_matrix(Crop(width=80, height=20), Box.from_frame(640, 480))
    corners = transform_points(matrix, np.array([[-0.5, -0.5], [639.5, 479.5]]))
    np.testing.assert_allclose(corners, [[-0.5, -0.5], [79.5, 19.5]])


def test_box_crop_preserves_aspect_ratio_and_adds_margin():
    crop = Crop(width=150, height=150, region="box", margin=0.25)
    corners = transform_points(
        compute_crop_matrix(crop, Box(10, 20, 50, 100)), np.array([[10, 20], [60, 120]])
    )
    np.testing.assert_allclose(corners, [[49.5, 24.5], [99.5, 124.5]])


def test_identity_crop_preserves_pixels():
    image, crop = create_noise(0), Crop(width=40, height=30)
    assert (
        crop_image(image, compute_crop_matrix(crop, Box.from_frame(40, 30)), crop) == image
    ).all()


@given(crops, boxes, st.floats(0.45, 0.6))
def test_crop_transforms_image_and_points_equally(crop, box, fraction):
    point = np.array([[box.left + fraction * box.width, box.top + fraction * box.height]])
    matrix = compute_crop_matrix(crop, box)
    image = crop_image(
        draw_dot(200, 200, *point[0], sigma=5).round().astype(np.uint8), matrix, crop
    )
    np.testing.assert_allclose(
        compute_centroid(image), transform_points(matrix, point)[0], atol=0.05
    )


def create_similarity(angle, scale, center):
    matrix = np.eye(3)
    matrix[:2, :2] = scale * np.array(
        [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    )
    matrix[:2, 2] = center - matrix[:2, :2] @ center
    return matrix


@given(crops, boxes, st.floats(-3.2, 3.2))
def test_rotated_crop_transforms_image_and_points_equally(crop, box, angle):
    point = np.array([[box.left + 0.55 * box.width, box.top + 0.45 * box.height]])
    matrix = create_similarity(
        angle, 1.1, np.array([crop.width, crop.height]) / 2
    ) @ compute_crop_matrix(crop, box)
    image = crop_image(
        draw_dot(200, 200, *point[0], sigma=6).round().astype(np.uint8), matrix, crop
    )
    np.testing.assert_allclose(
        compute_centroid(image), transform_points(matrix, point)[0], atol=0.05
    )


@given(st.floats(-3.2, 3.2), st.floats(0.55, 1.9), st.integers(0, 100))
def test_alignment_inverts_similarity_transform(angle, scale, seed):
    mean_shape = np.random.default_rng(seed).uniform(0, 100, (7, 2))
    points = transform_points(create_similarity(angle, scale, np.array([seed, 30])), mean_shape)
    inverses = ShapeAligner(mean_shape).compute_inverses(np.array([points, mean_shape]), [1, 1])
    np.testing.assert_allclose(transform_points(inverses, mean_shape), [points, mean_shape])


def test_alignment_clamps_scale_for_coincident_points():
    (inverse,) = ShapeAligner(np.eye(2)).compute_inverses(np.ones((1, 2, 2)), [1])
    assert np.linalg.det(inverse[:, :2]).round(6) == 1 / 4


@given(st.floats(-3.1, 3.1), st.floats(0.2, 5), st.integers(0, 100))
def test_fit_similarity_recovers_transform_and_ignores_nan(angle, scale, seed):
    source = np.random.default_rng(seed).uniform(0, 100, (7, 2))
    expected = create_similarity(angle, scale, np.array([seed, 30]))
    targets = np.stack([transform_points(expected, source), source])
    np.testing.assert_allclose(estimate_roll(targets[0], source), angle, atol=1e-9)
    targets[0, 2] = np.nan
    np.testing.assert_allclose(fit_similarity(source, targets), [expected, np.eye(3)], atol=1e-9)


@given(crops, boxes, st.integers(1, 20))
def test_training_and_prediction_crop_the_same_pixels(tmp_path_factory, crop, box, padding):
    file, layout = tmp_path_factory.mktemp("images") / "noise.png", Layout(("first", "second"))
    write_image(file, create_noise(0, 150, 150))
    corners = np.array([box[:2], np.add(box[:2], box[2:])])
    crops = load_crops([FaceRecord(ImageFile(file), corners, "", box=box)], crop, padding)
    training_input = crops.read_images(np.arange(1))[:, padding:-padding, padding:-padding]

    network = Mock(return_value={"points": crops.points, "confidence": np.ones((1, 2))})
    predictor = LandmarkPredictor(network, create_metadata(layout, crop, corners))
    points = predictor([ImageFile(file).decode()], [box]).points
    (prediction_input,) = network.call_args.args
    np.testing.assert_allclose(prediction_input, training_input, atol=1)
    np.testing.assert_allclose(points[0], corners, atol=1e-3)
