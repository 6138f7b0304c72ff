"""The forms in which YOLO, COCO producers, DeepLabCut, LabelMe and CVAT write their files."""

import io
from pathlib import Path

import numpy as np
import pytest

from kp_tf.errors import UserError
from kp_tf.formats import coco, read_faces, yolo
from kp_tf.formats.predictions import InputFile, OutputSchema, Prediction
from kp_tf.formats.shapes import get_reference_shape, matches_layout
from kp_tf.layouts import IBUG, SYNTHETIC
from kp_tf.outputs import OutputGuard
from tests.formats.label_files import (
    FACE,
    NAMES,
    read_points,
    write_blank_image,
    write_labelme,
    write_rows,
    write_table,
    write_text,
    write_yolo,
)

SECOND_FACE = FACE + np.array([100, 0])


def write_coco(directory, names=("a.png",), flags=(2,) * 5, boxes=(), **extra_keys):
    for name in names:
        write_blank_image(directory / name)
    keypoints = np.c_[FACE, flags].ravel().tolist()
    annotations = [{"image_id": 0, "category_id": 0, "bbox": box} for box in boxes]
    annotations += [
        {"image_id": 0, "category_id": 1, "keypoints": keypoints, "bbox": [20, 20, 40, 42]}
    ]
    images = [{"id": 0, "file_name": name} for name in names]
    write_text(directory / "a.json", {"images": images, "annotations": annotations, **extra_keys})
    return directory


@pytest.mark.parametrize(
    ("flags", "expected"), [((2, 1, 0, 2, 2), [1, 0, np.nan, 1, 1]), ((1, 1, 0, 1, 1), None)]
)
def test_coco_style_flags_give_visibility(flags, expected, tmp_path):
    write_coco(tmp_path / "coco", flags=flags)
    write_yolo(tmp_path / "yolo", "train: images", ["images/a.png"], flags)
    columns = [f"{name}_{field}" for name in NAMES for field in "xyv"]
    write_table(tmp_path / "csv", [np.c_[FACE, flags]], columns)
    for name in ("coco", "yolo", "csv"):
        np.testing.assert_equal(read_faces(tmp_path / name).faces[0].visibility, expected)


@pytest.mark.parametrize("path", ["D:/work/sets/faces", "/home/ann/sets/faces", "../sets/faces"])
@pytest.mark.parametrize("names", [NAMES, [NAMES], {0: NAMES}, {"face": NAMES}])
def test_yolo_foreign_path_and_point_names(path, names, tmp_path):
    entries = f"path: {path}\ntrain: images\ntest:\nkpt_names: {names}"
    write_yolo(tmp_path, entries, ["sets/faces/images/a.png"])
    np.testing.assert_allclose(read_points(tmp_path), [FACE])
    assert read_faces(tmp_path).layout.points == tuple(NAMES)


def test_yolo_labels_without_a_readable_image_are_listed(tmp_path):
    write_yolo(tmp_path, "train: images", ["images/a.mpo", "images/b.dng", "images/c.png"])
    (tmp_path / "images/c.png").unlink()
    face_set = read_faces(tmp_path)
    assert [face.image.path.name for face in face_set.faces] == ["a.mpo"]
    assert [label.reason[:12] for label in face_set.skipped] == ["b.dng has an", "has no image"]


def test_images_with_one_stem_are_reported(tmp_path, caplog):
    write_yolo(tmp_path / "yolo", "train: images", ["images/a.jpg", "images/a.png"])
    write_coco(tmp_path / "coco", ["a.jpg", "a.png"])
    for name in ("coco", "yolo"):
        with pytest.raises(UserError, match=r"a\.jpg and a\.png"):
            read_faces(tmp_path / name)
    sources = [
        InputFile(path, Path(path.name), Path(path.name))
        for path in sorted(tmp_path.glob("yolo/images/*"))
    ]
    predictions = [Prediction(source, None, (200, 160), []) for source in sources]
    with coco.open_writer(io.StringIO(), tmp_path, OutputSchema(SYNTHETIC, False, None)) as write:
        for prediction in predictions:
            write(prediction)
    assert "a.png: CVAT cannot import it together with a.jpg" in caplog.text
    with pytest.raises(UserError, match=r"a\.jpg and a\.png"):
        yolo.create_writer(tmp_path / "yolo/new.yaml", SYNTHETIC, sources, OutputGuard())(
            predictions[0]
        )


def test_300vw_coco_is_one_based_with_any_suffix(tmp_path):
    np.testing.assert_equal(read_points(write_coco(tmp_path, ["001/imgs/000001.jpg"])), [FACE - 1])


