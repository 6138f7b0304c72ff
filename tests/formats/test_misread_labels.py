"""Labels in another convention give the right faces, or one error with the correcting setting."""

import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats import read_faces
from kp_tf.formats.conventions import check_conventions
from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.layouts import SYNTHETIC
from tests.formats.label_files import (
    COLUMNS,
    FACE,
    FACES,
    SIZE,
    read_points,
    read_suggested_options,
    write_blank_image,
    write_labelme,
    write_points,
    write_rows,
    write_table,
    write_text,
)

MIXED = np.where(np.arange(6)[:, None, None] % 3, FACES, (FACES + 0.5) / SIZE)


@pytest.mark.parametrize(
    ("values", "columns", "message"),
    [
        (FACES * [1, -1] + [0, SIZE[1] - 1], COLUMNS, "count y upward"),
        (FACES[..., ::-1], COLUMNS, "y before x"),
        (FACES.swapaxes(1, 2), range(10), "all x values"),
        (MIXED, COLUMNS, "2 of 6 faces .* line 2, line 5"),
    ],
)
def test_suggested_setting_restores_the_points(values, columns, message, tmp_path):
    options = read_suggested_options(write_table(tmp_path, values, columns), message)
    np.testing.assert_allclose(read_points(tmp_path, **options), FACES)


@pytest.mark.parametrize(
    "names",
    [
        ["left_eye", "right_eye", "nose", "mouth_left", "mouth_right"],
        ["eye_l", "eye_r", "nose", "l_lip", "r_lip"],
        ["left_ear", "right_ear"],
    ],
)
def test_image_side_names_are_rejected_and_corrected(names, tmp_path):
    columns = [f"{name}_{axis}" for name in names for axis in "xy"]
    write_table(tmp_path, FACES[:, : len(names)], columns)
    options = read_suggested_options(tmp_path, f"'{names[0]}' is on the subject's right")
    face_set = read_faces(tmp_path, LabelOptions(**options))
    assert face_set.layout.points[:2] == (names[1], names[0])
    np.testing.assert_allclose(face_set.faces[0].points, FACES[0, : len(names)])


@given(st.floats(-np.pi, np.pi), st.floats(0.1, 1))
def test_rotated_and_foreshortened_faces_pass_but_their_mirror_images_do_not(angle, width):
    def check(rotation, x_scale):
        points = (FACE * [x_scale, 1] @ [1, 1j] * np.exp(1j * rotation))[:, None].view(float)
        check_conventions(
            FaceSet([FaceRecord(None, points, "")] * 3, SYNTHETIC), LabelOptions(), ""
        )

    check(angle, width)
    with pytest.raises(UserError, match="swap_sides"):
        check(angle / 5, -width)


@pytest.mark.parametrize(
    "sentinel",
    [(-999, -999), (-9999, 40), (9999, 9999), (-500, -500), (65535, 65535), (1e10, 1e10)],
)
def test_sentinel_coordinates_are_missing(sentinel, tmp_path):
    values, expected = FACES.copy(), FACES.copy()
    values[::2, 2], expected[::2, 2] = sentinel, np.nan
    np.testing.assert_equal(read_points(write_table(tmp_path, values)), expected)
    assert read_faces(tmp_path).faces[0].box[2:] == (40, 42)


def test_points_just_outside_the_image_are_kept(tmp_path):
    write_blank_image(tmp_path / "a.png")
    write_points(tmp_path / "a.pts", FACE - 23)
    np.testing.assert_equal(read_points(tmp_path), [FACE - 24])


def test_merl_rav_negative_coordinates_mark_occlusion(tmp_path):
    points = FACE + 1
    points[1], points[3] = -points[1], -1
    write_blank_image(tmp_path / "a.png")
    write_points(tmp_path / "a.pts", points)
    (face,) = read_faces(tmp_path).faces
    np.testing.assert_equal(face.points, [*FACE[:3], [np.nan] * 2, FACE[4]])
    assert face.visibility.tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("roi_x,roi_y,roi_w,roi_h", [10, 12, 90, 100]),
        ("regionX,regionY,regionWidth,regionHeight", [10, 12, 90, 100]),
        ("x_det,y_det,w_det,h_det", [10, 12, 90, 100]),
        ("face_box_xmin,face_box_ymin,face_box_xmax,face_box_ymax", [10, 12, 100, 112]),
        ("x1,y1,x2,y2", [10, 12, 100, 112]),
        ("x0,y0,x1,y1", [10, 12, 100, 112]),
        ("x_center,y_center,width,height", [55, 62, 90, 100]),
    ],
)
@pytest.mark.parametrize("point_count", [0, 5])
def test_box_columns_are_not_points(header, values, point_count, tmp_path):
    row = np.r_[FACE[:point_count].ravel(), values]
    write_table(tmp_path, [row], [*COLUMNS[: 2 * point_count], *header.split(",")])
    (face,) = read_faces(tmp_path).faces
    assert (face.box, len(face.points)) == ((10, 12, 90, 100), point_count)


