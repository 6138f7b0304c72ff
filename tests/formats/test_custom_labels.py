import json
import unicodedata
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats import celeba, read_faces
from kp_tf.geometry import Box
from kp_tf.layouts import IBUG, WFLW
from tests.samples import create_noise, get_face_points, get_tiny_arguments, write_image, write_pts

POINTS = np.array([[[10.5, 8], [30, 9.25]], [[12, 7], [np.nan, np.nan]]])
CSV = "file,x0,y0,x1,y1\na.png,10.5,8,30,9.25\na.png,12,7,,\n"


def read_points(source):
    return np.stack([face.points for face in read_faces(source).faces])


def write_csv(directory, text):
    write_image(directory / "a.png", create_noise(0))
    (directory / "labels.csv").write_text(text)
    return directory


def create_coco(points=POINTS, name="a.png", names=("right_eye", "left_eye")):
    rows = [np.c_[np.nan_to_num(face), 2 * np.isfinite(face[:, 0])] for face in points]
    return {
        "categories": [{"id": 0, "name": "faces"}, {"id": 1, "keypoints": list(names)}],
        "images": [{"id": 7, "file_name": name, "width": 40, "height": 30}],
        "annotations": [
            {"image_id": 7, "category_id": 1, "bbox": [2, 3, 30, 20], "keypoints": [*row.flat]}
            for row in rows
        ],
    }


def write_coco(file, document, image):
    write_image(image, create_noise(0))
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(document), "utf-8-sig")


@given(
    arrays(float, st.tuples(st.just(2), st.integers(1, 30), st.just(2)), elements=st.floats(2, 500))
)
def test_points_round_trip(tmp_path_factory, points):
    directory, count = tmp_path_factory.mktemp("own"), points.shape[1]
    points[1, 1::2] = np.nan
    header = ["file", *(f"{axis}{index}" for index in range(count) for axis in "xy")]
    rows = [header, *(["a.png", *map(str, face.flat)] for face in points)]
    write_csv(directory, "".join(",".join(row) + "\n" for row in rows))
    write_coco(
        directory / "a.json", create_coco(points, names=range(1, count + 1)), directory / "a.png"
    )
    for name in ("labels.csv", "a.json"):
        np.testing.assert_allclose(read_points(directory / name), points)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
        "My labels,,,,\n\n" + CSV.replace("file,x0,y0", "File, X0, Y0") + ",,,,\n",
        CSV.replace(",,", ",-1,-1"),
        CSV.replace(",,", ",0,0"),
        "file,x0,y0,v0,x1,y1,v1\na.png,10.5,8,2,30,9.25,1\na.png,12,7,,5,6,0\n",
        "file,a_x,a_y,b_x,b_y,b_visible\na.png,10.5,8,30,9.25,TRUE\na.png,12,7,5,6,FALSE\n",
        CSV.replace("file,x0,y0,x1,y1", ",0,1,2,3"),
        CSV.replace("file", "name").replace("a.png", "A"),
        CSV.replace("file", "Bild").replace("a.png", "C:\\Users\\Ann\\a.png"),
        "index,y_2,x_2,image,y_1,x_1\n0,9.25,30,a.png,8,10.5\n1,NA,NA,a.png,7,12\n",
        CSV.replace("x0,y0,x1,y1", "right_eye_x,right_eye_y,left eye.x,left eye.y"),
    ],
)
def test_csv_reads_spreadsheet_variants(text, tmp_path):
    np.testing.assert_array_equal(read_points(write_csv(tmp_path, text)), POINTS)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *product(["Zoë Müller", "é", "Šárka Åß"], ["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        *product(["Задо", "沥郡黎", "싯벋띌", "a✅"], ["utf-8", "utf-16"]),
    ],
)
def test_csv_reads_excel_encodings(name, encoding, tmp_path):
    write_image(tmp_path / f"{unicodedata.normalize('NFD', name)}.png", create_noise(0))
    text = CSV.replace("a.png", f"{name}.png").replace(",", "\t")
    (tmp_path / "labels.csv").write_text(text, encoding)
    np.testing.assert_array_equal(read_points(tmp_path), POINTS)


