import gc
from fractions import Fraction

import av
import numpy as np
import pytest

from kp_tf import Landmarker, Tracker, UserError, track_video
from kp_tf.video import TruncatedVideoError, VideoReader
from tests.samples import EYES, create_frame, create_noise, get_eye_centers

NOISE = [np.dstack([create_noise(seed, 48, 64)] * 3).astype(np.uint8) for seed in range(30)]


def write_video(file, frames, codec="libx264", options=None, ticks=None, aspect_ratio=1):
    """`ticks` are the presentation times, in units of 1/25 seconds."""
    with av.open(file, "w", options=options or {}) as video:
        stream = video.add_stream(codec, 25, width=frames[0].shape[1], height=len(frames[0]))
        stream.codec_context.sample_aspect_ratio = Fraction(aspect_ratio)
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return file


def read_times(file):
    with VideoReader(file) as video:
        return [time for _, time in video.read_frames()]


def test_variable_rate_times_reach_the_tracker(tmp_path):
    images = [create_frame(50), create_frame(54), create_frame(58), np.zeros_like(create_frame(0))]
    file = write_video(tmp_path / "a.mp4", images, ticks=[0, 1, 7, 8])
    frames = list(track_video(file, landmarker := Landmarker()))
    summary = [(frame.index, frame.time, len(frame.faces)) for frame in frames]
    assert summary == [(0, 0, 1), (1, 0.04, 1), (2, 0.28, 1), (3, 0.32, 0)]
    decoded = [frame.image for frame in frames[:3]]
    for times, is_equal in (([0, 0.04, 0.28], True), ([0, 0.04, 0.08], False)):
        *_, (face,) = map(Tracker(landmarker), decoded, times, strict=True)
        assert np.array_equal(face.points, frames[2].faces[0].points) is is_equal


def test_sample_aspect_ratio_is_applied(tmp_path):
    image = create_frame(50)
    (frame,) = track_video(write_video(tmp_path / "a.mp4", [image[:, ::2]], aspect_ratio=2))
    assert frame.image.shape == image.shape
    np.testing.assert_allclose(get_eye_centers(frame.faces[0].points), EYES / 2 + [50, 0], atol=4)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "libx264", {"live": "1"}),
        ("a.webm", "libvpx", {"live": "1"}),
        ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.avi", "libx264", {}),
        ("a.wmv", "wmv2", {}),
        ("a.flv", "flv", {}),
        ("a.ts", "libx264", {}),
        ("a.m2ts", "libx264", {}),
        ("a.mpg", "mpeg1video", {}),
        ("a.vob", "mpeg2video", {}),
        ("a.ogv", "libvpx", {"page_duration": "100000"}),
    ],
)
def test_container_is_read_and_its_truncation_detected(tmp_path, name, codec, options):
    file = write_video(tmp_path / name, NOISE, codec, options)
    assert read_times(file) == pytest.approx(np.arange(len(NOISE)) / 25)
    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 3 // 4 | 1])
    with pytest.raises(TruncatedVideoError):
        read_times(file)


def test_time_increases_across_concatenated_recordings(tmp_path):
    file = write_video(tmp_path / "a.mpg", NOISE[:5], "mpeg1video")
    file.write_bytes(2 * file.read_bytes())
    assert read_times(file) == pytest.approx(np.arange(10) / 25)


def test_playlist_does_not_open_other_files(tmp_path):
    write_video(tmp_path / "a.mp4", NOISE[:1])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(UserError, match="cannot read this video"):
        read_times(tmp_path / "list.mp4")


def test_frames_are_freed_without_garbage_collection(tmp_path):
    file = write_video(tmp_path / "a.mp4", NOISE)
    gc.collect(0)
    gc.disable()
    try:
        read_times(file)
        assert gc.collect(0) < len(NOISE)
    finally:
        gc.enable()