def test_level_numbered_points_are_not_a_box(tmp_path):
    eyes = FACES[:, :2] + [[0, 0], [0, 3]]
    np.testing.assert_equal(
        read_points(write_table(tmp_path, eyes, ["x1", "y1", "x2", "y2"])), eyes
    )


def test_label_backup_is_skipped_if_equal_and_rejected_otherwise(tmp_path):
    write_blank_image(tmp_path / "images/a.png")
    for directory in ("labels", "labels_backup"):
        write_points(tmp_path / directory / "a.pts", FACE + 1)
    face_set = read_faces(tmp_path)
    assert (len(face_set.faces), [label.face_count for label in face_set.skipped]) == (1, [1])
    write_points(tmp_path / "labels_backup/a.pts", FACE + 5)
    options = read_suggested_options(tmp_path, "labels/a.pts and labels_backup/a.pts")
    np.testing.assert_equal(read_points(tmp_path, **options), [FACE])


def test_labelme_copy_in_the_same_directory_raises(tmp_path):
    write_blank_image(tmp_path / "a.png")
    write_labelme(tmp_path / "a.json", "a.png")
    write_labelme(tmp_path / "a copy.json", "a.png", [FACE + 2])
    with pytest.raises(UserError, match=r"a copy\.json and a\.json"):
        read_faces(tmp_path)


def test_stale_image_path_raises(tmp_path):
    for stem in "ab":
        write_blank_image(tmp_path / f"{stem}.png")
        write_labelme(tmp_path / f"{stem}.json", "a.png")
    with pytest.raises(UserError, match=r"b\.json: its imagePath is 'a\.png'.* b\.png"):
        read_faces(tmp_path)


def test_unused_labelme_files_are_skipped_and_damaged_ones_raise(tmp_path):
    for stem, faces in {"a": [FACE], "b": [], "c": [FACE]}.items():
        write_blank_image(tmp_path / f"{stem}.png")
        write_labelme(tmp_path / f"{stem}.json", f"{stem}.png", faces)
    assert [label.location for label in read_faces(tmp_path).skipped] == [str(tmp_path / "b.json")]
    write_text(tmp_path / "b.json", "")
    write_text(tmp_path / "c.json", '{"shapes": [')
    with pytest.raises(UserError, match=r"b\.json: invalid .*\n.*c\.json: invalid"):
        read_faces(tmp_path)


@pytest.mark.parametrize("directory", ["JOSÉ/Day", unicodedata.normalize("NFD", "José/day")])
def test_directory_spelling_and_camel_case_columns(directory, tmp_path):
    write_blank_image(tmp_path / directory / "a.png")
    write_rows(tmp_path / "a.csv", [["file", "leftEyeX", "leftEyeY"], ["José/day/a.png", 5, 6]])
    face_set = read_faces(tmp_path)
    assert face_set.layout.points == ("left_eye",)
    assert face_set.faces[0].image.path == tmp_path / directory / "a.png"


def test_errors_of_one_cause_are_one_line_with_a_count(tmp_path):
    rows = [["file", "x", "y"], *([f"{index}.png", 5, 6] for index in range(50)), ["", 5, 6]]
    write_rows(tmp_path / "a.csv", rows)
    with pytest.raises(UserError) as error:
        read_faces(tmp_path)
    missing, invalid = error.value.lines
    assert "line 2: no such image" in missing
    assert "50 errors" in missing
    assert "line 52: invalid image name" in invalid


@pytest.mark.parametrize(
    "options",
    [{"before_exif": True}, {"swap_sides": True}, {"xs_then_ys": True}, {"units": "mixed"}],
)
def test_setting_without_effect_raises(options, tmp_path):
    write_blank_image(tmp_path / "a.png")
    write_points(tmp_path / "a.pts", FACE)
    for source in (tmp_path, "synthetic:2"):
        with pytest.raises(UserError, match=f"{next(iter(options))}=.* has no effect"):
            read_faces(source, LabelOptions(**options))
