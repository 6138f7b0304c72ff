import json

import numpy as np
import pytest

from kp_tf.config.schema import Crop
from kp_tf.layouts import SYNTHETIC, get_layout_by_count
from tests.samples import PORTRAIT, create_noise, save_fixed_model, write_image

POINTS = np.arange(10.0).reshape(5, 2)
HEADER = "file,left,top,width,height\n"


@pytest.fixture
def predict(cli, tmp_path):
    crop = Crop(width=16, height=16, region="box", margin=0)
    save_fixed_model(tmp_path, SYNTHETIC, crop, POINTS)
    write_image(tmp_path / "photos/black.png", 0 * create_noise(0))

    def run(table, *options):
        (tmp_path / "boxes.csv").write_text(table)
        return cli("predict", "--model", tmp_path, "--boxes", tmp_path / "boxes.csv", *options)

    return run


def test_each_box_yields_one_face_in_image_coordinates(predict, tmp_path):
    table = HEADER + "photos/black.png,10,4,32,32\nphotos\\black.png,-5,4,32,32\n"
    assert predict(table, "--out", tmp_path / "out.jsonl")[0] == 0
    text = (tmp_path / "out.jsonl").read_text()
    assert predict(table)[1] == text
    assert list(map(json.loads, text.splitlines())) == [
        {
            "file": str(tmp_path / "photos/black.png"),
            "face": face,
            "box": [left, 4, 32, 32],
            "score": 0.5,
            "names": list(SYNTHETIC.points),
            "points": (2 * (POINTS + 0.5) + [left, 4]).tolist(),
            "confidence": [0.5] * 5,
        }
        for face, left in enumerate([10, -5])
    ]


def test_crops_fail_once_if_model_lacks_alignment_points(cli, tmp_path):
    save_fixed_model(tmp_path, get_layout_by_count(5), Crop(width=16, height=16), POINTS)
    status, _, errors = cli(
        "predict", PORTRAIT, "gone.png", "--model", tmp_path, "--crops", tmp_path
    )
    assert (status, errors.count("error: "), "aligning a face needs" in errors) == (2, 1, True)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.png,1,2,3,4", "gone.png: can't read this image (No such file"),
        ("photos/black.png,1,,3,4", "line 2: missing value for top"),
        ("photos/black.png,1,2,wide,4", "line 2: width is 'wide'"),
        ("photos/black.png,100,2,3,4", "outside the 40x30 image"),
    ],
)
def test_invalid_box_row_is_reported(predict, row, message):
    status, _, errors = predict(HEADER + row)
    assert status == 2
    assert message in errors
