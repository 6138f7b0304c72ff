import json
import os
import resource
import signal
import socket
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

from kp_tf.data.preparation import prepare_data
from kp_tf.formats.synthetic import generate_faces
from kp_tf.training import checkpoint
from kp_tf.training.identity import RunIdentity
from tests.samples import TRAIN_SCRIPT, get_tiny_arguments, load_tiny_config, write_image

SETTINGS = [
    "train={epochs: 16, repeats: 4, batch_size: 8, precision: float32, averaging: 0.3}",
    "train.steps_per_execution=8",
    "augment={flip: true, rotation: 10, layers: [{name: keras.RandomErasing}]}",
    "model.backbone={type: cnn, channels: [4], batch_norm: true, dropout: 0.1}",
]
UNAUGMENTED = ["train={epochs: 16, repeats: 4, batch_size: 8, precision: float32, averaging: 0.3}"]
# Is killed when half of its second checkpoint is written.
DIE_WHILE_SAVING = """
import os, sys, numpy
from kp_tf.cli import main
save, calls = numpy.savez, []
def savez(file, *arrays, **named):
    save(file, *arrays, **named)
    calls.append(file)
    if len(calls) == 2:
        os.truncate(file, os.path.getsize(file) // 2)
        os.kill(os.getpid(), 9)
numpy.savez = savez
main(["train", *sys.argv[1:]])
"""


def start_training(directory, settings, program=(TRAIN_SCRIPT,), **environment):
    command = [
        sys.executable,
        *program,
        *get_tiny_arguments(*settings),
        "--out",
        directory,
        "--resume",
    ]
    # A shell's background jobs ignore Ctrl-C, and their children inherit that.
    return subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        env=os.environ | environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def create_cluster_configs():
    """The TF_CONFIG of each of two workers on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    return [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]


def wait_for_epoch(process):
    assert any(line.startswith("epoch") for line in process.stderr)
    return process


def assert_same_run(first, second, tolerance=1e-6):
    histories = (pd.read_csv(directory / "history.csv") for directory in (first, second))
    pd.testing.assert_frame_equal(*histories, rtol=tolerance, atol=0)
    weights = (
        keras.saving.load_model(run / "model.keras").get_weights() for run in (first, second)
    )
    for one, other in zip(*weights, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance)
    assert sorted(os.listdir(first)) == sorted(os.listdir(second))


@pytest.fixture
def stop_in_epoch_two(monkeypatch):
    save = checkpoint.RunCheckpoint.on_epoch_end

    def stop_once(self, epoch, logs):
        if epoch == 1:
            monkeypatch.setattr(checkpoint.RunCheckpoint, "on_epoch_end", save)
            raise KeyboardInterrupt
        save(self, epoch, logs)

    monkeypatch.setattr(checkpoint.RunCheckpoint, "on_epoch_end", stop_once)


def test_repeatedly_killed_run_matches_uninterrupted_run(cli, tmp_path):
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    assert start_training(interrupted, SETTINGS, ("-c", DIE_WHILE_SAVING)).wait() == -signal.SIGKILL
    for stop, status in ((signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)):
        process = wait_for_epoch(start_training(interrupted, SETTINGS))
        process.send_signal(stop)
        errors = process.communicate()[1]
        assert process.returncode == status, errors
        assert "Traceback" not in errors
        assert ("--resume" in errors) == (stop == signal.SIGINT)
    assert 4 <= len(pd.read_csv(interrupted / "history.csv")) < 16
    for directory in (interrupted, uninterrupted):
        assert cli("train", *get_tiny_arguments(*SETTINGS), "--out", directory, "--resume")[0] == 0
    assert_same_run(interrupted, uninterrupted)
    again = cli("train", *get_tiny_arguments(*SETTINGS), "--out", interrupted, "--resume")
    assert (again[0], again[2]) == (0, "This run had already finished\n")


@pytest.mark.usefixtures("stop_in_epoch_two")
def test_resume_rejects_changed_config_or_data(cli, tmp_path):
    rows = ["file," + ",".join(f"x{index},y{index}" for index in range(5))]
    for number, face in enumerate(generate_faces("synthetic:12").faces):
        write_image(tmp_path / f"{number}.png", face.image.decode())
        rows.append(f"{number}.png," + ",".join(map(str, face.points.flat)))
    labels, run = tmp_path / "labels.csv", tmp_path / "run"

    def train(*extra, rows=rows):
        labels.write_text("\n".join(rows))
        status, _, errors = cli(
            "train", *get_tiny_arguments(), "--data", labels, "--out", run, *extra
        )
        return status, errors.splitlines()[-1]

    def saved():
        return [(run / name).read_bytes() for name in ("model.keras", "resume/state.npz")]

    assert train()[0] == 130
    before = saved()
    assert "Add --resume" in train()[1]
    assert "train.epochs was 2 and is now 3" in train("--resume", "--set=train.epochs=3")[1]
    assert "11.png is missing" in train("--resume", rows=rows[:-1])[1]
    relabeled = [*rows[:-1], rows[-1].rsplit(",", 1)[0] + ",80"]
    assert "11.png has other labels" in train("--resume", rows=relabeled)[1]
    with FileLock(run / "resume/lock"):
        assert "another run is writing" in train("--resume")[1]

    # A limit on file size fails a write part of the way through, as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[1]) - 100, limits[1]))
    try:
        status, message = train("--resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "File too large" in message) == (2, True)
    assert saved() == before
    assert train("--resume")[0] == 0


def test_two_workers_resume_and_match_single_process(cli, tmp_path):
    def start_workers():
        return [
            start_training(tmp_path / name, UNAUGMENTED, TF_CONFIG=json.dumps(task))
            for name, task in zip(("chief", "other"), create_cluster_configs(), strict=True)
        ]

    chief, other = processes = start_workers()
    try:
        wait_for_epoch(chief)
        other.kill()
        assert chief.wait(60) != 0
        assert len(pd.read_csv(tmp_path / "chief/history.csv")) < 16
        processes += start_workers()
        errors = [process.communicate(timeout=120)[1] for process in processes[2:]]
        processes += start_workers()
        again = [process.communicate(timeout=120)[1] for process in processes[4:]]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes[2:]] == [0] * 4, errors + again
    assert "already finished" in again[0]
    assert all("Resuming after epoch" in text for text in errors)
    assert not (tmp_path / "other").exists()
    assert cli("train", *get_tiny_arguments(*UNAUGMENTED), "--out", tmp_path / "alone")[0] == 0
    assert_same_run(tmp_path / "chief", tmp_path / "alone", 1e-3)


def test_old_run_never_validates_on_faces_that_it_trained_on():
    config = load_tiny_config()
    data = prepare_data(config)
    current = RunIdentity.create(config, data)
    train, (moved, *validation) = current.faces[:36], current.faces[36:]
    settings = {key: value for key, value in current.settings.items() if key != "crop.color_mode"}
    saved = RunIdentity(settings=settings, faces=[*train[:9], moved, *train[9:], *validation])
    migrated = RunIdentity.create(config, saved.migrate_split(data))
    assert migrated.faces == train + validation
    assert saved.find_difference(migrated) is None
    assert current.find_difference(migrated).endswith("is missing")
