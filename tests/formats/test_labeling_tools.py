"""The exports of YOLO pose, CVAT, LabelMe and Label Studio, whose origin is the image corner."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kp_tf.errors import UserError
from kp_tf.formats import read_faces

NAN = [np.nan, np.nan]
YAML = "names: [face]\nkpt_shape: [3, 3]\n"
ROW = "0 0.5 0.5 0.5 0.4  0.25 0.1 2  0.75 0.1 1  0.3 0.3 0\n"
SKELETON_LABELS = """<meta><job><labels><label><name>face</name></label>
  <label><name>nose</name><parent>face</parent></label>
  <label><name>chin</name><parent>face</parent></label></labels></job></meta>"""


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(files):
    """Writes files by name. A content of None writes a 200x100 image."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("L", (200, 100)).save(name)
        else:
            Path(name).write_text(content if isinstance(content, str) else json.dumps(content))


def assert_points(face_set, *in_file):
    actual = np.array([face.points for face in face_set.faces])
    np.testing.assert_allclose(actual, np.array(in_file) - 0.5)


def assert_read_error(path, message):
    with pytest.raises(UserError, match=message):
        read_faces(path)


@pytest.mark.parametrize(
    ("lists", "pattern"),
    [
        ("path: somewhere\ntrain: images/train\nval: [images/val]\ntest:", "{kind}/{split}"),
        ("train: ../train/images\nval: ../val/images\ntest: ../test/images", "{split}/{kind}"),
        ("train: C:\\set\\train\\images\nval: /content/set/val/images", "{split}/{kind}"),
        ("path: .\ntrain: train.txt\nval: val.txt", "{kind}/{split}"),
    ],
    ids=["ultralytics", "roboflow", "another machine", "cvat"],
)
def test_yolo_reads_directory_structure_variants(lists, pattern):
    for split in ("train", "val"):
        images, labels = (pattern.format(kind=kind, split=split) for kind in ("images", "labels"))
        write_files({f"{images}/a.png": None, f"{images}/unlabeled.png": None})
        write_files({f"{labels}/a.txt": ROW, f"{split}.txt": f"data/{images}/a.png\n"})
    write_files({"data.yaml": f"{YAML}flip_idx: [1, 0, 2]\ndownload: raise SystemExit\n{lists}"})
    face_set = read_faces(".")
    assert_points(face_set, *[[[50, 10], [150, 10], NAN]] * 2)
    assert [face.split for face in face_set.faces] == ["train", "validation"]
    assert face_set.faces[0].box == pytest.approx((49.5, 29.5, 100, 40))
    assert face_set.layout.mirror_pairs == (1, 0, 2)


def test_yolo_reads_2d_keypoints_and_ignores_identity_flip_idx():
    text = "train: .\nval: .\nkpt_shape: [2, 2]\nflip_idx: [0, 1]\nkpt_names: {0: [nose, chin]}"
    write_files({"a.png": None, "a.txt": "0 .5 .5 1 1 .1 .2 -1 -1", "data.yaml": text})
    face_set = read_faces("data.yaml")
    assert_points(face_set, [[20, 20], NAN])
    assert (face_set.layout.points, face_set.layout.mirror_pairs) == (("nose", "chin"), None)


@pytest.mark.parametrize(
    ("keys", "row", "message"),
    [
        ("train: .", ROW[:-3], r"a.txt, line 1: has 13 numbers, but kpt_shape \[3, 3\] needs 14"),
        ("train: .", ROW.replace("0.25", "50"), "line 1: YOLO coordinates must be fractions"),
        ("train: .", ROW.replace("0.25", "0,25"), "line 1: expected only numbers"),
        ("train: .", "", "found no labels for its 1 images"),
        ("train: gone", ROW, "no such directory or list, gone"),
        ("train: .\nflip_idx: [1, 2, 0]", ROW, "flip_idx must pair"),
        ("train: .\nflip_idx: left", ROW, "data.yaml, flip_idx: invalid YOLO"),
    ],
)
def test_invalid_yolo_raises(keys, row, message):
    write_files({"a.png": None, "a.txt": row, "data.yaml": YAML + keys})
    assert_read_error("data.yaml", message)


def write_cvat(shapes, meta=""):
    image = f'<image id="0" name="a.png" subset="Test" width="200" height="100">{shapes}</image>'
    write_files({"images/Test/a.png": None, "a.xml": f"<annotations>{meta}{image}</annotations>"})
    return "."


def format_skeleton(x, outside=0, label="face"):
    return f"""<skeleton label="{label}">
      <points label="chin" outside="{outside}" occluded="0" points="{x},60.5"/>
      <points label="nose" outside="0" occluded="1" points="{x},40"/></skeleton>"""


def test_cvat_skeleton_uses_label_order():
    box = '<box label="head" xtl="100" ytl="20" xbr="140" ybr="80" rotation="90"/>'
    face_set = read_faces(
        write_cvat(format_skeleton(30) + format_skeleton(120, outside=1) + box, SKELETON_LABELS)
    )
    assert face_set.layout.points == ("nose", "chin")
    assert_points(face_set, [[30, 40], [30, 60.5]], [[120, 40], NAN])
    assert face_set.faces[1].box == pytest.approx((89.5, 29.5, 60, 40))
    assert face_set.faces[0].split == "test"


def test_cvat_reads_point_sequences_and_groups():
    rows = '<points label="face" points="9,2;3,4"/><points label="face" points="5,6;7,8"/>'
    assert_points(read_faces(write_cvat(rows)), [[9, 2], [3, 4]], [[5, 6], [7, 8]])
    parts = [("eyes", "1,2;3,4", 1), ("nose", "9,8", 2), ("nose", "5,6", 1)]
    shapes = (f'<points label="{a}" points="{b}" group_id="{c}"/>' for a, b, c in parts)
    face_set = read_faces(write_cvat("".join(shapes)))
    assert face_set.layout.points == ("eyes_0", "eyes_1", "nose")
    assert_points(face_set, [[1, 2], [3, 4], [5, 6]], [NAN, NAN, [9, 8]])


