import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from kp_tf import Landmarker
from kp_tf.geometry import Box
from kp_tf.inference.detector import Detection
from kp_tf.inference.predictor import Predictions
from kp_tf.inference.search import Match, MatchSet
from tests.inference.test_landmarker import create_group_image

REAL = Box(100, 100, 200, 200), 0, 0.95, 0.78
# Boxes, rolls, scores and fits, and whether each is a second detection of `REAL`.
RIVALS = {
    "inverted on the chin": (Box(100, 200, 190, 190), math.pi, 0.6, 0.55, True),
    "poor fit around it": (Box(0, 0, 440, 440), 1, 0.75, 0.3, True),
    "same box": (Box(110, 110, 200, 200), 0, 0.9, 0.7, True),
    "partly hidden neighbor": (Box(220, 100, 190, 190), 0, 0.6, 0.4, False),
    "clear face in a corner": (Box(100, 260, 40, 40), 0, 0.9, 0.7, False),
}


def create_match(box, roll, score, fit):
    return Match(Detection(box, roll), box, score, fit, Predictions(None, None, None))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("name", RIVALS)
def test_second_detection_of_one_head_is_dropped_in_any_order(name, step):
    *rival, is_duplicate = RIVALS[name]
    matches = MatchSet(None)
    for fields in [REAL, rival][::step]:
        matches.add(create_match(*fields))
    expected = {REAL[0]} if is_duplicate else {REAL[0], rival[0]}
    assert {match.box for match in matches.get_largest()} == expected


def test_doubtful_face_ends_search_only_for_distant_proposals():
    matches, distant, nested = MatchSet(1), Detection(Box(900, 0, 300, 300)), Detection(REAL[0])
    matches.add(create_match(*RIVALS["poor fit around it"][:4]))
    assert matches.select_batch([distant, nested]) == [nested]


def test_single_face_search_verifies_only_largest_of_group(monkeypatch):
    image, eyes = create_group_image([60, 62, 78, 58, 64, 56])
    landmarker, crop_counts = Landmarker(max_faces=1), []
    network = landmarker.predictor.network

    def count_crops(crops):
        crop_counts.append(len(crops))
        return network(crops)

    monkeypatch.setattr(landmarker.predictor, "network", count_crops)
    (face,) = landmarker(image)
    assert math.dist(face.box.center, eyes[2].mean(axis=0)) < 30
    assert sum(crop_counts) == landmarker.predictor.passes


def test_other_model_gets_verifier_box_and_roll():
    """A one-pass model cannot correct a detection that is too large and 30 degrees off."""
    image, eyes = create_group_image([180])
    landmarker = Landmarker(passes=1, mirror=True)
    detections = [Detection(Box(135, 120, 260, 260), math.radians(30))]
    (face,) = replace(landmarker.search, detector=lambda _: detections).find_faces(
        np.asarray(image), None
    )
    np.testing.assert_allclose(face.points[36:48].reshape(2, 6, 2).mean(axis=1), eyes[0], atol=5)


@pytest.mark.parametrize("name", ["01-1m", "08-3f"])
@pytest.mark.parametrize("max_faces", [None, 1])
def test_rolled_head_yields_one_face(real_data, name, max_faces):
    image = Image.open(real_data / f"imm/{name}.jpg")
    (face,) = Landmarker(max_faces=max_faces)(image.rotate(225, Image.BICUBIC, expand=True))
    assert face.pose.roll == pytest.approx(135, abs=15)
