import base64
import io
import re
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kp_tf.formats.synthetic import generate_faces
from kp_tf.geometry import estimate_head_turn
from kp_tf.outputs import MANIFEST_FILE
from kp_tf.report.face_errors import FaceErrors
from kp_tf.report.layers import create_layer_sections
from kp_tf.report.runs import SavedRun
from kp_tf.report.summary import summarize_run
from tests.samples import get_tiny_arguments, load_tiny_config, write_image, write_pts


def read_headings(file):
    return re.findall("<h2>(.*)</h2>", file.read_text())


def test_training_writes_a_self_contained_report(spatial_run):
    page = spatial_run / "report.html"
    assert read_headings(page) == [
        *("Scores", "Curves", "Loss by term and source", "Cumulative error"),
        *("Best faces", "Typical faces", "Worst faces"),
        *("Error by point", "Error against head turn and face size"),
        *("Filters of stem", "Filters of stage1", "Filters of stage1_block0a"),
        *("Activations of stem", "Heatmaps", "Settings"),
    ]
    sources = re.findall(r'(?:src|href)="(.*?)"', page.read_text())
    encoded = [source.removeprefix("data:image/png;base64,") for source in sources]
    images = [Image.open(io.BytesIO(base64.b64decode(text, validate=True))) for text in encoded]
    assert len(images) == 12 + 3 * 6
    colors = {color for _, color in images[5].getcolors(1000)}
    assert {(255, 0, 0), (0, 255, 0)} <= colors


def test_report_of_an_unfinished_run_reads_its_data(cli, spatial_run, tmp_path):
    run = shutil.copytree(spatial_run, tmp_path / "run")
    for name in ("metrics.json", "report.html", "report_faces.npz"):
        (run / name).unlink()
    assert cli("report", run)[0] == 0
    assert "Worst faces" in read_headings(run / "report.html")


@pytest.mark.parametrize("has_manifest", [False, True])
def test_report_is_replaced_only_if_unmodified(cli, spatial_run, tmp_path, has_manifest):
    run = shutil.copytree(spatial_run, tmp_path / "run")
    if not has_manifest:
        (run / MANIFEST_FILE).unlink()
    original = (run / "report.html").read_bytes()
    edited = original.replace(b"Worst faces", b"Ask about these")
    (run / "report.html").write_bytes(edited)
    status, _, errors = cli("report", run)
    assert (status, (run / "report.html").read_bytes()) == (2, edited)
    assert "not overwritten" in errors
    (run / "report.html").write_bytes(original)
    assert cli("report", run)[0] == 0


def read_captions(file):
    return re.findall("<figcaption>(.*?)</figcaption>", file.read_text())


def test_report_needs_only_the_run_directory(cli, spatial_run, tmp_path):
    run = shutil.copytree(spatial_run, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("synthetic:300", str(tmp_path / "missing")))
    assert cli("report", run)[0] == 0
    captions = read_captions(run / "report.html")
    assert captions == read_captions(spatial_run / "report.html")
    assert len(set(captions)) == 18
    assert str(tmp_path) not in (run / "report.html").read_text()

    (run / "report_faces.npz").unlink()
    assert cli("report", run)[0] == 0
    assert "No faces are shown" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([1] + [1.2] * 14, "best epoch was 1 of 15. The validation loss ended 20% above"),
        (np.linspace(3, 1, 15), "more epochs may help"),
        (1 + 0.5 ** np.arange(15), "loss converged"),
        ([3, 2, 1, 1.01, 1.01], "stopped the run 10 epoch(s) early"),
    ],
)
def test_summary_describes_convergence(spatial_run, losses, expected):
    history = pd.DataFrame({"loss": 1, "val_loss": losses, "val_mae_crop_px": 1})
    run = SavedRun.read(spatial_run)._replace(history=history)
    assert (
        expected in summarize_run(run._replace(config=load_tiny_config("train.epochs=15")), None)[1]
    )


