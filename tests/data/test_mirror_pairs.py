import numpy as np
import pytest

from kp_tf.config.loading import load_config
from kp_tf.data.mirror_pairs import infer_mirror_pairs, parse_mirror_pairs
from kp_tf.data.preparation import prepare_data
from kp_tf.errors import UserError
from kp_tf.inference.networks import ModelFile
from kp_tf.layouts import IBUG, Layout, get_layout_by_count

SHAPE = np.array(ModelFile("mobile").metadata.mean_shape)
RANDOM = np.random.default_rng(0)
FACES = SHAPE + RANDOM.normal(0, 0.5, (40, 68, 2)) + RANDOM.normal(0, 3, (40, 1, 2))


def unnamed(count):
    return Layout(tuple(map(str, range(count))))


def test_pairs_are_inferred_in_any_order():
    order = np.random.default_rng(1).permutation(68).tolist()
    assert infer_mirror_pairs(unnamed(68), FACES[:, order], 128) == IBUG.select(order).mirror_pairs


def test_contradicted_pairs_are_rejected():
    order = [*range(42), 45, 46, 47, 42, 43, 44, *range(48, 68)]
    assert infer_mirror_pairs(IBUG, FACES[:, order], 128) == IBUG.select(order).mirror_pairs


def test_names_suffice_for_one_face():
    layout = Layout(("LeftEye", "nose", "RightEye", "mouth_r", "mouth_l"))
    assert infer_mirror_pairs(layout, FACES[:1, [45, 30, 36, 48, 54]], 128) == (2, 1, 0, 4, 3)


@pytest.mark.parametrize(
    ("layout", "points"),
    [
        (unnamed(4), [36, 45, 30, 48]),
        (unnamed(2), [36, 39]),
        (get_layout_by_count(1), [30]),
        (Layout(("left_nostril", "nose_tip")), [34, 30]),
    ],
)
def test_unpaired_point_gives_no_pairs(layout, points):
    assert infer_mirror_pairs(layout, FACES[:, points], 128) is None


def test_ambiguous_points_give_no_pairs():
    faces = np.concatenate([FACES[:, [36, 45, 30]], FACES[::-1, [36, 45]]], axis=1)
    faces[:, 3:] += FACES[:, [30]] - FACES[::-1, [30]]
    assert infer_mirror_pairs(unnamed(5), faces, 128) is None


def test_explicit_pairs_are_parsed():
    layout = Layout(("a", "b", "c"))
    assert parse_mirror_pairs(layout, [["a", 2]]) == (2, 1, 0)
    for pairs in ([["a", "d"]], [[0, 1], [1, 2]]):
        with pytest.raises(UserError, match=r"data\.mirror"):
            parse_mirror_pairs(layout, pairs)


@pytest.mark.parametrize("name", ["imm", "300w/afw", "kaggle"])
def test_real_labels_give_known_pairs(name, real_data, real_kaggle):
    path = real_kaggle if name == "kaggle" else real_data / name
    settings = [f"data.path={path}", "crop.region=box"][: 1 + (name != "kaggle")]
    data = prepare_data(load_config("quickstart", settings))
    nameless = unnamed(len(data.layout.points))
    assert infer_mirror_pairs(nameless, data.train.points, 48) == data.layout.mirror_pairs
