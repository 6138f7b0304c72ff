"""Behavior common to all formats: label discovery, image search, splits, groups and layouts."""

import json
import re

import numpy as np
import pytest

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats import read_faces
from kp_tf.formats.shapes import matches_layout
from kp_tf.layouts import IBUG, IMM, WFLW
from tests.samples import (
    create_noise,
    get_face_points,
    load_tiny_config,
    write_asf,
    write_image,
    write_pts,
)

POINTS = np.array([[10.0, 8], [30, 9]])


def write_labels(file, images, points=POINTS):
    """Writes images, and labels for them in the format of `file`'s suffix."""
    for name in images:
        write_image(file.parent / name, create_noise(0))
    if file.suffix == ".csv":
        header = ["file", *(f"{axis}{n}" for n in range(len(points)) for axis in "xy")]
        rows = [header, *([name, *map(str, points.flat)] for name in images)]
        file.write_text("\n".join(map(",".join, rows)))
    elif file.suffix == ".json":
        keypoints = np.c_[points, np.ones(len(points))].ravel().tolist()
        document = {
            "images": [{"id": name, "file_name": name} for name in images],
            "annotations": [{"image_id": name, "keypoints": keypoints} for name in images],
        }
        file.write_text(json.dumps(document))
    elif file.suffix == ".xml":
        parts = "".join(f"<part name='{n}' x='{x}' y='{y}'/>" for n, (x, y) in enumerate(points))
        box = f"<box left='1' top='1' width='30' height='20'>{parts}</box>"
        images = "".join(f"<image file='{name}'>{box}</image>" for name in images)
        file.write_text(f"<dataset><images>{images}</images></dataset>")
    else:
        write = write_pts if file.suffix == ".pts" else write_asf
        for name in images:
            write((file.parent / name).with_suffix(file.suffix), points)


def read_stems(directory, labels=None):
    options = load_tiny_config(f"data.labels={labels or 'null'}").data
    return [face.image.path.stem for face in read_faces(directory, options).faces]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("labels.csv", "./*.pts"),
        ("labels.csv", "more/labels.csv"),
        ("labels.json", "labels_old.json"),
        ("train.json", "train_old.json"),
        ("labels.xml", "labels.csv"),
    ],
)
def test_ambiguous_label_sets_are_listed_and_selectable(first, second, tmp_path):
    write_labels(tmp_path / first, ["a.png", "b.png"])
    write_labels(tmp_path / second, ["b.png"], POINTS + 6)
    with pytest.raises(UserError, match=r"contains 2 label sets.*--set 'data\.labels=") as error:
        read_faces(tmp_path)
    assert set(re.findall(r"'([^']+)' \(", str(error.value))) == {first, second}
    assert (read_stems(tmp_path, first), read_stems(tmp_path, second)) == (["a", "b"], ["b"])


def test_labels_option_selects_subdirectory(tmp_path):
    write_labels(tmp_path / "one/*.pts", ["a.png"])
    write_labels(tmp_path / "two/*.pts", ["b.png"])
    assert (read_stems(tmp_path), read_stems(tmp_path, "two")) == (["a", "b"], ["b"])


def test_labels_option_without_match_raises(tmp_path):
    write_labels(tmp_path / "labels.csv", ["a.png"])
    for source in (tmp_path, tmp_path / "labels.csv", "synthetic:4"):
        with pytest.raises(UserError, match=r"'nope\.csv'"):
            read_stems(source, "nope.csv")


def test_subset_file_is_not_read_twice(tmp_path):
    for part, images in {"train": "a", "test": "bc", "test_blur": "c"}.items():
        write_labels(tmp_path / f"face_landmarks_wflw_{part}.json", [f"{p}.png" for p in images])
    faces = read_faces(tmp_path).faces
    assert [(f.image.path.stem, f.split[:2]) for f in faces] == [
        ("b", "te"),
        ("c", "te"),
        ("a", "tr"),
    ]


def test_redundant_xml_and_box_table_are_ignored(tmp_path):
    write_labels(tmp_path / "*.pts", ["a.png", "b.png"])
    write_labels(tmp_path / "labels_ibug_300W_train.xml", ["b.png"])
    (tmp_path / "boxes.csv").write_text("file,left,top,width,height\na.png,1,2,3,4\n")
    assert (read_stems(tmp_path), read_stems(tmp_path, "labels_ibug_300W_train.xml")) == (
        ["a", "b"],
        ["b"],
    )
    write_image(tmp_path / "c.png", create_noise(0))
    (tmp_path / "boxes.csv").write_text("file,left,top,width,height\nc.png,1,2,3,4\n")
    with pytest.raises(UserError, match="a CSV of boxes"):
        read_faces(tmp_path)


