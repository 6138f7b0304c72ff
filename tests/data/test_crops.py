import os

import numpy as np
import pytest

from kp_tf.config.schema import Crop
from kp_tf.data.crops import load_crops
from kp_tf.errors import UserError
from kp_tf.formats import read_faces
from kp_tf.formats.records import FaceRecord
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile
from tests.samples import create_noise, to_image_pixels, write_image, write_pts

CROP = Crop(width=16, height=16, region="box")
FIRST = np.array([0])


@pytest.fixture
def directory(tmp_path):
    write_pts(tmp_path / "a.pts", [[5, 5], [20, 25]])
    return tmp_path


def load_directory_crops(directory, crop=CROP):
    return load_crops(read_faces(directory).faces, crop)


def test_cached_crops_are_not_decoded(directory, monkeypatch):
    first = load_directory_crops(directory)
    monkeypatch.delattr(ImageFile, "decode")
    np.testing.assert_array_equal(
        load_directory_crops(directory).read_images(FIRST), first.read_images(FIRST)
    )


@pytest.mark.parametrize("crop", [CROP, Crop(width=16, height=16)])
def test_changed_label_invalidates_cache(directory, crop):
    before = load_directory_crops(directory, crop)
    write_pts(directory / "a.pts", [[9, 5], [20, 21]])
    after = load_directory_crops(directory, crop)
    np.testing.assert_allclose(
        to_image_pixels(after, after.points), [[[9, 5], [20, 21]]], atol=1e-5
    )
    assert (after.read_images(FIRST) != before.read_images(FIRST)).any() == (crop.region == "box")


def test_changed_image_with_same_size_and_mtime_invalidates_cache(directory):
    (directory / "a.png").unlink()
    images = []
    for seed in (1, 2):
        write_image(directory / "a.bmp", create_noise(seed))
        os.utime(directory / "a.bmp", (0, 0))
        images.append(load_directory_crops(directory).read_images(FIRST))
    assert (images[0] != images[1]).any()


@pytest.mark.parametrize("box", [Box(-10, -10, 25, 25), Box(30, 20, 40, 40), Box(5, 5, 2, 1)])
def test_crop_transform_is_invertible(directory, box):
    face = FaceRecord(ImageFile(directory / "a.png"), np.array([[7.5, 3.25]]), "a", box)
    crops = load_crops([face], CROP, padding=3)
    assert crops.read_images(FIRST).shape == (1, 22, 22, 1)
    np.testing.assert_allclose(to_image_pixels(crops, crops.points), [face.points], atol=1e-5)


@pytest.mark.parametrize("box", [Box(50, 0, 9, 9), Box(5, 5, 3, 0), Box(0, 0, 1e9, 1e9)])
def test_invalid_box_raises(directory, box):
    with pytest.raises(UserError, match=r"a\.png: Box"):
        load_crops([FaceRecord(ImageFile(directory / "a.png"), np.zeros((1, 2)), "a", box)], CROP)


def test_truncated_image_error_names_file(directory):
    (directory / "a.png").write_bytes((directory / "a.png").read_bytes()[:200])
    with pytest.raises(UserError, match=r"a\.png: can(no|')t read"):
        load_directory_crops(directory)