@pytest.mark.parametrize(
    ("row", "point"),
    [
        ('"1,279",8.5', (1279, 8.5)),
        ('"1,279.5",8', (1279.5, 8)),
        ('"1.279,5",8', (1279.5, 8)),
        ('1.279,"8,5"', (1279, 8.5)),
        ('"1,279","306,500"', (1.279, 306.5)),
        ("1.279,8.5", (1.279, 8.5)),
    ],
)
def test_csv_infers_decimal_separator_from_other_cells(row, point, tmp_path):
    assert tuple(read_points(write_csv(tmp_path, f"file,x0,y0\na.png,{row}\n")).flat) == point


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("x,y,width,height", "1,2,3,4"),
        ("bbox_x,bbox_y,bbox_w,bbox_h", "1,2,3,4"),
        ("xmin,ymin,xmax,ymax", "1,2,4,6"),
        ("width,height,x_min,y_min,x_max,y_max", "40,30,1,2,4,6"),
        ("left,top,right,bottom", "1,2,4,6"),
        ("box_x1,box_y1,box_x2,box_y2", "1,2,4,6"),
    ],
)
@pytest.mark.parametrize("has_point", [False, True])
def test_csv_box_columns_are_not_read_as_points(columns, cells, has_point, tmp_path):
    text = f"file,{columns}{',nose_x,nose_y' * has_point}\na.png,{cells}{',5,6' * has_point}\n"
    face_set = read_faces(write_csv(tmp_path, text))
    assert (face_set.layout.points, face_set.faces[0].box) == (("nose",) * has_point, (1, 2, 3, 4))


def test_csv_x_and_y_with_image_size_are_a_point(tmp_path):
    text = "file,width,height,x,y\na.png,40,30,5,6\n"
    assert read_points(write_csv(tmp_path, text)).tolist() == [[[5, 6]]]


