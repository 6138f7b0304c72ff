"""`predict` replaces only its unedited outputs, and does so atomically."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import av
import pytest
from PIL import Image

from tests.samples import create_frame

# The options, and a file that they write.
OUTPUTS = [
    ("--out out/a.jsonl", "out/a.jsonl"),
    ("--out out/a.csv", "out/a.csv"),
    ("--out out/a.json", "out/a.json"),
    ("--out out/a.json --format label-studio", "out/a.json"),
    ("--out out/a.json --format label-studio", "out/a.interface.xml"),
    ("--out out", "out/pair.face1.pts"),
    ("--out out/data.yaml", "out/data.yaml"),
    ("--out out --format yolo", "out/labels/pair.txt"),
    ("--draw out", "out/pair.png.jpg"),
]


@pytest.fixture(autouse=True)
def input_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(create_frame(20, 340)).save("pair.png")


def read_outputs():
    return {file: file.read_bytes() for file in Path("out").rglob("[!.]*") if file.is_file()}


def run_predict_subprocess(setup, *arguments):
    script = f"{setup}\nfrom kp_tf.cli import main\nmain()"
    return subprocess.run(
        [sys.executable, "-B", "-c", script, "predict", *arguments],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("options", "file"), OUTPUTS)
def test_output_is_replaced_unless_edited(cli, options, file):
    command = ["predict", "pair.png", *options.split()]
    assert cli(*command, "--points", "jaw")[0] == 0
    previous = Path(file).read_bytes()
    assert cli(*command)[0] == 0
    assert Path(file).read_bytes() != previous
    Path(file).write_bytes(Path(file).read_bytes().replace(b"1", b"2", 1))
    corrected = read_outputs()
    status, _, errors = cli(*command, "--points", "jaw")
    assert (status, errors.partition(", or")[0]) == (2, f"error: {file}: was changed")
    assert read_outputs() == corrected


def test_emptied_label_file_counts_as_edited(cli):
    assert cli("predict", "pair.png", "--out", "out/data.yaml")[0] == 0
    Path("out/labels/pair.txt").write_text("")
    assert cli("predict", "pair.png", "--out", "out/data.yaml")[0] == 2
    assert Path("out/labels/pair.txt").read_text() == ""


def test_labels_are_written_when_drawing_fails(cli):
    Image.fromarray(create_frame(20)).save("one.jpg")
    Path("out").mkdir()
    Path("out/one.jpg").write_bytes(b"mine")
    status, output, _ = cli("predict", "one.jpg", "pair.png", "--draw", "out")
    assert (status, output.count("\n")) == (1, 3)


def test_stale_face_files_are_deleted_unless_edited(cli):
    command = ["predict", "pair.png", "--out", "out", "--crops", "out"]
    assert cli(*command)[0] == 0
    Path("out/pair.face1.png").write_bytes(b"retouched")
    assert cli(*command, "--max-faces", "1")[0] == 0
    assert {file.name for file in read_outputs()} == {"pair.pts", "pair.png", "pair.face1.png"}


@pytest.mark.parametrize(("signal_name", "status"), [("SIGINT", 130), ("SIGTERM", -signal.SIGTERM)])
def test_interrupt_keeps_previous_outputs(cli, signal_name, status):
    with av.open("clip.mp4", "w") as video:
        stream = video.add_stream("libx264", 25, width=640, height=300)
        for _ in range(3):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(create_frame(50), "rgb24")))
        video.mux(stream.encode())
    command = ["clip.mp4", "--out", "out/a.csv", "--draw", "out"]
    assert cli("predict", *command, "--points", "jaw")[0] == 0
    previous = read_outputs()
    interrupt_second_frame = f"""
import signal
from kp_tf.cli.predict.images import ImageWriter
signal.signal(signal.SIGINT, signal.default_int_handler)
ImageWriter.save = lambda *args: args[-1].frame and signal.raise_signal(signal.{signal_name})
"""
    assert run_predict_subprocess(interrupt_second_frame, *command).returncode == status
    assert read_outputs() == previous
    assert not list(Path("out").glob(".unfinished*"))


def test_full_disk_leaves_no_partial_file(cli):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    for options in ("--out out", "--out out/a.csv", "--crops out"):
        result = run_predict_subprocess(limit, "pair.png", *options.split())
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
        assert "can't write this" in result.stderr
        assert not list(Path("out").iterdir())
    assert cli("predict", "pair.png", "--out", "out")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out a.txt", "--out takes"),
        ("--out a.csv --format coco", "writes a .json file"),
        ("--out a.json --format pts", "writes a directory"),
        ("--format yolo", "needs --out"),
    ],
)
def test_output_path_must_match_format(cli, options, message):
    status, _, errors = cli("predict", "pair.png", *options.split())
    assert (status, message in errors) == (2, True)
