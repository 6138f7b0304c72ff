import pickle
from dataclasses import replace

import numpy as np
import pytest

from kp_tf import Landmarker, Tracker, UserError
from kp_tf.inference.smoothing import OneEuroFilter
from tests.samples import EYES, create_frame, get_eye_centers, load_portrait


def test_smoothing_removes_two_thirds_of_jitter():
    frames = [create_frame(100, seed=seed) for seed in range(90)]
    raw, smooth = (
        np.array([tracker(frame)[0].points for frame in frames])[30:].std(axis=0).mean()
        for tracker in (Tracker(smooth=False), Tracker())
    )
    assert smooth < raw / 3


def test_tracks_moving_face():
    tracker = Tracker()
    for index, left in enumerate(range(0, 360, 6)):
        (face,) = tracker(create_frame(left, seed=index))
        assert face.id == 0
        np.testing.assert_allclose(get_eye_centers(face.points), EYES / 2 + [left, 0], atol=5)


def test_track_ids_persist_until_timeout():
    tracker = Tracker()

    def get_ids_after(frames, *lefts):
        faces = [tracker(create_frame(*lefts)) for _ in range(frames)][-1]
        return {face.id: round(face.box.center[0] - 131, -2) for face in faces}

    assert get_ids_after(1) == {}
    assert get_ids_after(1, 300) == {0: 300}
    assert get_ids_after(11, 0, 300) == {0: 300, 1: 0}
    assert get_ids_after(1, 0) == {1: 0}
    assert get_ids_after(11, 0, 300) == {0: 300, 1: 0}
    assert get_ids_after(1, 100) == {1: 100}
    assert get_ids_after(40) == {}
    assert get_ids_after(1, 100) == {2: 100}


def test_smoothing_preserves_single_frame_blink():
    (face,) = Landmarker()(create_frame(100))
    closed = face.points.copy()
    closed[[37, 38, 43, 44]] = closed[[41, 40, 47, 46]]
    smoother = OneEuroFilter(face.points, 0, face.layout)
    frames = enumerate([face.points, closed, face.points], 1)
    smoothed = [smoother(points, index / 30, face.box.side) for index, points in frames]
    openness = [replace(face, points=points).eye_openness for points in smoothed]
    assert openness == pytest.approx([face.eye_openness, 0, face.eye_openness], abs=0.01)


def test_tracker_accepts_model_name_and_pickles_its_state():
    tracker = Tracker("accurate")
    tracker(create_frame(100))
    instances = tracker, pickle.loads(pickle.dumps(tracker))
    np.testing.assert_array_equal(
        *(instance(create_frame(104))[0].points for instance in instances)
    )
    with pytest.raises(UserError, match="fps must be"):
        Tracker(fps=0)


@pytest.mark.parametrize("model", ["mobile", "accurate"])
def test_score_is_stable_on_still_image(model):
    tracker, frame = Tracker(model, fps=10), create_frame(100)
    assert np.ptp([tracker(frame)[0].score for _ in range(5)]) < 0.04


def test_max_faces_limits_track_count():
    tracker = Tracker(Landmarker(max_faces=1))
    assert {len(tracker(create_frame(0, 300))) for _ in range(15)} == {1}


def test_full_tracker_confirms_its_face_beyond_detection_timeout():
    tracker, frame = Tracker(Landmarker(max_faces=1), fps=2), load_portrait()
    for _ in range(8):
        tracker(frame)
    assert (tracker.next_id, tracker.lost_tracks, tracker.tracks[0].last_detected) == (1, [], 3.5)
