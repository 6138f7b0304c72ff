"""Runs the Python examples of the README, the manual and the public docstrings."""

import contextlib
import inspect
import re
import shutil
from pathlib import Path
from textwrap import dedent

import cv2
import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage import data as samples

import kp_tf
from kp_tf import Landmarker
from tests.samples import PORTRAIT, create_frame, load_portrait, train_tiny

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
TESTED_PAGES = {"README.md", "docs/export.md", "docs/prediction.md", "docs/python.md"}
SHORT_SCHEDULE = {"train.epochs": 1, "train.min_steps": 1}
FACE_COUNT, FRAME_COUNT = 8, 3


def run_examples(text, source_name, **variables):
    """Runs the Python blocks of `text` in order, and returns their shared variables."""
    variables["__name__"] = "example"
    for block in PYTHON_BLOCK.finditer(text):
        # The leading newlines make a traceback's line numbers those of `text`.
        code = "\n" * text.count("\n", 0, block.start(1)) + dedent(block[1])
        exec(compile(code, source_name, "exec"), variables)
    return variables


def run_page(page, directory):
    with contextlib.chdir(directory):
        return run_examples((ROOT / page).read_text(encoding="utf-8"), ROOT / page)


def write_faces(directory):
    """Writes rotated portraits with model-labeled `.pts` files."""
    directory.mkdir()
    portraits = [load_portrait(), samples.astronaut()]
    for index, angle in enumerate(np.linspace(-25, 25, FACE_COUNT)):
        image = Image.fromarray(portraits[index % 2]).reduce(2).rotate(angle)
        (face,) = Landmarker(max_faces=1)(image)
        image.save(directory / f"face{index}.jpg")
        rows = "".join(f"{x + 1} {y + 1}\n" for x, y in face.points)
        (directory / f"face{index}.pts").write_text(f"version: 1\nn_points: 68\n{{\n{rows}}}\n")


def write_video(path):
    frame = create_frame(100)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, frame.shape[1::-1])
    for _ in range(FRAME_COUNT):
        video.write(frame[..., ::-1])
    video.release()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A working directory with the inputs that the examples name."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copy(PORTRAIT, directory / "image.jpg")
    write_faces(directory / "faces")
    write_video(directory / "clip.mp4")
    return directory


@pytest.fixture
def short_training(monkeypatch):
    """Limits `train_model` and `fit` to one epoch of one dataset pass."""
    train_model, fit = kp_tf.train_model, keras.Model.fit

    def train_one_epoch(*args, overrides=(), **kwargs):
        return train_model(*args, overrides=dict(overrides) | SHORT_SCHEDULE, **kwargs)

    def fit_one_epoch(*args, **kwargs):
        return fit(*args, **kwargs | {"epochs": 1})

    monkeypatch.setattr(kp_tf, "train_model", train_one_epoch)
    monkeypatch.setattr(keras.Model, "fit", fit_one_epoch)


@pytest.fixture(scope="module")
def prediction_page(directory):
    return run_page("docs/prediction.md", directory)


def test_every_page_with_python_examples_is_tested():
    pages = {
        path.relative_to(ROOT).as_posix()
        for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        if PYTHON_BLOCK.search(path.read_text(encoding="utf-8"))
    }
    assert pages == TESTED_PAGES


@pytest.mark.parametrize("module_name", ["layers", "losses", "metrics", "optimizers"])
def test_docstring_examples_run(module_name):
    module = getattr(kp_tf, module_name)
    members = [module, *(getattr(module, name) for name in module.__all__)]
    text = "\n".join(inspect.getdoc(member) or "" for member in members)
    assert PYTHON_BLOCK.search(text)
    run_examples(text, module.__name__, kp_tf=kp_tf, keras=keras, np=np)


def test_readme_example_predicts_keypoints(directory):
    assert run_page("README.md", directory)["face"].points.shape == (68, 2)


@pytest.mark.usefixtures("short_training")
def test_training_guide_trains_evaluates_and_exports(directory):
    variables = run_page("docs/python.md", directory)
    assert variables["scores"]["nme"] < 10
    assert len(pd.read_csv(directory / "log.csv")) == 1
    for model_file in ("mine.tflite", "mine.keras"):
        (face,) = Landmarker(directory / model_file)(PORTRAIT)
        assert face.points.shape == (68, 2)
    assert np.isfinite(variables["history"].history["loss"]).all()
    assert next(iter(variables["augmented"]))["keypoints"].shape[1:] == (68, 2)


def test_export_examples_run_each_format(directory):
    run = train_tiny(directory / "tiny", "crop={width: 48, height: 48}", "train.epochs=1")
    kp_tf.export_model(run.directory, directory / "exported", format="savedmodel")
    kp_tf.export_model(run.directory, directory / "model.onnx", format="onnx")
    variables = run_page("docs/export.md", directory)
    np.testing.assert_allclose(variables["onnx_points"], variables["points"], atol=1e-3)
    assert variables["faces"]["points"].shape == (16, 68, 2)
    assert np.count_nonzero(variables["faces"]["score"]) == 1


def test_video_example_tracks_every_frame(prediction_page):
    last_frame = prediction_page["frame"]
    assert (last_frame.index, len(last_frame.faces)) == (FRAME_COUNT - 1, 1)


def test_count_blinks_is_zero_for_static_portrait(prediction_page):
    frames = (create_frame(100, seed=seed) for seed in range(20))
    assert prediction_page["count_blinks"](frames) == 0


LOWERED_GAZE = pytest.mark.xfail(reason="mobile reads a lowered gaze as closed eyes", strict=True)


@pytest.mark.parametrize("file", ["d0.mp4", "d9.mp4", pytest.param("d3.mp4", marks=LOWERED_GAZE)])
def test_count_blinks_matches_labels_of_real_clips(prediction_page, real_data, file):
    def read_frames():
        video = cv2.VideoCapture(str(real_data / "wild/clips" / file))
        while (frame := video.read()[1]) is not None:
            yield frame[..., ::-1]

    expected = pd.read_csv(real_data / "wild/clips/blinks.csv")["file"].value_counts()[file]
    assert prediction_page["count_blinks"](read_frames()) == pytest.approx(expected, abs=1)


def test_align_frontal_faces_returns_one_crop_per_face(prediction_page):
    align_frontal_faces = prediction_page["align_frontal_faces"]
    assert align_frontal_faces(create_frame(0, 300)).shape == (2, 112, 112, 3)
    assert align_frontal_faces(samples.coffee()).shape == (0, 112, 112, 3)


def test_average_faces_returns_centered_face(prediction_page):
    images = [PORTRAIT, samples.astronaut(), load_portrait()[:, ::-1]]
    (face,) = Landmarker()(prediction_page["average_faces"](images))
    assert face["nose_tip"][0] == pytest.approx(128, abs=5)


def test_annotate_camera_draws_keypoints_on_every_frame(prediction_page, directory):
    images = prediction_page["annotate_camera"](str(directory / "clip.mp4"))
    pixel_counts = [(np.asarray(image) == (0, 255, 102)).all(axis=2).sum() for image in images]
    assert len(pixel_counts) == FRAME_COUNT
    assert min(pixel_counts) > 68
