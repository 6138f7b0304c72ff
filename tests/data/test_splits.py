from pathlib import Path

import pytest

from kp_tf.config.loading import load_config
from kp_tf.config.schema import Crop
from kp_tf.data.crops import load_crops
from kp_tf.data.preparation import prepare_data
from kp_tf.data.splits import find_components, split_crops
from kp_tf.errors import UserError
from kp_tf.formats import read_faces
from tests.samples import create_noise, load_tiny_config, write_image, write_pts

POINTS = [[1, 2], [9, 9]]


def names(crops):
    return {Path(face.image.name).name for face in crops.faces}


def test_components_are_transitive():
    assert sorted(find_components("aabbc", "xyyzw")) == [[0, 1, 2, 3], [4]]


def test_split_keeps_faces_mirrors_and_copies_together(tmp_path):
    for image in range(10):
        for offset, name in enumerate(["{}_1", "{}_2", "{}_1_mirror"]):
            write_pts(tmp_path / f"{name.format(image)}.pts", POINTS, seed=3 * image + offset)
        write_pts(tmp_path / f"{image}copy.pts", POINTS, seed=3 * image)
        write_pts(tmp_path / f"{image}flipped.pts", POINTS)
        write_image(tmp_path / f"{image}flipped.png", create_noise(3 * image + 1)[:, ::-1])
    crops = load_crops(read_faces(tmp_path).faces, Crop(width=8, height=8))

    chosen = []
    for seed in [0, 0, 1, 2, 3]:
        train, validation, *_ = split_crops(crops, {"": 0.3}, seed)
        assert (len(train), len(validation)) == (35, 15)
        assert not {name[0] for name in names(train)} & {name[0] for name in names(validation)}
        chosen.append(names(validation))
    assert chosen[0] == chosen[1] != chosen[2]


def test_majority_group_trains(tmp_path):
    for seed, name in enumerate(["1_1", "1_2", "1_3", "2_1"]):
        write_pts(tmp_path / f"{name}.pts", POINTS, seed)
    crops = load_crops(read_faces(tmp_path).faces, Crop(width=8, height=8))
    assert all(names(split_crops(crops, {"": 0.1}, seed)[1]) == {"2_1.png"} for seed in range(8))


def test_test_directories_are_excluded(tmp_path):
    for seed, name in enumerate(["afw/a", "helen/trainset/b", "helen/TestSet/c", "ibug/d"]):
        write_pts(tmp_path / f"{name}.pts", POINTS, seed)
    data = prepare_data(load_tiny_config(f"data.path={tmp_path}", "augment.flip=false"))
    assert names(data.train) | names(data.validation) == {"a.png", "b.png"}


@pytest.mark.parametrize("count", [2, 68])
def test_unknown_layout_is_not_flipped(count, tmp_path):
    for seed in range(2):
        write_pts(tmp_path / f"{seed}.pts", create_noise(0, 2, count) / 10, seed)
    with pytest.raises(UserError, match="mirror pairs"):
        prepare_data(load_tiny_config(f"data.path={tmp_path}"))


def test_single_face_raises():
    with pytest.raises(UserError, match="each need one"):
        prepare_data(load_tiny_config("data.path=synthetic:1"))


def test_imm_validates_on_people_33_to_40(real_data):
    data = prepare_data(load_config("imm_nose", [f"data.path={real_data / 'imm'}"]))
    assert {int(name[:2]) for name in names(data.validation)} == set(range(33, 41))
    assert {int(name[:2]) for name in names(data.train)} == set(range(1, 33))


def test_kaggle_duplicates_share_a_split(real_kaggle):
    data = prepare_data(load_config("kaggle_cnn", [f"data.path={real_kaggle}"]))
    train, validation = (
        {face.image.text for face in side.faces} for side in (data.train, data.validation)
    )
    assert len(train) < len(data.train)
    assert not train & validation
