import numpy as np
import pytest
from PIL import Image

from kp_tf import Landmarker, Tracker
from kp_tf.config.metadata import BUNDLED_DIRECTORY
from kp_tf.geometry import Box
from kp_tf.images.grids import TILE_WIDTH, draw_keypoint_grid
from kp_tf.inference.predictor import LandmarkPredictor
from tests.inference.color_model import create_dotted_frame, write_color_model

FRAME, POSITIONS = create_dotted_frame(100)
BOX = Box(185, 80, 92, 88)


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_color_model(tmp_path_factory.mktemp("color") / "model.tflite")


@pytest.mark.parametrize("passes", [1, 2])
def test_predictor_passes_channels_in_rgb_order(model_file, passes):
    predictor = LandmarkPredictor.load(model_file, passes)
    rgb, bgr = predictor([FRAME, FRAME[..., ::-1].copy()], [BOX, BOX]).points
    np.testing.assert_allclose([rgb, bgr], [POSITIONS, POSITIONS[::-1]], atol=0.3)


@pytest.mark.parametrize(
    "detector", ["face_detector", BUNDLED_DIRECTORY / "face_detector.tflite", lambda rgb: [BOX]]
)
def test_landmarker_runs_rgb_model_with_any_detector(model_file, detector):
    face = Landmarker(model_file, detector, min_score=0.7)(FRAME)[0]
    np.testing.assert_allclose(face.points, POSITIONS, atol=0.3)
    assert face.confidence.tolist() == [1, 1]


def test_detector_and_verifier_ignore_color_mode_of_model(model_file):
    (color,), (gray,) = (Landmarker(model)(FRAME) for model in (model_file, "accurate"))
    assert color.score == gray.score


def test_rgb_model_accepts_grayscale_image(model_file):
    (face,) = Landmarker(model_file)(FRAME[..., 1], [BOX])
    np.testing.assert_allclose(face.points, [BOX.center] * 2, atol=0.1)


def test_large_image_is_decoded_in_color_only_for_rgb_model(model_file, tmp_path):
    image = Image.new("RGB", (3000, 3000), "gray")
    image.paste(Image.fromarray(FRAME))
    image.save(file := tmp_path / "large.jpg", quality=95, subsampling=0)
    assert Landmarker().load_image(file).shape == (3000, 3000)
    np.testing.assert_allclose(Landmarker(model_file)(file, [BOX])[0].points, POSITIONS, atol=0.3)


def test_tracker_follows_face_with_rgb_model(model_file):
    tracker = Tracker(model_file, smooth=False)
    for left in range(100, 145, 3):
        frame, positions = create_dotted_frame(left)
        (face,) = tracker(frame)
        assert face.id == 0
        np.testing.assert_allclose(face.points, positions, atol=0.3)


@pytest.mark.parametrize(
    ("value", "expected"), [([90], (90, 90, 90)), ([9, 50, 200], (9, 50, 200))]
)
def test_keypoint_grid_preserves_image_color(value, expected):
    images = np.broadcast_to(np.float32(value), (2, 32, 32, len(value)))
    grid = draw_keypoint_grid(images, np.full((2, 1, 2), 15.5))
    assert grid.getpixel((TILE_WIDTH + 5, 5)) == expected
    assert grid.getpixel((TILE_WIDTH * 3 // 2, TILE_WIDTH // 2)) == (0, 255, 0)
