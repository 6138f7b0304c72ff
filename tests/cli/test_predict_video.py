from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.samples import EYES, create_frame, get_eye_centers, parse_json_lines


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_video(name, frames, rotation=0, mirrored=False, audio_seconds=0):
    options = {"movflags": "faststart"} if name.endswith("mp4") else {}
    with av.open(name, "w", options=options) as video:
        stream = video.add_stream("libx264", Fraction(25), {"preset": "superfast"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.set_display_rotation(rotation, hflip=mirrored)
        audio = video.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for pixels in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy(), "rgb24")))
        video.mux(stream.encode())
        if audio:
            samples = np.zeros((1, 8000 * audio_seconds), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            video.mux([*audio.encode(silence), *audio.encode()])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_rotations", range(4))
def test_video_is_tracked_in_display_orientation(cli, quarter_rotations, mirrored):
    # A player rotates the stored frame counterclockwise, and then mirrors it.
    displayed = create_frame(50)
    stored = np.rot90(displayed[:, ::-1] if mirrored else displayed, -quarter_rotations)
    write_video("clip.mp4", [stored], 90 * quarter_rotations, mirrored)
    points = np.array(parse_json_lines(cli("predict", "clip.mp4")[1])[0]["points"])
    np.testing.assert_allclose(get_eye_centers(points), EYES / 2 + [50, 0], atol=4)


def test_video_is_drawn_and_cropped_and_edited_drawing_is_kept(cli):
    write_video("clip.mp4", [create_frame(50 + 4 * number) for number in range(12)])
    for _ in range(2):
        status, output, _ = cli("predict", "clip.mp4", "--draw", "out", "--crops", "crops")
        assert status == 0
    lines = parse_json_lines(output)
    assert [(line["frame"], line["face"]) for line in lines] == [(frame, 0) for frame in range(12)]
    points = np.array(lines[-1]["points"])
    np.testing.assert_allclose(get_eye_centers(points), EYES / 2 + [94, 0], atol=4)
    with av.open("out/clip.mp4") as video:
        frames = list(video.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 25)
    red, green, _ = frames[-1].to_image().getpixel(tuple(points[30].round().astype(int)))
    assert green > red
    assert Image.open("crops/clip.frame11.png").size == (112, 112)
    Path("out/clip.mp4").write_bytes(edited := Path("out/clip.mp4").read_bytes() + b"\0")
    assert cli("predict", "clip.mp4", "--draw", "out")[0] == 2
    assert Path("out/clip.mp4").read_bytes() == edited


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi"])
def test_truncated_video_yields_readable_frames_and_an_error(cli, name):
    write_video(name, [create_frame(50, seed=seed)[:160, 80:280] for seed in range(40)])
    assert cli("predict", name)[::2] == (0, "")
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    status, _, errors = cli("predict", name, "--out", "a.jsonl", "--draw", "out")
    count = len(parse_json_lines(Path("a.jsonl").read_text()))
    assert (status, errors) == (1, f"error: {name}: is truncated or corrupt after {count} frames\n")
    assert 10 < count < 25
    with av.open(next(Path("out").glob("*.mp4"))) as video:
        assert video.streams.video[0].frames == count


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi"])
def test_video_with_longer_audio_is_complete(cli, name):
    write_video(name, [create_frame(50)] * 3, audio_seconds=2)
    assert cli("predict", name)[::2] == (0, "")


def test_image_only_format_rejects_video(cli):
    write_video("clip.mp4", [create_frame(50)])
    Image.fromarray(create_frame(50)).save("photo.png")
    assert cli("predict", "clip.mp4", "--out", "out/a.json")[0] == 2
    status, _, errors = cli("predict", ".", "--out", "out/a.json")
    assert (status, errors) == (0, "Skipped 1 of 2 files that are not images: clip.mp4\n")


def test_every_output_has_the_time_of_each_frame(cli):
    write_video("clip.ts", [create_frame(50), np.zeros_like(create_frame(50)), create_frame(50)])
    Path("clip.ts").rename("clip.recording")
    expected = {"frame": [0, 1, 2], "time": [0, 0.04, 0.08], "face_count": [1, 0, 1]}
    for out in ("a.jsonl", "a.csv", "labels"):
        status, _, errors = cli("predict", "clip.recording", "--out", out)
        assert (status, errors) == (0, "clip.recording: found no face in 1 of 3 frames\n")
    read_json_lines = partial(pd.read_json, lines=True, precise_float=True)
    for table in (read_json_lines("a.jsonl"), pd.read_csv("a.csv")):
        assert table[["frame", "time"]].to_numpy().tolist() == [[0, 0], [2, 0.08]]
    csv_tables = map(pd.read_csv, ("a.frames.csv", "labels/clip.frames.csv"))
    for table in (read_json_lines("a.frames.jsonl"), *csv_tables):
        assert table.drop(columns="file").to_dict("list") == expected


def test_drawing_and_table_of_another_video_are_kept(cli):
    for left in (50, 90):
        write_video("clip.mp4", [create_frame(left)])
        for options in (("--draw", "out"), ("--out", "a.csv"), ("--out", "labels")):
            assert cli("predict", "clip.mp4", *options)[0] == (0 if left == 50 else 2)
