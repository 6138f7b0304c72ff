import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data as samples

from kp_tf import Landmarker, UserError
from kp_tf.config.loading import load_config
from kp_tf.data.preparation import prepare_data
from kp_tf.formats import read_faces
from kp_tf.formats.synthetic import generate_faces
from kp_tf.geometry import Box
from kp_tf.images.hashes import ImageHashes, ImageHashSet, create_thumbnail
from kp_tf.images.loading import ImageFile
from kp_tf.layouts import IBUG, IMM, KAGGLE, WFLW
from kp_tf.layouts.conversion import LayoutConverter
from tests.samples import EYES, get_tiny_arguments, load_portrait, load_tiny_config, write_image

SYNTHETIC_FACES = generate_faces("synthetic:40").faces
NAMES = ["right_eye", "left_eye", "nose", "mouth_right", "mouth_left"]


def write_synthetic_faces(directory, numbers, names=NAMES, zoom=1, split="train"):
    rows = []
    directory.mkdir()
    for number in numbers:
        image = Image.fromarray(SYNTHETIC_FACES[number].image.decode()).resize([128 * zoom] * 2)
        image.save(directory / f"{number}.jpg", quality=90)
        points = SYNTHETIC_FACES[number].points[list(map(NAMES.index, names))]
        rows.append([f"{number}.jpg", split, *(zoom * (points + 0.5) - 0.5).flat])
    columns = ["file", "split", *(f"{name}_{axis}" for name in names for axis in "xy")]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "labels.csv", index=False)
    return str(directory)


def sources(*entries):
    return f"data.sources={json.dumps(entries)}"


def numbers(crops):
    return {Path(face.image.name).stem for face in crops.faces}


def write_wider(directory, photos):
    lines = []
    for name, (pixels, boxes) in photos.items():
        write_image(directory / "WIDER_train/images/0--Event" / name, pixels)
        lines += [f"0--Event/{name}", str(len(boxes)), *(boxes or ["0 0 0 0 0 0 0 0 0 0 "])]
    (directory / "wider_face_split").mkdir()
    (directory / "wider_face_split/wider_face_train_bbx_gt.txt").write_text("\n".join(lines))
    return str(directory)


@given(st.integers(0, 1000), st.sampled_from([WFLW, IMM, KAGGLE]))
def test_shared_points_round_trip_between_layouts(seed, layout):
    points = np.random.default_rng(seed).normal(size=(68, 2))
    back = LayoutConverter(layout, IBUG)(LayoutConverter(IBUG, layout)(points))
    shared = ~np.isnan(back[:, 0])
    assert shared.sum() == {WFLW: 60, IMM: 9, KAGGLE: 11}[layout]
    np.testing.assert_allclose(back[shared], points[shared])


@pytest.mark.parametrize("layout", [WFLW, IMM, KAGGLE])
def test_layout_conversion_commutes_with_mirroring(layout):
    points, convert = (
        np.arange(2.0 * len(layout.points)).reshape(-1, 2) ** 2,
        LayoutConverter(layout, IBUG),
    )
    mirrored = convert(points[list(layout.mirror_pairs)])
    np.testing.assert_allclose(mirrored, convert(points)[list(IBUG.mirror_pairs)])


def test_wflw_conversion_matches_reference_scorer(real_data):
    as_68 = runpy.run_path(str(real_data.parent / "score_wild.py"))["as_68"]
    points = np.random.default_rng(0).normal(size=(98, 2))
    np.testing.assert_allclose(LayoutConverter(WFLW, IBUG)(points), as_68(points))


def test_sources_are_masked_scored_and_logged_separately(cli, tmp_path):
    full = write_synthetic_faces(tmp_path / "full", range(20))
    eyes = write_synthetic_faces(tmp_path / "eyes", range(20, 40), ["left_eye", "right_eye"])
    setting = sources({"path": full}, {"path": eyes, "weight": 2})
    part = prepare_data(load_tiny_config(setting)).train.filter_source("eyes")
    assert np.isnan(part.points[:, 2:]).all()
    assert (part.points[:, 0, 0] < part.points[:, 1, 0]).all()

    status, output, _ = cli("train", *get_tiny_arguments(setting), "--out", run := tmp_path / "run")
    assert (status, "On eyes" in output) == (0, True)
    scores = json.loads((run / "metrics.json").read_text())["sources"]
    assert {name: len(one["error_by_point_px"]) for name, one in scores.items()} == {
        "full": 5,
        "eyes": 2,
    }
    last = pd.read_csv(run / "history.csv").iloc[-1]
    pooled = (5 * last["val_full/loss"] + 2 * last["val_eyes/loss"]) / 7
    assert last["val_loss"] == pytest.approx(pooled) == last["val_loss_points"]
    assert last["loss_confidence"] > 0
    page = (run / "report.html").read_text()
    assert ("eyes" in page, str(tmp_path) in page) == (True, False)


