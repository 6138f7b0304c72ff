"""Splits that a user marks in a directory name, a column or a YOLO key."""

import pytest

from kp_tf.errors import UserError
from kp_tf.formats import read_faces
from tests.formats.label_files import (
    FACE,
    FACES,
    read_splits,
    write_blank_image,
    write_points,
    write_rows,
    write_table,
    write_text,
    write_yolo,
)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("train_faces", "test_faces", "test"),
        ("TrainImages", "TestImages", "test"),
        ("Training Set", "Validation Set", "validation"),
        ("lab_train/day1", "lab_test/day1", "test"),
        ("train_lab", "test_wild", "test"),
        ("train", "train/hold-out", "test"),
        ("all", "faces_val2017", "validation"),
        ("Ann_Lee", "Val_Kilmer", "train"),
        ("train_station", "driving_test", "train"),
        ("train", "non_test", "train"),
        ("train", "Devin", "train"),
    ],
)
def test_directory_names_mark_splits(first, second, expected, tmp_path):
    for directory, stem in ((first, "a"), (second, "b")):
        write_blank_image(tmp_path / directory / f"{stem}.png")
        write_points(tmp_path / directory / f"{stem}.pts", FACE)
    splits = {face.image.path.stem: face.split for face in read_faces(tmp_path).faces}
    assert splits == {"a": "train", "b": expected}


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("set", ["train", "test"], ["train", "test"]),
        ("Usage", ["Training", "PublicTest"], ["train", "test"]),
        ("data split", ["", " Val "], ["train", "validation"]),
        ("purpose", ["training", "holdout"], ["train", "test"]),
        ("is_test", [0, 1], ["train", "test"]),
        ("isTrain", ["TRUE", "FALSE"], ["train", "test"]),
        ("set", ["indoor", "outdoor"], ["train", "train"]),
        ("status", ["valid", "valid"], ["train", "train"]),
        ("is_valid", [1, 0], ["train", "train"]),
    ],
)
def test_columns_mark_splits(column, cells, expected, tmp_path):
    assert read_splits(write_table(tmp_path, FACES[:2], **{column: cells})) == expected


def test_misspelled_split_raises(tmp_path):
    with pytest.raises(UserError, match="line 3: subset is 'tset'"):
        read_faces(write_table(tmp_path, FACES[:2], subset=["train", "tset"]))


@pytest.mark.parametrize(
    ("entries", "directory", "expected", "is_ignored"),
    [
        ("train: images\ntest: images/b", "b", ["train", "test"], False),
        ("train: images\nvalid: [images/b]", "b", ["train", "validation"], False),
        ("train: images", "test", ["train", "test"], False),
        ("train: images/a\nval: images", "b", ["train", "validation"], True),
        ("train: images\nval: images", "b", ["train", "train"], True),
        ("train: images\nval: images", "test", ["train", "test"], True),
        ("train: images\nval: images\ntest: images/b", "b", ["train", "test"], True),
        ("Train: Train.txt\nValidation: images/b", "b", ["train", "validation"], False),
        ("default: default.txt\nTest: images/b", "b", ["train", "test"], False),
    ],
)
def test_yolo_keys_mark_splits(entries, directory, expected, is_ignored, tmp_path, caplog):
    write_yolo(tmp_path, entries, ["images/a/0.png", f"images/{directory}/1.png"])
    for name in ("Train.txt", "default.txt"):
        write_text(tmp_path / name, "data/images/a/0.png\n")
    assert read_splits(tmp_path) == expected
    assert ("`val` is ignored" in caplog.text) == is_ignored


def test_udacity_tables_find_the_directory_of_their_split(tmp_path):
    for split in ("training", "test"):
        write_blank_image(tmp_path / split / "a.png")
        rows = [["", *range(10)], ["a.png", *FACE.flat]]
        write_rows(tmp_path / f"{split}_frames_keypoints.csv", rows)
    faces = read_faces(tmp_path).faces
    assert {face.split: face.image.path.parent.name for face in faces} == {
        "train": "training",
        "test": "test",
    }