@pytest.mark.parametrize("suffix", [".pts", ".asf", ".csv", ".json", ".xml"])
@pytest.mark.parametrize("pattern", ["labels", "{}/labels", "labels_{}"])
def test_splits_are_inferred_from_paths_in_every_format(suffix, pattern, tmp_path):
    root, images = tmp_path / "test", ["train/a.png", "Val/b.png", "test_set/c.png"]
    if pattern == "labels":
        write_labels(root / f"labels{suffix}", images)
    for image in images if pattern != "labels" else ():
        split, name = image.split("/")
        file = root / f"{pattern.format(split.removesuffix('_set'))}{suffix}"
        write_labels(file, [name if "/" in pattern else image])
    splits = {face.image.path.stem: face.split for face in read_faces(root).faces}
    assert splits == {"a": "train", "b": "validation", "c": "test"}


def test_split_ignores_root_directory_and_prefers_split_column(tmp_path):
    write_labels(tmp_path / "test/labels.csv", ["a.png"])
    assert read_faces(tmp_path / "test").faces[0].split == "train"
    (tmp_path / "test/labels.csv").write_text("file,x0,y0,split\na.png,3,4,train\n")
    assert read_faces(tmp_path).faces[0].split == "train"


@pytest.mark.parametrize("suffix", [".pts", ".csv", ".json", ".xml"])
@pytest.mark.parametrize(
    ("labels", "images"), [("annotations", "faces"), ("x", "photos"), ("labels/val", "images/val")]
)
def test_images_are_found_in_sibling_directory(suffix, labels, images, tmp_path):
    write_labels(tmp_path / labels / f"labels{suffix}", ["a.png"])
    (tmp_path / images).mkdir(parents=True)
    (tmp_path / labels / "a.png").rename(tmp_path / images / "a.png")
    assert read_faces(tmp_path).faces[0].image.path == tmp_path / images / "a.png"


def test_image_in_two_sibling_directories_raises(tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/labels.csv").write_text("file,x0,y0\na.png,3,4\n")
    for directory in ("large", "small"):
        write_image(tmp_path / directory / "a.png", create_noise(0))
    with pytest.raises(UserError, match=r"matches both large/a\.png and small/a\.png"):
        read_faces(tmp_path)


def test_300vw_frames_are_grouped_by_video(tmp_path):
    for video in ("001", "002"):
        write_labels(tmp_path / video / "annot/*.pts", ["000001.png", "000002.png"])
        (tmp_path / video / "imgs").mkdir()
        for image in list(tmp_path.glob(f"{video}/annot/*.png")):
            image.rename(tmp_path / video / "imgs" / image.name)
    groups = [face.group for face in read_faces(tmp_path).faces]
    assert groups[0] == groups[1] != groups[2] == groups[3]


@pytest.mark.parametrize(
    ("stems", "groups"),
    [
        ([f"20240612_{n:02}" for n in range(16)], 16),
        ([f"trip2024_{n}" for n in range(1, 6)], 5),
        (["other", *(f"trip2024_{n}" for n in range(1, 20))], 20),
        (["123_1", "123_2", "123_1_mirror", "456_1"], 2),
        (["20240612_01", "20240612_01_mirror", "20240612_02"], 2),
    ],
)
def test_numbered_series_has_one_group_per_image(stems, groups, tmp_path):
    write_labels(tmp_path / "labels.csv", [f"{stem}.png" for stem in stems])
    assert len({face.group for face in read_faces(tmp_path).faces}) == groups


@pytest.mark.parametrize("layout", [IBUG, IMM, WFLW])
def test_inferred_layout_requires_matching_shape(layout, tmp_path):
    def read_layout(points, **options):
        write_labels(tmp_path / "labels.csv", ["a.png"], points)
        return read_faces(tmp_path, LabelOptions(**options)).layout

    points = get_face_points(layout)
    assert read_layout(points @ [[0, 1], [-1, 0]] + 300) == read_layout(points * [0.7, 1]) == layout
    for order in (np.roll(range(len(points)), 9), list(layout.mirror_pairs)):
        other = read_layout(points[order])
        assert (other.points[1], other.eye_corners) == (f"point1_of_{len(points)}", None)
    assert layout != IBUG or read_layout(points[np.r_[:36, 42:48, 36:42, 48:68]]) != IBUG
    assert read_layout(points[::-1], check_labels=False) == layout


def test_layout_matches_at_large_yaw():
    x, y = (get_face_points(IBUG) - get_face_points(IBUG).mean(axis=0)).T
    depth, yaw = 80 * np.exp(-(x**2 + y**2) / 4800), np.radians(70)
    assert matches_layout([np.c_[x * np.cos(yaw) + depth * np.sin(yaw), y]], IBUG)
