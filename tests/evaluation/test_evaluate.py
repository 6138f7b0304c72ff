import json
import runpy

import keras
import numpy as np
import pandas as pd
import pytest

from kp_tf.config.schema import Crop
from kp_tf.data.crops import load_crops
from kp_tf.formats import read_faces
from kp_tf.formats.kaggle import BOTH_CONVENTIONS
from kp_tf.geometry import Box, compute_crop_matrix, transform_points
from kp_tf.layouts import IBUG, KAGGLE, WFLW
from tests.samples import (
    create_noise,
    format_pixels,
    get_face_points,
    get_tiny_arguments,
    save_fixed_model,
    to_image_pixels,
    write_image,
)

BOX_CROP = Crop(width=16, height=16, region="box", margin=0)


@pytest.fixture
def kaggle_directory(tmp_path):
    points = np.arange(30.0).reshape(15, 2)
    points[10] = [-20, 120]
    save_fixed_model(tmp_path, KAGGLE, Crop(width=96, height=96), points)
    black, white = (" ".join([level] * 96 * 96) for level in ("0", "255"))
    (tmp_path / "test.csv").write_text(
        f"ImageId,Image\n7,{white}\n3,{black}\n5,{format_pixels(0)}\n"
    )
    (tmp_path / "IdLookupTable.csv").write_text(
        "RowId,ImageId,FeatureName,Location\n1,3,right_eye_center_y\n2,7,right_eye_center_y\n"
        "3,5,nose_tip_x\n4,5,nose_tip_y\n"
    )
    return tmp_path


def submit(cli, model, data):
    status, _, errors = cli("submit", model, "--data", data, "--out", model / "out.csv")
    assert status == 0, errors
    return pd.read_csv(model / "out.csv")


def test_kaggle_submission_follows_lookup_table_and_is_clipped(cli, kaggle_directory):
    table = submit(cli, kaggle_directory, kaggle_directory)
    assert table.to_dict("list") == {"RowId": [1, 2, 3, 4], "Location": [3, 4, 0, 95]}


def test_kaggle_convention_follows_requested_points(cli, kaggle_directory):
    points = np.repeat([[10.0, 10], [50, 50]], [15, 4], axis=0)
    save_fixed_model(kaggle_directory, BOTH_CONVENTIONS, Crop(width=96, height=96), points)
    (kaggle_directory / "IdLookupTable.csv").write_text(
        "RowId,ImageId,FeatureName\n1,3,nose_tip_x\n2,7,nose_tip_x\n3,3,mouth_left_corner_y\n"
    )
    assert submit(cli, kaggle_directory, kaggle_directory)["Location"].tolist() == [10, 51, 10]


def test_course_submission_orders_images_points_axes(cli, tmp_path):
    points = np.arange(136.0).reshape(68, 2)
    save_fixed_model(tmp_path, IBUG, BOX_CROP, points)
    write_image(tmp_path / "black.png", 0 * create_noise(0))
    box = "<image file='black.png'><box left='{}' top='4' width='32' height='32'/></image>"
    (tmp_path / "test.xml").write_text(f"<images>{box.format(10)}{box.format(-5)}</images>")
    table = submit(cli, tmp_path, tmp_path / "test.xml")
    expected = [2 * (points + 0.5) + [left, 4] for left in (10, -5)]
    assert table["Id"].tolist() == list(range(272))
    np.testing.assert_allclose(table["Predicted"], np.ravel(expected))


def test_submission_does_not_overwrite_other_files(cli, kaggle_directory):
    test = kaggle_directory / "test.csv"
    assert cli("submit", kaggle_directory, "--data", kaggle_directory, "--out", test)[0] == 2
    submit(cli, kaggle_directory, kaggle_directory).iloc[::-1].to_csv(
        kaggle_directory / "out.csv", index=False
    )
    edited = cli(
        "submit",
        kaggle_directory,
        "--data",
        kaggle_directory,
        "--out",
        kaggle_directory / "out.csv",
    )
    assert "was changed" in edited[2]
    assert test.read_text().startswith("ImageId")


