"""Copies of an image share a split and count as seen. Distinct images do neither."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kp_tf.data.copies import load_fingerprints
from kp_tf.data.crops import find_seen_faces
from kp_tf.data.preparation import prepare_data, split_data
from kp_tf.data.sources import read_sources
from kp_tf.data.splits import identify_images
from kp_tf.errors import UserError
from kp_tf.formats import read_faces
from kp_tf.formats.records import FaceRecord
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile
from kp_tf.report.inspection import describe_dataset, list_splits
from tests.data.test_sources import NAMES, SYNTHETIC_FACES
from tests.samples import PORTRAIT, load_portrait, load_tiny_config

FACE_BOX = Box(175, 150, 180, 180)
# The `trained_on` entry of the portrait in a model of 0.2.0.
PORTRAIT_HASH = "69fc5768a3931054384d3b"


def write_dataset(directory, entries):
    """Writes (name, face index, split, scale, quality) entries as frames of one fixed camera."""
    directory.mkdir(exist_ok=True)
    rows = []
    for name, index, split, scale, quality in entries:
        face, frame = SYNTHETIC_FACES[index], Image.fromarray(load_portrait()).convert("L")
        frame.paste(Image.fromarray(face.image.decode()).crop((32, 32, 96, 96)), (32, 32))
        size = round(scale * frame.width), round(scale * frame.height)
        frame.resize(size).save(directory / f"{name}.jpg", quality=quality)
        rows.append([f"{name}.jpg", split, *(scale * (face.points + 0.5) - 0.5).flat])
    columns = ["file", "split", *(f"{name}_{axis}" for name in NAMES for axis in "xy")]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "labels.csv", index=False)
    return str(directory)


def list_originals(indices, split="train"):
    return [(f"{index}-{split}", index, split, 1, 95) for index in indices]


def list_copies(indices, split="train"):
    variants = {"exact": (1, 95), "resaved": (1, 70), "resized": (0.75, 90)}
    return [
        (f"{i}-{name}", i, split, *values) for i in indices for name, values in variants.items()
    ]


def get_face_indices(crops):
    return {int(Path(face.image.name).name.partition("-")[0]) for face in crops.faces}


def load_sources_config(*paths):
    sources = json.dumps([{"path": path, "check_labels": False} for path in paths])
    return load_tiny_config(f"data.sources={sources}", "augment.flip=false")


def save_face(file, pixels, box):
    Image.fromarray(pixels).save(file, quality=85)
    return FaceRecord(ImageFile(file), np.empty((0, 2)), file.name, box)


def test_copies_within_a_source_share_a_split(tmp_path):
    path = write_dataset(tmp_path, list_originals(range(8)) + list_copies(range(8)))
    data = prepare_data(load_sources_config(path))
    assert (len(data.train), len(data.validation)) == (28, 4)
    assert not get_face_indices(data.train) & get_face_indices(data.validation)
    assert list(map(len, data.copy_groups)) == [4] * 8


def test_copies_of_test_images_are_skipped_and_reported(tmp_path, caplog):
    entries = list_originals(range(2, 8)) + list_copies([0]) + list_copies([1], "validation")
    config = load_sources_config(write_dataset(tmp_path, entries + list_originals([0, 1], "test")))
    data = prepare_data(config)
    assert get_face_indices(data.train.concatenate(data.validation)) == set(range(2, 8))
    assert "Skipped 6 faces (a test image, or a copy of one)" in caplog.text
    face_sets = read_sources(config)
    data = split_data(config, face_sets)
    text = "\n".join(describe_dataset(face_sets, data))
    assert "5 train, 1 validation, 2 test" in text
    assert all(f"    {tmp_path / name}.jpg" in text for name, *_ in list_copies([0, 1]))
    splits = [line.partition("\t")[0] for line in list_splits(face_sets, data)]
    assert splits == ["train"] * 5 + ["validation"] + ["test"] * 2


def test_only_copies_of_test_images_raises(tmp_path):
    path = write_dataset(tmp_path, list_copies([0]) + list_originals([0], "test"))
    with pytest.raises(UserError, match="All 3 training and validation faces are in test images"):
        prepare_data(load_sources_config(path))


def test_unreadable_test_image_does_not_stop_training(tmp_path):
    path = write_dataset(tmp_path, list_originals(range(4)) + list_originals([4], "test"))
    (tmp_path / "4-test.jpg").write_bytes(b"")
    assert len(prepare_data(load_sources_config(path)).train) == 3


def test_fixed_camera_images_are_distinct_in_splits_and_trained_on(tmp_path, caplog):
    first = write_dataset(tmp_path / "first", list_originals(range(20)))
    entries = list_originals(range(20, 22)) + list_originals(range(22, 40), "test")
    second = write_dataset(tmp_path / "second", entries)
    data = prepare_data(config := load_sources_config(first, second))
    assert (len(data.train) + len(data.validation), data.copy_groups, caplog.text) == (22, [], "")

    metadata, trained = data.create_metadata(config), get_face_indices(data.train)
    assert len(metadata.trained_on) == len(trained)
    entries = list_copies([*range(4), *range(22, 28)])
    faces = read_faces(write_dataset(tmp_path / "copies", entries)).faces
    assert find_seen_faces(faces, metadata).tolist() == [i in trained for _, i, *_ in entries]


def test_mirrored_copy_with_other_labels_matches_but_edited_face_does_not(tmp_path):
    portrait, edited = load_portrait(), load_portrait().copy()
    edited[184:196, 210:236] = edited[204:216, 210:236]
    faces = [
        save_face(tmp_path / "original.png", portrait, FACE_BOX),
        save_face(tmp_path / "mirrored.jpg", portrait[:, ::-1], Box(20, 400, 90, 90)),
        save_face(tmp_path / "unlabeled.jpg", portrait, None),
        save_face(tmp_path / "eye_covered.png", edited, FACE_BOX),
    ]
    image_ids = identify_images(faces, load_fingerprints(faces))
    assert (image_ids == image_ids[0]).tolist() == [True, True, True, False]


def test_dark_images_are_distinct(tmp_path):
    faces = [
        save_face(tmp_path / f"{index}.png", face.image.decode() // 64, face.box)
        for index, face in enumerate(SYNTHETIC_FACES)
    ]
    assert len(set(identify_images(faces, load_fingerprints(faces)))) == len(faces)


def test_perceptual_hash_of_released_models_is_matched(tmp_path):
    config = load_tiny_config()
    metadata = prepare_data(config).create_metadata(config)
    metadata.trained_on.append(PORTRAIT_HASH)
    faces = [
        FaceRecord(ImageFile(PORTRAIT), np.empty((0, 2)), "", FACE_BOX),
        save_face(tmp_path / "cropped.png", load_portrait()[80:], FACE_BOX),
    ]
    assert find_seen_faces(faces, metadata).tolist() == [True, False]