def test_label_studio_coco_has_corner_origin_and_one_face_per_image(tmp_path):
    info, box = {"contributor": "Label Studio"}, [10.5, 8.5, 60, 70]
    (face,) = (face_set := read_faces(write_coco(tmp_path, boxes=[box], info=info))).faces
    np.testing.assert_equal(face.points, FACE - 0.5)
    assert (face.box, face_set.skipped) == ((10, 8, 60, 70), [])
    with pytest.raises(UserError, match=r"several faces, such as a\.png.*export as JSON"):
        read_faces(write_coco(tmp_path, boxes=[box, [110, 8, 60, 70]], info=info))


@pytest.mark.parametrize("sign", [-1, 1])
def test_pitched_faces_match_their_layout_unless_shuffled(sign):
    x, y = (get_reference_shape()[1][:68] - get_reference_shape()[1][:68].mean(axis=0)).T
    points = np.c_[x, 0.8 * y + sign * 1.2 * x**2]
    assert matches_layout([points], IBUG)
    assert not matches_layout([np.roll(points, 17, axis=0)], IBUG)


@pytest.mark.parametrize("separator", ["/", "\\", ","])
@pytest.mark.parametrize("individuals", [[], ["ann", "bob"]])
def test_deeplabcut_project(separator, individuals, tmp_path):
    padding, count = [""] * 2 * (separator == ","), len(individuals) or 1
    faces = np.array([FACE, SECOND_FACE][:count])
    faces[0, 2] = np.nan
    header = [
        ["scorer", *padding, *["me"] * 10 * count],
        *[["individuals", *padding, *np.repeat(individuals, 10)]] * bool(individuals),
        ["bodyparts", *padding, *list(np.repeat(NAMES, 2)) * count],
        ["coords", *padding, *"xy" * 5 * count],
    ]
    for video in ("v1", "v2"):
        write_blank_image(tmp_path / "labeled-data" / video / "img0.png")
        cells = ("" if np.isnan(value) else value for value in faces.flat)
        rows = [*header, [separator.join(["labeled-data", video, "img0.png"]), *cells]]
        for name in ("CollectedData_me.csv", "machinelabels-iter0.csv"):
            write_rows(tmp_path / "labeled-data" / video / name, rows)
    face_set = read_faces(tmp_path)
    assert face_set.layout.points == tuple(NAMES)
    assert [face.image.path.parent.name for face in face_set.faces] == ["v1"] * count + [
        "v2"
    ] * count
    np.testing.assert_equal(read_points(tmp_path), [*faces, *faces])


def test_labelme_rectangles_take_precedence_over_polygons(tmp_path):
    shapes = [
        {"label": label, "shape_type": shape_type, "points": (np.array(points) + offset).tolist()}
        for offset in ([0.5, 0.5], [100.5, 0.5])
        for label, shape_type, points in [
            ("face", "rectangle", [[10, 10], [70, 70]]),
            ("contour", "polygon", [[5, 5], [75, 5], [40, 80]]),
        ]
    ]
    write_blank_image(tmp_path / "a.png")
    write_labelme(tmp_path / "a.json", "a.png", [FACE, SECOND_FACE], shapes)
    assert [face.box for face in read_faces(tmp_path).faces] == [
        (10, 10, 60, 60),
        (110, 10, 60, 60),
    ]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [("abcde", tuple("abcde")), ("12123", ("a_1", "a_2", "b_1", "b_2", "b_3"))],
)
def test_cvat_skeletons_of_a_group_are_one_face(labels, expected, tmp_path):
    skeletons = ""
    for group, face in enumerate([FACE, SECOND_FACE], 1):
        nodes = [
            f'<points label="{label}" occluded="{int(index == 1)}" points="{x},{y}"/>'
            for index, (label, (x, y)) in enumerate(zip(labels, face + 0.5, strict=True))
        ]
        for part, members in {"a": nodes[:2], "b": nodes[2:]}.items():
            skeletons += (
                f'<skeleton label="{part}" group_id="{group}">{"".join(members)}</skeleton>'
            )
    write_blank_image(tmp_path / "a.png")
    write_text(
        tmp_path / "a.xml", f'<annotations><image name="a.png">{skeletons}</image></annotations>'
    )
    face_set = read_faces(tmp_path)
    assert face_set.layout.points == expected
    assert face_set.faces[0].visibility.tolist() == [1, 0, 1, 1, 1]
    np.testing.assert_equal(read_points(tmp_path), [FACE, SECOND_FACE])