def test_summary_reports_baseline_uncertainty_and_outliers(spatial_run):
    run, faces = SavedRun.read(spatial_run), FaceErrors.load(spatial_run / "report_faces.npz")
    mean_shape = run.metrics["baselines"]["mean_shape"]["mae_px"]
    assert mean_shape > 2 * run.scores["mae_px"]
    faces.errors[3] = 50
    run.scores["faces"] = 8
    accuracy, _, uncertainty, outliers = summarize_run(run, faces)
    assert f"mean shape has a mean absolute error of {mean_shape:.3g} px" in accuracy
    assert "too small to be reliable" in uncertainty
    assert outliers.startswith(f"Check the labels of {faces.names[3]},")


def test_comparison_lists_differing_keys_and_escapes_names(cli, spatial_run, tmp_path):
    other = shutil.copytree(spatial_run, tmp_path / "<script>$x^$")
    config = other / "config.yaml"
    config.write_text(config.read_text().replace("epochs: 2", "epochs: 7"))
    file = tmp_path / "both.html"
    assert cli("report", spatial_run, other, "--out", file)[0] == 0
    page = file.read_text()
    assert "<td>train.epochs</td><td>2</td><td>7</td>" in page
    assert "train.batch_size" not in page
    assert "<script>" not in page
    assert cli("report", spatial_run, other, "--out", config)[0] == 2


def test_head_turn_is_zero_for_a_symmetric_face_at_any_roll():
    shape, mirror = np.array([[-1, 0], [1, 0], [0, 1.0]]), (1, 0, 2)
    rolled = shape @ [[0.8, 0.6], [-0.6, 0.8]]
    assert estimate_head_turn(rolled, shape, mirror) < 1e-9
    assert estimate_head_turn(shape + np.array([[0, 0], [0, 0], [0.6, 0]]), shape, mirror) > 0.05


def test_inspect_reports_injected_label_errors(cli, tmp_path):
    faces = generate_faces("synthetic:30").faces
    faces[1].points[2] = np.nan
    faces[2].points[:] += 200
    faces[3].points[[0, 4]] = faces[3].points[[4, 0]]
    for index, face in enumerate([*faces, faces[4]]):
        write_pts(tmp_path / f"{index}.pts", face.points)
        write_image(tmp_path / f"{index}.png", face.image.decode())
    file = tmp_path / "out/grid.png"
    status, output, _ = cli("inspect", *get_tiny_arguments(), "--data", tmp_path, "--out", file)
    assert status == 0
    for expected in (
        r"^31 faces in 31 images, with 5 points",
        r"Missing values: 1 points\n  point2_of_5: 1 ",
        r"groups of copies: 1\n.*/30\.png = .*/4\.png",
        r"outside their image: 1\n.*/2\.png: 5",
        r"mean shape: 1\n.*/3\.png",
    ):
        assert re.search(expected, output), output
    assert Image.open(file).size == (896, 896)


def test_layer_sections_cover_nested_rgb_models():
    stem = keras.layers.Conv2D(1, 1, kernel_initializer="ones", name="inner")
    image = keras.Input((8, 8, 3))
    backbone = keras.Sequential([keras.Sequential([stem]), keras.layers.Flatten()])
    model = keras.Model(image, {"points": backbone(keras.layers.Rescaling(-1)(image))})
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[:, 4:] = 255
    filters, activations = create_layer_sections(model, pixels)
    assert (filters.title, activations.title) == ("Filters of inner", "Activations of inner")
    assert "3 of 3 input channels" in filters.text
    # The layer receives the negated image, so the black half has the larger activation.
    assert np.asarray(activations.images[0])[50, [25, 85], 0].tolist() == [255, 0]


def test_model_without_convolutions_has_no_layer_sections():
    image = keras.Input((8, 8, 1))
    model = keras.Model(image, {"points": keras.layers.Dense(2)(keras.layers.Flatten()(image))})
    assert not list(create_layer_sections(model, np.zeros((8, 8), np.uint8)))
