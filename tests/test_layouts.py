import numpy as np
import pytest

from kp_tf.errors import UserError
from kp_tf.formats import read_faces
from kp_tf.formats.kaggle import BOTH_CONVENTIONS, with_both_conventions
from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.layouts import IBUG, IBUG_PUPILS, IMM, KAGGLE, SYNTHETIC, WFLW, Layout
from kp_tf.layouts.conversion import LayoutConverter


@pytest.mark.parametrize("layout", [IBUG, IBUG_PUPILS, IMM, KAGGLE, SYNTHETIC, WFLW])
def test_mirror_pairs_are_an_involution(layout):
    assert [layout.mirror_pairs[index] for index in layout.mirror_pairs] == list(
        range(len(layout.points))
    )


@pytest.mark.parametrize("name", ["imm", "300w", "kaggle"])
def test_mirror_pairs_and_eye_corners_match_real_labels(name, real_data, real_kaggle):
    face_set = read_faces(real_kaggle if name == "kaggle" else real_data / name)
    points = np.stack([face.points for face in face_set.filter_labeled("train").faces])
    points = points[~np.isnan(points).any(axis=(1, 2))]
    mean = (points - points.mean(axis=1, keepdims=True)).mean(axis=0)
    nearest = np.linalg.norm(mean[:, None] - mean * [-1, 1], axis=2).argmin(axis=1)
    assert tuple(nearest) == face_set.layout.mirror_pairs

    eyes = [i for i, name in enumerate(face_set.layout.points) if "eye" in name.split("_")]
    eyes.sort(key=lambda index: mean[index, 0])
    assert face_set.layout.eye_corners == (eyes[0], eyes[-1])


def test_select_keeps_only_complete_pairs():
    assert IMM.select([52]).mirror_pairs == (0,)
    assert IBUG.select([45, 30, 36]).mirror_pairs == (2, 1, 0)
    assert IBUG.select([45, 30, 36]).eye_corners == (2, 0)
    assert IBUG.select([45, 30]).mirror_pairs is None
    with pytest.raises(UserError, match="0 to 67"):
        IBUG.select([68])


@pytest.mark.parametrize(
    ("labeled", "slots"),
    [([0, 1, 10, 14], [15, 16, 17, 18]), ([1, 10], [16, 17]), ([0, 1, 10, 11], [0, 1, 10, 11])],
)
def test_kaggle_convention_is_inferred_from_labeled_points(labeled, slots):
    points = np.full((15, 2), np.nan)
    points[labeled] = np.arange(2 * len(labeled)).reshape(-1, 2)
    (face,) = with_both_conventions(FaceSet([FaceRecord(None, points, "")], KAGGLE)).faces
    assert np.flatnonzero(~np.isnan(face.points[:, 0])).tolist() == slots
    np.testing.assert_array_equal(face.points[slots], points[labeled])


def test_alternate_keypoints_mirror_to_alternate_keypoints():
    names = [name.removesuffix("_sparse") for name in BOTH_CONVENTIONS.points]
    for index, partner in enumerate(BOTH_CONVENTIONS.mirror_pairs[15:], 15):
        assert partner >= 15
        assert names[partner] == names[KAGGLE.mirror_pairs[names.index(names[index])]]
    with pytest.raises(UserError, match="Kaggle"):
        with_both_conventions(FaceSet([], IBUG))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [(WFLW, [96, 97]), (Layout(("left_pupil", "right_pupil")), [1, 0]), (KAGGLE, [np.nan] * 2)],
)
def test_pupils_convert_only_from_pupils(layout, expected):
    points = np.arange(len(layout.points), dtype=float)[:, None].repeat(2, axis=1)
    np.testing.assert_equal(LayoutConverter(layout, IBUG_PUPILS)(points)[68:, 0], expected)


def test_interpolated_point_is_occluded_if_any_source_is():
    visibility = np.ones(98)
    visibility[[2, 61]], visibility[4] = 0, np.nan
    face = FaceRecord(None, np.ones((98, 2)), "", visibility=visibility)
    (converted,) = FaceSet([face], WFLW).with_layout(IBUG).faces
    assert np.flatnonzero(converted.visibility == 0).tolist() == [1, 37, 38]
    assert np.flatnonzero(np.isnan(converted.visibility)).tolist() == [2]
