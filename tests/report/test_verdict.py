"""The verdict at the top of a report, and its command, which runs as printed."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kp_tf import train_model
from kp_tf.config.loading import load_config
from kp_tf.formats.synthetic import generate_faces
from kp_tf.report.face_errors import FaceErrors
from kp_tf.report.runs import SavedRun
from kp_tf.report.verdict import RANK_LABELS_COMMAND, diagnose_run
from tests.samples import train_tiny, write_image, write_pts

STORED = Path(__file__).parents[1] / "format_1"
CONVERGED, IMPROVING = 1 + 0.5 ** np.arange(15), np.linspace(3, 1, 15)


def read_element(run, element_id):
    page = (run / "report.html").read_text()
    return html.unescape(re.search(f'id="{element_id}">(.*?)<', page)[1])


@pytest.fixture
def run_command(cli, monkeypatch):
    """Runs a printed command in a run directory, and returns its output."""

    def run(directory, command):
        monkeypatch.chdir(directory)
        program, *arguments = shlex.split(command)
        status, output, errors = cli(*arguments)
        assert (program, status) == ("kp-tf", 0), errors
        return output

    return run


def replace_history(run, **columns):
    defaults = {"loss": CONVERGED, "val_loss": CONVERGED, "val_mae_crop_px": 1}
    return run._replace(history=pd.DataFrame(defaults | columns))


def test_diverged_run_prints_a_command_that_lowers_the_rate(run_command, tmp_path, monkeypatch):
    """The data's path is relative to another directory, and the run moves before the command."""
    monkeypatch.chdir(tmp_path)
    for index, face in enumerate(generate_faces("synthetic:40").faces):
        write_pts(tmp_path / f"my faces/{index}.pts", face.points)
        write_image(tmp_path / f"my faces/{index}.png", face.image.decode())
    train_tiny("it's a <run>", "data.path=my faces", "train.learning_rate=30")
    (tmp_path / "other runs").mkdir()
    run = (tmp_path / "it's a <run>").move_into(tmp_path / "other runs")

    page = (run / "report.html").read_text()
    assert read_element(run, "verdict").startswith("The run diverged.")
    assert "Lower the learning rate from 30," in page
    assert not re.search(r"more epochs|\de\+\d|<run>", re.sub('src=".*?"', "", page))
    assert str(tmp_path) not in page

    run_command(run, read_element(run, "command"))
    retrained = run.with_name(f"{run.name}-lr0.001")
    assert load_config(retrained / "config.yaml").train.learning_rate == 0.001
    assert "diverged" not in read_element(retrained, "verdict")
    assert "labels differ most" in run_command(retrained, RANK_LABELS_COMMAND)


def test_stored_stopped_run_prints_a_command_that_resumes_it(cli, run_command, tmp_path):
    run = shutil.copytree(STORED / "stopped_run", tmp_path / "stopped run")
    assert cli("report", run)[0] == 0
    assert read_element(run, "verdict") == "The run has not finished."
    run_command(run, read_element(run, "command"))
    assert len(pd.read_csv(run / "history.csv")) == 4
    assert "trained successfully" in read_element(run, "verdict")


def test_converged_run_prints_a_command_that_exports_it(run_command, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "my run")
    (tmp_path / "my run.tflite").write_text("existing")
    verdict = diagnose_run(replace_history(SavedRun.read(run)), None)
    assert verdict.headline == "The model trained successfully, and converged."
    run_command(run, verdict.command)
    assert (tmp_path / "my run-2.tflite").read_bytes()[4:8] == b"TFL3"
    assert (tmp_path / "my run.tflite").read_text() == "existing"


def test_detector_prints_a_command_that_trains_for_more_epochs(run_command, tmp_path):
    overrides = [
        "crop={width: 96, height: 96, region: box}",
        "model.backbone={type: mobile, channels: [8, 8, 8], blocks: [0, 0, 0]}",
        "augment={}",
        "data.all_faces_labelled=true",
        "train={epochs: 1, batch_size: 8}",
    ]
    run = train_model("face_detector", "synthetic:20", tmp_path / "run", overrides=overrides)
    assert "--model" not in (run.directory / "report.html").read_text()
    run_command(run.directory, read_element(run.directory, "command"))
    assert len(pd.read_csv(tmp_path / "run-epochs2/history.csv")) == 2


def test_underfitting_run_prints_a_command_that_inspects_its_data(run_command, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    metrics = json.loads((run / "metrics.json").read_text())
    metrics["baselines"] = {"mean_shape": {"mae_px": metrics["validation"]["mae_px"]}}
    verdict = diagnose_run(replace_history(SavedRun.read(run)._replace(metrics=metrics)), None)
    assert verdict.headline == "The model underfits: it is no better than the mean shape."
    assert "300 faces in 300 images" in run_command(run, verdict.command)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"loss": IMPROVING[::-1] ** 2}, "diverged"),
        ({"val_loss": np.r_[CONVERGED[1:], np.nan]}, "diverged"),
        ({"val_mae_crop_px": 500}, "diverged"),
        ({"val_mae_crop_px": np.r_[500, np.ones(14)]}, "converged"),
        ({"val_loss": IMPROVING}, "still improving"),
        ({"val_loss": IMPROVING[::-1]}, "later epochs did not improve it"),
    ],
)
def test_verdict_follows_the_history(columns, expected):
    run = replace_history(SavedRun.read(STORED / "run"), **columns)
    assert expected in diagnose_run(run, None).headline


def test_collapse_to_the_mean_shape_at_a_high_rate_is_divergence():
    run = replace_history(SavedRun.read(STORED / "run"))
    run.metrics["baselines"] = {"mean_shape": {"mae_px": run.scores["mae_px"]}}
    config = load_config(STORED / "run/config.yaml", {"train.learning_rate": 0.3})
    assert diagnose_run(run._replace(config=config), None).headline.startswith("The run diverged")


def test_error_above_the_starting_model_advises_a_lower_rate():
    run = SavedRun.read(STORED / "run")
    run.metrics["baselines"] = {"starting_model": {"mae_px": run.scores["mae_px"] / 2}}
    verdict = diagnose_run(run, None)
    assert verdict.is_failure
    assert "--set train.learning_rate=0.001 " in verdict.command


def test_outliers_advise_ranking_the_labels():
    names, errors = np.array(["a.png", "b.png", "c.png"]), np.array([1, 1, 9])
    faces = FaceErrors(np.empty(0), names=names, errors=errors)
    assert diagnose_run(SavedRun.read(STORED / "run"), faces).command == RANK_LABELS_COMMAND


def test_rgb_run_with_several_sources_ranks_its_labels(run_command, tmp_path):
    sources = "[{name: first, path: 'synthetic:40'}, {name: second, path: 'synthetic:60'}]"
    run = train_tiny(tmp_path / "run", "crop.color_mode=rgb", f"data.sources={sources}").directory
    page = (run / "report.html").read_text()
    assert "<th>On first</th><th>On second</th>" in page
    assert RANK_LABELS_COMMAND in page
    assert "labels differ most" in run_command(run, RANK_LABELS_COMMAND)