def test_reencoded_image_shares_split_across_sources(tmp_path):
    first = write_synthetic_faces(tmp_path / "first", range(30))
    second = write_synthetic_faces(tmp_path / "second", range(10, 40), zoom=2)
    tested = write_synthetic_faces(tmp_path / "tested", range(8, 12), split="test")
    write_synthetic_faces(tmp_path / "more", [0, 1])
    with open(f"{tested}/labels.csv", "a") as labels:
        for row in (tmp_path / "more/labels.csv").read_text().splitlines()[1:]:
            labels.write(f"../more/{row}\n")
    entries = ({"path": path} for path in (first, second, tested))
    data = prepare_data(load_tiny_config(sources(*entries), "data.validation_share=0.3"))
    assert not numbers(data.train) & numbers(data.validation)
    assert numbers(data.train.concatenate(data.validation)) == set(
        map(str, {*range(40)} - {8, 9, 10, 11})
    )


@pytest.mark.parametrize(("zoom", "quality"), [(1, 95), (0.5, 70), (2, 85)])
def test_hash_survives_rescaling_and_reencoding(tmp_path, zoom, quality):
    def hashes(pixels):
        grayscale = np.asarray(Image.fromarray(pixels).convert("L"))
        return ImageHashes.from_image(grayscale, create_thumbnail(grayscale))

    known = ImageHashSet([hashes(load_portrait()).perceptual])
    size = round(512 * zoom), round(600 * zoom)
    Image.fromarray(load_portrait()).resize(size).save(tmp_path / "copy.jpg", quality=quality)
    copy = ImageFile(tmp_path / "copy.jpg").decode()
    others = samples.astronaut(), load_portrait()[80:], load_portrait() // 2
    found = [hashes(one) in known for one in (copy, copy[:, ::-1].copy(), *others)]
    assert found == [True, True, False, False, False]


def test_overrides_replace_and_address_sources():
    own = load_config("face_detector", ["data.path=x"]).data
    assert ([one.path for one in own.all_sources], own.terms) == (["x"], None)
    assert load_config("face_detector", ["data.terms=Ours", "data.path=x"]).data.terms == "Ours"
    config = load_config("face_detector", ["data.sources.wider.path=a", "data.sources.1.weight=2"])
    assert (config.data.sources[0].path, config.data.sources[1].weight) == ("a", 2)
    with pytest.raises(UserError, match="did you mean 'wider'"):
        load_config("face_detector", ["data.sources.wide.path=a"])
    with pytest.raises(UserError, match="'a' is taken"):
        load_tiny_config(sources({"path": "x/a"}, {"path": "y/a"}))


def test_wider_keeps_empty_images_and_drops_empty_boxes(tmp_path):
    boxes = ["5 6 20 30 0 0 0 0 0 0", "9 9 4 4 2 0 0 1 0 0", "7 7 0 5 0 0 0 0 0 0", "7 7 -2 5"]
    blank = np.zeros((50, 50), np.uint8)
    faces = read_faces(write_wider(tmp_path, {"a.png": (blank, []), "b.png": (blank, boxes)})).faces
    assert [(Path(face.image.name).name, face.box, face.ignored) for face in faces] == [
        ("a.png", None, False),
        ("b.png", Box(5, 6, 20, 30), False),
        ("b.png", Box(9, 9, 4, 4), True),
    ]


def test_teacher_labels_confident_boxes_and_unlabeled_images(tmp_path):
    (face,) = Landmarker("accurate")(load_portrait())
    rows = []
    for number in range(4):
        write_image(
            tmp_path / f"own/{number}.png", load_portrait()[: 500 + 30 * number] // (1 + number)
        )
        rows.append([f"{number}.png", *face.points.flat])
    columns = ["file", *(f"{axis}{index}" for index in range(68) for axis in "xy")]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "own/labels.csv", index=False)
    write_image(tmp_path / "bare/face.png", load_portrait()[:400, :450])
    write_image(tmp_path / "bare/coffee.png", samples.coffee())
    photos = {"a.png": (load_portrait()[:, :400], ["175 115 180 220", "20 430 120 150", "0 0 9 9"])}
    boxed = write_wider(tmp_path / "boxed", photos)
    setting = sources(
        {"path": str(tmp_path / "own")},
        {"path": str(tmp_path / "bare"), "validation_share": 0},
        {"path": boxed, "boxes": "forehead", "validation_share": 0},
    )
    data = prepare_data(load_config("finetune", [setting, "train.teacher={model: mobile}"]))
    for name in ("bare", "boxed"):
        (pseudo_labeled,) = data.train.filter_source(name).faces
        assert np.nanmean(abs(pseudo_labeled.points - face.points)) < 3
        assert np.nanmean(pseudo_labeled.points[36:48].reshape(2, 6, 2), axis=1) == pytest.approx(
            EYES, abs=6
        )
    assert data.get_validated_sources() == ["own"]
    with pytest.raises(UserError, match="found no labels"):
        prepare_data(load_config("finetune", [setting]))