def test_training_history_is_not_a_label_file(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/history.csv").write_text("epoch,loss\n1,2\n")
    np.testing.assert_array_equal(read_points(write_csv(tmp_path, CSV)), POINTS)


def test_csv_reads_box_split_and_person_columns(tmp_path):
    text = "file,nose_x,nose_y,left,top,width,height,split,person\na.png,5,6,1,2,3,4,Valid,Ann\n"
    face_set = read_faces(write_csv(tmp_path, text))
    (face,) = face_set.faces
    assert face_set.layout.points == ("nose",)
    assert (face.box, face.split, face.group) == (Box(1, 2, 3, 4), "validation", "Ann")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("30", "far"), "line 2: x1 is 'far'"),
        (CSV.replace(",y1", ",z1"), "point '1' has only the column 'x1'"),
        (CSV.replace("x1,y1", "x0,y0"), "duplicate column 'x0'"),
        (CSV.replace("a.png,12", "b.png,12"), "line 3: no such image"),
        (CSV.replace("12,7,,", "12,7,1,2,3,4"), "line 3"),
        (CSV[:-4], "line 3: has 3 cells"),
        ('file,x0,y0\na.png,"1,279",8\n', "line 2: x0 is '1,279', which could be thousands"),
        ("file;x0;y0\na.png;8;1.279\n", "line 2: y0 is '1.279', which could be thousands"),
        ("file,nose_x,nose_y,x1,y1,x2,y2\na.png,1,2,3,4,25,4\n", "could be points or a box"),
        ("a,b,x0,y0\na.png,a.png,1,2\n", "cannot identify the image column"),
    ],
)
def test_invalid_csv_raises(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_faces(write_csv(tmp_path, text))


def test_coco_reads_cvat_export(tmp_path):
    file = tmp_path / "annotations/person_keypoints_Validation.json"
    write_coco(file, create_coco(), tmp_path / "images/Validation/a.png")
    face_set = read_faces(tmp_path)
    np.testing.assert_array_equal(read_points(file), POINTS)
    assert face_set.layout.points == ("right_eye", "left_eye")
    assert {(face.split, face.box) for face in face_set.faces} == {("validation", (2, 3, 30, 20))}


@pytest.mark.parametrize(
    ("image_fields", "configured", "origin"),
    [
        ({"flickr_url": ""}, None, 0.5),
        ({"flickr_url": "http://example.com/1.jpg"}, None, 0),
        ({"file_name": "001/imgs/000006.png"}, None, 1),
        ({"flickr_url": ""}, 0, 0),
        ({}, 1, 1),
    ],
)
def test_coco_origin_is_detected_unless_configured(image_fields, configured, origin, tmp_path):
    document = create_coco()
    document["images"][0] |= image_fields
    write_coco(tmp_path / "a.json", document, tmp_path / document["images"][0]["file_name"])
    face = read_faces(tmp_path, LabelOptions(origin=configured)).faces[0]
    np.testing.assert_array_equal(face.points, POINTS[0] - origin)
    assert face.box == (2 - origin, 3 - origin, 30, 20)


def test_coco_wholebody_reads_face_keypoints(tmp_path):
    document, points = create_coco(), get_face_points(IBUG)
    document["annotations"][0] |= {
        "face_kpts": np.c_[points, np.ones(68)].ravel().tolist(),
        "face_box": [4, 5, 6, 7],
        "face_valid": True,
    }
    document["annotations"][1] |= {"face_kpts": [0] * 204, "face_valid": False}
    file = tmp_path / "annotations/coco_wholebody_train_v1.0.json"
    write_coco(file, document, tmp_path / "train2017/a.png")
    face_set = read_faces(tmp_path)
    assert (face_set.layout, [face.box for face in face_set.faces]) == (IBUG, [(4, 5, 6, 7)])
    np.testing.assert_array_equal(face_set.faces[0].points, points)


def test_coco_boxes_without_keypoints(tmp_path):
    document = create_coco()
    for annotation in document["annotations"]:
        del annotation["keypoints"]
    write_coco(tmp_path / "a.json", document, tmp_path / "a.png")
    face_set = read_faces(tmp_path / "a.json")
    assert (face_set.layout.points, face_set.faces[0].box) == ((), (2, 3, 30, 20))


def test_celeba_reads_official_directory_structure(tmp_path):
    header = " ".join(f"{name}_{axis}" for name in celeba.LAYOUT.points for axis in "xy")
    rows = [f"00000{n}.jpg " + "  ".join(map(str, range(n, n + 10))) for n in (1, 2, 3)]
    for name, lines in {
        "Anno/list_landmarks_align_celeba.txt": ["3", header, *rows],
        "Anno/identity_CelebA.txt": ["000001.jpg 7", "000002.jpg 9", "000003.jpg 7"],
        "Eval/list_eval_partition.txt": ["000001.jpg 0", "000002.jpg 1", "000003.jpg 2"],
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\r\n".join(lines))
    for row in rows:
        write_image(tmp_path / "Img/img_align_celeba" / row.split()[0], create_noise(0))
    faces = read_faces(tmp_path).faces
    assert faces[1].points.ravel().tolist() == list(range(2, 12))
    assert [(f.split, f.group) for f in faces] == [
        ("train", "7"),
        ("validation", "9"),
        ("test", "7"),
    ]
    (tmp_path / "Anno/list_landmarks_align_celeba.txt").write_text(f"3\n{header}\n{rows[0]}")
    with pytest.raises(UserError, match="has 1 faces, but its first line declares 3"):
        read_faces(tmp_path)


def test_roboflow_copies_share_a_group(tmp_path):
    for split, name in (
        ("train", "a_png.rf.01.png"),
        ("valid", "a_png.rf.02.png"),
        ("test", "b.png"),
    ):
        directory = tmp_path / split
        write_coco(
            directory / "_annotations.coco.json", create_coco(POINTS[:1], name), directory / name
        )
    test, train, validation = read_faces(tmp_path).faces
    assert (test.split, train.split, validation.split) == ("test", "train", "validation")
    assert train.group == validation.group != test.group


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"width": 40', '"width": 80', r"a.png: was labeled at 80x30.*labelled_size=\[80, 30\]"),
        ("9.25, 2.0", "9.25", r"annotations\[0\]: has 5 numbers"),
        ("9.25", '"far"', r"annotations\[0\]\.keypoints"),
        ('"id": 7', '"id": 8', "no image has the id 7"),
        ("]}]}", "", "EOF while parsing .* line 1"),
    ],
)
def test_invalid_coco_raises(old, new, message, tmp_path):
    write_coco(file := tmp_path / "a.json", create_coco(), tmp_path / "a.png")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        read_faces(tmp_path)


def test_wflw_reads_official_directory_structure(tmp_path):
    points = get_face_points(WFLW)
    lists = tmp_path / "WFLW_annotations/list_98pt_rect_attr_train_test"
    lists.mkdir(parents=True)
    for split in ("train", "test"):
        write_image(tmp_path / f"WFLW_images/0--Parade/{split}.png", create_noise(0))
        line = f"{' '.join(map(str, points.flat))} 5 6 25 16 0 0 1 0 0 0 0--Parade/{split}.png\r"
        (lists / f"list_98pt_rect_attr_{split}.txt").write_text(line)
    (lists.parent / "list_98pt_test").mkdir()
    (lists.parent / "list_98pt_test/list_98pt_test_blur.txt").write_text(line)
    face_set = read_faces(tmp_path)
    np.testing.assert_array_equal(read_points(tmp_path), [points, points])
    assert face_set.layout == WFLW
    assert [(face.split, face.box) for face in face_set.faces] == [
        (split, (5, 6, 20, 10)) for split in ("test", "train")
    ]
    (lists / "list_98pt_rect_attr_train.txt").write_text(line + line[:100], newline="")
    with pytest.raises(UserError, match="line 2: has"):
        read_faces(tmp_path)


