import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from kp_tf import Landmarker, Pose, UserError, draw
from kp_tf.layouts import IBUG, KAGGLE, SYNTHETIC
from kp_tf.layouts.conversion import LayoutConverter
from tests.samples import EYES, PORTRAIT, get_eye_centers, load_portrait

landmarker = Landmarker()
(FACE,) = landmarker(load_portrait())


def test_getitem_returns_named_regions_and_points():
    assert FACE["right_eye"].mean(axis=0) == pytest.approx(EYES[0], abs=4)
    assert FACE["left_eye"].mean(axis=0) == pytest.approx(EYES[1], abs=4)
    sizes = [len(FACE[name]) for name in ("jaw", "nose", "mouth", "lips", "inner_lips")]
    assert sizes == [17, 9, 20, 12, 8]
    np.testing.assert_array_equal(FACE["nose_tip"], FACE.points[30])
    with pytest.raises(UserError, match="did you mean 'left_eye'"):
        FACE["lefteye"]


def test_available_parts_depend_on_layout():
    face = replace(FACE, points=LayoutConverter(IBUG, KAGGLE)(FACE.points), layout=KAGGLE)
    np.testing.assert_allclose(face["left_eye_outer_corner"], FACE.points[45])
    assert (len(face["left_eye"]), len(face["left_brow"])) == (3, 2)
    for measure in ("pose", "eye_openness", "mouth_openness"):
        assert (FACE.has(measure), face.has(measure)) == (True, False)
        with pytest.raises(UserError, match="model"):
            getattr(face, measure)


def test_openness_is_height_over_width():
    points = FACE.points.copy()
    points[36:48] = np.tile([[0, 0], [3, -1], [7, -1], [10, 0], [7, 2], [3, 2]], (2, 1))
    points[60:68] = [[0, 0], [2, -3], [5, -3], [8, -3], [10, 0], [8, 3], [5, 3], [2, 3]]
    face = replace(FACE, points=points)
    assert (face.eye_openness, face.mouth_openness) == pytest.approx((0.3, 0.6))


@pytest.mark.parametrize("degrees", [30, 100, -170])
def test_rotating_points_changes_only_roll(degrees):
    rotated = FACE.points @ [1, 1j] * 3 * np.exp(1j * np.radians(degrees)) + 50
    yaw, pitch, roll = FACE.pose
    assert max(map(abs, FACE.pose)) < 12
    pose = replace(FACE, points=np.c_[rotated.real, rotated.imag]).pose
    assert pose == pytest.approx((yaw, pitch, (roll + degrees + 180) % 360 - 180), abs=1e-3)


@pytest.mark.parametrize(("shift", "angle"), [((-15, 0), "yaw"), ((0, -15), "pitch")])
def test_moving_nose_left_or_up_increases_yaw_or_pitch(shift, angle):
    points = FACE.points.copy()
    points[17:] += shift
    points[29:36] += np.divide(shift, 2)
    assert getattr(replace(FACE, points=points).pose, angle) > getattr(FACE.pose, angle) + 5


