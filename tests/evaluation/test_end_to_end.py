import json

import numpy as np
import pytest

from kp_tf import Landmarker, UserError, evaluate_model
from tests.samples import create_frame, write_image


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    """Labels one of two faces 5 px from its prediction, and a face where there is none."""
    directory = tmp_path_factory.mktemp("labels")
    write_image(directory / "two.png", frame := create_frame(10, 330))
    write_image(directory / "none.png", create_frame())
    points = (Landmarker()(frame)[0].points + np.array([3, 4])).tolist()
    lines = (json.dumps({"file": name, "points": points}) for name in ("two.png", "none.png"))
    (directory / "labels.jsonl").write_text("\n".join(lines))
    return directory / "labels.jsonl"


def test_detect_scores_predict_output_and_counts_missed_faces(labels):
    scores = evaluate_model("mobile", labels, all_faces=True, detect=True)
    counts = [scores[key] for key in ("boxes", "faces", "found", "other_detections", "nme_faces")]
    assert counts == ["detections", 2, 50, 1, 1]
    assert scores["mae_px"] == pytest.approx(3.5, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "text"),
    [([], "labeled box"), (["--extents"], "the extent"), (["--detect"], "that predict detects")],
)
def test_evaluate_states_its_boxes(cli, labels, flags, text):
    first_line = cli("evaluate", "mobile", "--data", labels, "--all", *flags)[1].splitlines()[0]
    assert first_line.startswith("Boxes: ")
    assert text in first_line


def test_detect_rejects_extents(labels):
    with pytest.raises(UserError, match="--extents has no effect"):
        evaluate_model("mobile", labels, detect=True, extents=True)