@pytest.mark.parametrize(
    ("row", "message"),
    [("5,9,nose_tip_x", "no such ImageId"), ("5,3,nose_x", "'nose_tip_x'"), (",3,a", "RowId")],
)
def test_invalid_lookup_row_is_named(cli, kaggle_directory, row, message):
    with (kaggle_directory / "IdLookupTable.csv").open("a") as file:
        file.write(row)
    out = kaggle_directory / "out.csv"
    status, _, errors = cli("submit", kaggle_directory, "--data", kaggle_directory, "--out", out)
    assert status == 2
    assert "IdLookupTable.csv, line 6" in errors
    assert message in errors


def test_evaluate_excludes_training_faces(cli, tmp_path):
    cli("train", *get_tiny_arguments("crop.region=box", "data.points=[0, 1]"), "--out", tmp_path)
    validation = json.loads((tmp_path / "metrics.json").read_text())["validation"]
    evaluate = ["evaluate", tmp_path, "--data", "synthetic:40", "--json"]
    scores = json.loads(cli(*evaluate)[1])
    assert scores["faces"] == validation["faces"] == 4
    assert scores["mse"] == pytest.approx(validation["mse"], rel=1e-3)
    assert json.loads(cli(*evaluate, "--all")[1])["faces"] == 40


def test_evaluate_scores_shared_points_from_either_box(cli, tmp_path):
    points = get_face_points(WFLW)
    extent = Box.from_points(points)
    save_fixed_model(
        tmp_path,
        IBUG,
        BOX_CROP,
        transform_points(compute_crop_matrix(BOX_CROP, extent), get_face_points(IBUG)),
    )
    write_image(tmp_path / "a.png", 0 * create_noise(0, 300, 300))
    box = [
        extent.left + 10,
        extent.top,
        extent.left + extent.width + 10,
        extent.top + extent.height,
    ]
    fields = [*points.flat, *box, *[0] * 6, "a.png"]
    (tmp_path / "list.txt").write_text(" ".join(map(str, fields)))
    for flags, error in (([], 10), (["--extents"], 0)):
        scores = json.loads(cli("evaluate", tmp_path, "--data", tmp_path, "--json", *flags)[1])
        assert len(by_point := scores["error_by_point_px"]) == 68
        assert by_point["ibug30_nose"] == pytest.approx(error, abs=0.01)


def test_incompatible_or_damaged_model_is_rejected(cli, kaggle_directory):
    evaluate = ["evaluate", kaggle_directory, "--data", "synthetic:4"]
    assert "not among the data's 5" in cli(*evaluate)[2]
    (kaggle_directory / "model.keras").write_text("half a file")
    assert "damaged" in cli(*evaluate)[2]


def test_scores_match_reference_scorer(cli, real_data, tmp_path):
    reference = runpy.run_path(str(real_data.parent / "score.py"))
    face_set = read_faces(real_data / "300w")
    mean_shape = load_crops(face_set.filter_labeled("train").faces[:50], BOX_CROP).points.mean(
        axis=0
    )
    save_fixed_model(tmp_path, IBUG, BOX_CROP, mean_shape - 0.5)
    crops = load_crops(face_set.filter_labeled("test").faces, BOX_CROP)
    model = keras.saving.load_model(tmp_path / "model.keras")
    predicted = to_image_pixels(
        crops, model(crops.read_images(range(len(crops))))["points"].numpy()
    )
    (tmp_path / "faces.jsonl").write_text(
        "\n".join(
            json.dumps({"file": face.image.name, "points": points.tolist()})
            for face, points in zip(crops.faces, predicted, strict=True)
        )
    )
    # The reference leaves faces that are far off out of its NME; widen that so all count.
    reference["score_300w"].__globals__["OTHER_FACE_NME"] = np.inf
    expected = reference["score_300w"](tmp_path / "faces.jsonl", real_data / "300w")
    scores = json.loads(cli("evaluate", tmp_path, "--data", real_data / "300w", "--json")[1])
    assert expected["auc_at_8"] > 0
    for key in ("faces", "nme", "auc_at_8", "failures_at_8"):
        assert scores[key] == pytest.approx(expected[key], abs=1e-3)