def test_pose_axes_follow_angle_conventions():
    np.testing.assert_allclose(Pose(90, 0, 0).axes()[2], [-1, 0, 0], atol=1e-9)
    np.testing.assert_allclose(Pose(0, 90, 0).axes()[2], [0, -1, 0], atol=1e-9)
    np.testing.assert_allclose(Pose(0, 0, 90).axes()[0], [0, 1, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("template", "size", "eyes"),
    [
        ("arcface", 224, [[76.6, 103.4], [147.1, 103]]),
        ("ffhq", 256, [[96, 121], [159, 121]]),
        ("arcface", 256, [[92.6, 103.4], [163.1, 103]]),
    ],
)
def test_aligned_crop_matches_template_eye_positions(template, size, eyes):
    image = Image.fromarray(load_portrait()).rotate(25, Image.Resampling.BILINEAR)
    crop = landmarker(image)[0].aligned(image, size, template)
    assert (crop.shape, crop.dtype) == ((size, size, 3), np.uint8)
    assert crop[size // 2, size // 2, 0] > crop[size // 2, size // 2, 2] + 20
    np.testing.assert_allclose(get_eye_centers(landmarker(crop)[0].points), eyes, atol=4)


def test_alignment_requires_only_five_named_points():
    anchors = np.r_[get_eye_centers(FACE.points), FACE.points[[30, 48, 54]]]
    crop = replace(FACE, points=anchors, layout=SYNTHETIC).aligned(load_portrait())
    np.testing.assert_allclose(crop, FACE.aligned(load_portrait()), atol=1)
    with pytest.raises(UserError, match="needs its nose"):
        replace(FACE, points=anchors[:2], layout=SYNTHETIC.select([0, 1])).aligned(load_portrait())


@pytest.mark.parametrize("template", ["arcface", "ffhq"])
@pytest.mark.parametrize("order", [[1, 0, 2, 4, 3], [1, 0, 2, 3, 4], [0, 1, 2, 4, 3]])
@pytest.mark.parametrize("sign", [1, -1])
def test_alignment_ignores_swapped_side_names(template, order, sign):
    anchors = sign * np.r_[get_eye_centers(FACE.points), FACE.points[[30, 48, 54]]]
    expected, actual = (
        replace(FACE, points=points, layout=SYNTHETIC).get_alignment_matrix(template=template)
        for points in (anchors, anchors[order])
    )
    np.testing.assert_allclose(actual, expected)


def test_alignment_keeps_size_of_points_unlike_template():
    anchors = np.array([[-1.0, 0], [1, 0], [100, 0], [-1, 4], [1, 4]])
    matrix = replace(FACE, points=anchors, layout=SYNTHETIC).get_alignment_matrix()
    assert np.ptp(anchors @ matrix[:, :2].T, axis=0).max() > 40


def test_aligned_crop_is_black_outside_image():
    white = np.full((600, 264, 3), 255, np.uint8)
    crop = FACE.aligned(white)
    assert (crop[:, :45].min(), crop[:, 67:].max()) == (255, 0)


def test_wink_closes_one_eye():
    points = FACE.points.copy()
    points[36:48] = np.tile([[0, 0], [3, -1], [7, -1], [10, 0], [7, 2], [3, 2]], (2, 1))
    points[42:48, 1] /= 10
    face = replace(FACE, points=points)
    assert (face.right_eye_openness, face.left_eye_openness) == pytest.approx((0.3, 0.03))
    left_only = replace(FACE, points=points[42:48], layout=IBUG.select(range(42, 48)))
    assert (left_only.has("left_eye_openness"), left_only.has("right_eye_openness")) == (
        True,
        False,
    )
    with pytest.raises(UserError, match="no right eyelid"):
        left_only.right_eye_openness  # noqa: B018


def test_rotation_matrix_maps_head_axes_to_image_axes():
    np.testing.assert_allclose(Pose(0, 0, 0).rotation_matrix, np.eye(3))
    np.testing.assert_allclose(Pose(90, 0, 0).rotation_matrix @ [0, 0, 1], [-1, 0, 0], atol=1e-9)
    assert np.linalg.det(Pose(20, -35, 110).rotation_matrix) == pytest.approx(1)


def test_alignment_matrix_reproduces_aligned_crop():
    warped = cv2.warpAffine(load_portrait(), FACE.get_alignment_matrix(224), (224, 224))
    assert np.abs(warped.astype(int) - FACE.aligned(load_portrait(), 224)).mean() < 1


def test_to_dict_has_rounded_json_values():
    face = replace(FACE, pupils=EYES + 0.12345, visibility=np.arange(68) / 100)
    record = face.to_dict()
    assert json.loads(json.dumps(record)) == record
    assert list(record) == [
        *("face", "box", "score", "points", "confidence", "pose", "eye_openness", "mouth_openness"),
        *("left_eye_openness", "right_eye_openness", "pupils", "visibility"),
    ]
    assert record["pupils"] == [[222.123, 191.123], [306.123, 187.123]]
    subset = face.to_dict([30, 8])
    assert (subset["names"], subset["visibility"]) == (["ibug30_nose", "ibug8_jaw"], [0.3, 0.08])
    assert (subset["points"][1], subset["pose"]) == (record["points"][8], record["pose"])
    assert "pupils" not in replace(face, pupils=None).to_dict()


def test_encoded_bytes_are_decoded_as_the_file():
    content = PORTRAIT.read_bytes()
    for source in (content, bytearray(content), memoryview(content)):
        np.testing.assert_array_equal(landmarker(source)[0].points, FACE.points)
    with pytest.raises(UserError, match="<bytes>: can't read this image"):
        landmarker(b"not an image")


def test_draw_marks_points_without_modifying_input():
    image = load_portrait().copy()
    drawing = draw(image, [FACE])
    assert drawing.getpixel(tuple(FACE["chin"].round().tolist())) == (0, 255, 102)
    np.testing.assert_array_equal(image, load_portrait())