def write_tfds(directory, name, features, examples):
    import tensorflow_datasets as tfds

    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name,
        "1.0.0",
        tfds.features.FeaturesDict({"image": tfds.features.Image(), **features}),
        {"train": list(enumerate(examples))},
        data_dir=directory,
        disable_shuffling=True,
    )
    return builder.data_dir


def create_tensor_feature(*shape):
    import tensorflow_datasets as tfds

    return tfds.features.Tensor(shape=shape, dtype=np.float32)


def test_tfds_reads_named_features(tmp_path):
    image = np.dstack([create_noise(0)] * 3)
    examples = [{"image": image, "face": {"marks": np.float32(face)}} for face in POINTS]
    directory = write_tfds(
        tmp_path, "mine", {"face": {"marks": create_tensor_feature(2, 2)}}, examples
    )
    source = f"tfds:{directory}?points=face/marks"
    np.testing.assert_array_equal(read_points(source), POINTS)
    np.testing.assert_array_equal(read_faces(source).faces[0].image.decode(), create_noise(0))
    with pytest.raises(UserError, match="no feature 'points'"):
        read_faces(directory)

    file = tmp_path / "mine/1.0.0/features.json"
    file.write_text(file.read_text().replace("tensorflow_datasets.core.features.image", "this"))
    with pytest.raises(UserError, match="references a class outside"):
        read_faces(source)


def test_tfds_images_decode_to_rgb(tmp_path):
    image = np.dstack([create_noise(seed) for seed in range(3)])
    examples = [{"image": image, "points": np.float32(POINTS[0])}]
    directory = write_tfds(tmp_path, "color", {"points": create_tensor_feature(2, 2)}, examples)
    np.testing.assert_array_equal(read_faces(directory).faces[0].image.decode("RGB"), image)


def test_tfds_celeb_a_reads_scalar_coordinates(tmp_path):
    keys = [f"{name}_{axis}" for name in celeba.LAYOUT.points for axis in "xy"]
    example = {
        "image": np.dstack([create_noise(0)] * 3),
        "landmarks": {key: 10 + index for index, key in enumerate(keys)},
        "identity": {"Identity_No": 3},
    }
    features = {"landmarks": dict.fromkeys(keys, np.int64), "identity": {"Identity_No": np.int64}}
    face_set = read_faces(write_tfds(tmp_path, "celeb_a", features, [example]))
    assert face_set.layout.points == celeba.LAYOUT.points
    assert face_set.faces[0].points.ravel().tolist() == list(range(10, 20))


def test_300w_lp_is_scaled_to_pixels_and_grouped_by_head(tmp_path, monkeypatch):
    fractions = np.float32(get_face_points(IBUG) / 450)
    examples = [
        {
            "image": np.dstack([create_noise(seed, 450, 450)] * 3),
            "landmarks_2d": fractions,
            "shape_params": np.full(199, seed // 2, np.float32),
        }
        for seed in range(3)
    ]
    features = {
        "landmarks_2d": create_tensor_feature(68, 2),
        "shape_params": create_tensor_feature(199),
    }
    write_tfds(tmp_path, "the300w_lp", features, examples)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    face_set = read_faces("tfds:the300w_lp")
    with pytest.raises(UserError, match=r"tfds:aflw2k3d: .* download it with"):
        read_faces("tfds:aflw2k3d")
    first, rotated, other = face_set.faces
    np.testing.assert_allclose(first.points, 450 * fractions, atol=1e-4)
    assert face_set.layout == IBUG
    assert first.group == rotated.group != other.group


@pytest.mark.parametrize("bad_labels", [False, True])
def test_all_bad_files_are_listed_before_training(bad_labels, cli, tmp_path):
    for seed, name in enumerate("abcdef"):
        write_pts(tmp_path / f"{name}.pts", POINTS[0], seed)
    for name in "bf":
        (tmp_path / f"{name}.png").write_bytes(b"not an image")
    if bad_labels:
        write_pts(tmp_path / "a.pts", POINTS[0][:1])
        (tmp_path / "c.pts").write_text("version: 1\nn_points: 2\n{\n1 2\n")
    out = tmp_path / "run"
    status, _, errors = cli("train", *get_tiny_arguments(), "--data", tmp_path, "--out", out)
    named = sorted(line.split(": ")[1][-5:] for line in errors.splitlines())
    assert named == sorted(["b.png", "f.png"] + ["a.pts", "c.pts"] * bad_labels)
    assert status == 2
    assert not out.exists()