@pytest.mark.parametrize(
    ("shapes", "meta", "message"),
    [
        (format_skeleton(1) + format_skeleton(2, label="hand"), "", "the skeletons face, hand"),
        (format_skeleton("x"), "", "a.xml, image a.png: expected x and y"),
        (
            '<points label="f" points="1,2;3,4"/><points label="f" points="1,2;3,4;5,6"/>',
            "",
            "3 po",
        ),
        ("", "<track/>", "CVAT for images"),
        ("", "", "has no points"),
    ],
)
def test_invalid_cvat_raises(shapes, meta, message):
    assert_read_error(write_cvat(shapes, meta), message)


def write_labelme(*shapes, width=200):
    """Each shape is a label, a group, and one point or a rectangle's two."""
    kinds = {1: "point", 2: "rectangle"}
    listed = [
        {"label": label, "group_id": group, "points": points, "shape_type": kinds[len(points)]}
        for label, group, *points in shapes
    ]
    document = {"shapes": listed, "imagePath": "..\\old\\name.png", "imageData": None}
    write_files({"a.png": None, "a.json": {**document, "imageWidth": width, "imageHeight": 100}})
    return "."


def test_labelme_sorts_points_numerically():
    face_set = read_faces(write_labelme(*((str(n), None, [n, 50]) for n in (10, 2, 1))))
    assert_points(face_set, [[1, 50], [2, 50], [10, 50]])


@pytest.mark.parametrize("groups", [(None, None, None), (0, 1, 1), (0, 1, None)])
def test_labelme_assigns_points_by_group_or_box(groups):
    first, second, redrawn = groups
    boxes = [("face", first, [80, 90], [10, 10]), ("face", second, [100, 10], [180, 90])]
    points = [("nose", first, [40, 50]), ("nose", second, [140, 50]), ("chin", redrawn, [140, 95])]
    face_set = read_faces(write_labelme(*boxes, *points))
    assert_points(face_set, [NAN, [40, 50]], [[140, 95], [140, 50]])
    assert [face.box for face in face_set.faces] == [(9.5, 9.5, 70, 80), (99.5, 9.5, 80, 80)]


def test_ambiguous_labelme_raises():
    noses = [("nose", None, [40, 50]), ("nose", None, [140, 50])]
    assert_read_error(write_labelme(*noses), "a.json: cannot assign 'nose' to a face")
    assert_read_error(write_labelme(*noses, ("face", None, [0, 0], [199, 99])), "'nose' twice")
    assert_read_error(write_labelme(noses[0], width=400), "was labeled at 400x100")


def create_region(id, kind, label, x, y, parent=None, **more):
    value = {"x": x, "y": y, "width": 0.3, **({kind: [label]} if label else {}), **more}
    size = {"original_width": 200, "original_height": 100}
    return {"id": id, "type": kind, "from_name": "f", "parentID": parent, "value": value, **size}


def create_nose_annotation(x):
    return {"result": [create_region("n", "keypointlabels", "nose", x, 50)]}


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-a b.png",
        "/data/local-files/?d=home/me/images/a%20b.png",
        "s3://bucket/a b.png",
        "https://example.com/a%20b.png?key=1",
    ],
)
def test_label_studio_resolves_urls_to_local_images(url):
    task = {
        "data": {"note": "x", "img": url},
        "annotations": [create_nose_annotation(25)],
        "predictions": [7],
    }
    write_files({"images/a b.png": None, "export.json": [task]})
    assert_points(read_faces("."), [[50, 50]])


def test_label_studio_reads_only_accepted_annotations():
    annotations = [
        [create_nose_annotation(10), create_nose_annotation(11)],
        [create_nose_annotation(20), {**create_nose_annotation(21), "ground_truth": True}],
        [{**create_nose_annotation(30), "was_cancelled": True}],
        [],
    ]
    task = {"data": {"image": "a.png"}, "predictions": [create_nose_annotation(90)]}
    write_files(
        {"a.png": None, "export.json": [{**task, "annotations": item} for item in annotations]}
    )
    assert_points(read_faces("."), [[20, 50]], [[22, 50]], [[42, 50]])
    assert [label.location[-3:] for label in read_faces(".").skipped] == ["[2]", "[3]"]


def test_label_studio_assigns_points_by_parent_relation_or_position():
    result = [
        create_region("A", "rectanglelabels", "face", 0, 0, width=60, height=90),
        create_region("B", "rectanglelabels", "face", 40, 0, width=60, height=90),
        create_region("a", "keypointlabels", "nose", 45, 50, parent="A"),
        create_region("b", "keypoint", None, 55, 50),
        create_region("b", "labels", "nose", 55, 50),
        {"type": "relation", "from_id": "B", "to_id": "b"},
        create_region("c", "keypointlabels", "chin", 80, 80),
        {"type": "choices", "value": {"choices": ["blurred"]}},
    ]
    task = {"data": {"image": "a.png"}, "annotations": [{"result": result}]}
    write_files({"a.png": None, "export.json": [task]})
    assert_points(read_faces("."), [NAN, [90, 50]], [[160, 80], [110, 50]])


def test_label_studio_json_min_raises():
    write_files({"export.json": [{"image": "a.png", "kp": [{"x": 1, "keypointlabels": ["nose"]}]}]})
    assert_read_error(".", "JSON-MIN")
