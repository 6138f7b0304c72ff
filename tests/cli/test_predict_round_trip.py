"""Every output format of `predict` reads back as the same faces on the same images."""

import json
import shutil
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from kp_tf import Landmarker
from kp_tf.cli.predict import OutputFormat
from kp_tf.cli.predict.inputs import find_inputs
from kp_tf.cli.predict.output import Output
from kp_tf.cli.predict.selection import PointSelection
from kp_tf.config.label_options import LabelOptions
from kp_tf.formats import read_faces
from kp_tf.geometry import Box
from kp_tf.inference.face import Face
from kp_tf.layouts import IBUG, SYNTHETIC, Layout, get_layout_by_count
from kp_tf.outputs import OutputGuard
from tests.samples import PORTRAIT, create_frame

FILES = {
    OutputFormat.jsonl: "a.jsonl",
    OutputFormat.csv: "a.csv",
    OutputFormat.pts: "predicted",
    OutputFormat.coco: "a.json",
    OutputFormat.yolo: "set/data.yaml",
    OutputFormat.label_studio: "a.json",
}
NAMES = [
    "a.png",
    "a.bmp",
    "b/a.png",
    "images/x.y.png",
    "=é, #1 50%.png",
    "a.face1.png",
    "a.png.png",
]
POINTS = [
    (IBUG, None),
    (IBUG, "nose_tip,left_eye"),
    (SYNTHETIC, None),
    (Layout(("Nose Tip", "cheekA", "-mole")), None),
    (get_layout_by_count(3), None),
]


def create_random_face(random, layout, size, id):
    points = (random.random((len(layout.points), 2)) * size - 0.5).astype(np.float32)
    return Face(points, random.random(len(points)), Box.from_points(points), 0.5, id, layout)


def write_predictions(format, out, layout, names, get_faces):
    sources = find_inputs([Path("photos")], None, [], videos=False)
    selection = PointSelection(
        layout, np.random.default_rng(0).random((len(layout.points), 2)), names
    )
    output = Output(Path(out), format, OutputGuard())
    with output.open_writer(sources, selection.create_schema()) as writer:
        for source in sources:
            size, faces = Image.open(source.path).size, get_faces(source.path)
            writer(selection.create_prediction(source, None, size, faces))
    return selection


@pytest.mark.parametrize("format", OutputFormat)
@settings(max_examples=20)
@given(
    counts=st.dictionaries(st.sampled_from(NAMES), st.integers(1, 3), min_size=1),
    directory=st.sampled_from([".", "photos", "out/deep"]),
    points=st.sampled_from(POINTS),
    seed=st.integers(0, 1000),
)
def test_random_faces_round_trip(format, counts, directory, points, seed):
    random, (layout, names), faces = np.random.default_rng(seed), points, {}
    with tempfile.TemporaryDirectory() as root, chdir(root):
        for number, (name, count) in enumerate({**counts, "faceless.png": 0}.items()):
            image, size = Path("photos", name), (int(random.integers(20, 9000)), 20 + number)
            image.parent.mkdir(parents=True, exist_ok=True)
            Image.new("1", size).save(image)
            faces[image] = [create_random_face(random, layout, size, id) for id in range(count)]
        out = Path(directory, FILES[format])
        selection = write_predictions(format, out, layout, names, faces.__getitem__)

        face_set = read_faces(out, LabelOptions(check_labels=False))
        assert len(face_set.faces) == sum(counts.values())
        for image, written in faces.items():
            matches = [
                face for face in face_set.faces if face.image.read_bytes() == image.read_bytes()
            ]
            for face in map(selection.select_points, written):
                match = min(matches, key=lambda record: abs(record.points - face.points).max())
                np.testing.assert_allclose(match.points, face.points, rtol=0, atol=0.01)
                if format is not OutputFormat.pts:
                    np.testing.assert_allclose(match.box, face.box, rtol=0, atol=0.01)
    only_numbers = format is OutputFormat.pts
    expected = get_layout_by_count(len(selection.indices)) if only_numbers else selection.layout
    assert face_set.layout.points == expected.points


@pytest.fixture
def write_one_face(tmp_path, monkeypatch):
    """Writes a face with a point on the first pixel's center, and one outside the image."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    Image.new("L", (200, 100)).save("photos/a b.png")
    points = np.array([[0, 0], [99.5, 49.5], [210, 20]], np.float32)
    face = Face(points, np.ones(3), Box.from_points(points), 0.5, 0, get_layout_by_count(3))
    return lambda format: write_predictions(
        format, FILES[format], face.layout, None, lambda _: [face]
    )


def test_coco_output_has_fields_required_by_cvat(write_one_face):
    write_one_face(OutputFormat.coco)
    document = json.loads(Path("a.json").read_text())
    (image,), (face,), (category,) = (document[k] for k in ("images", "annotations", "categories"))
    assert image["file_name"] == "a b.png"
    assert face["keypoints"] == [0.5, 0.5, 2, 100, 50, 2, 210.5, 20.5, 2]
    assert (face["image_id"], face["category_id"]) == (image["id"], category["id"]) == (1, 1)
    assert (face["segmentation"], face["iscrowd"], category["skeleton"]) == ([], 0, [])
    (label,) = json.loads(Path("a.skeleton.txt").read_text())
    circles = ElementTree.fromstring(f"<svg>{label['svg']}</svg>")
    assert label["name"] == category["name"]
    assert [part["name"] for part in label["sublabels"]] == category["keypoints"]
    assert [circle.get("data-label-name") for circle in circles] == category["keypoints"]


def test_yolo_output_uses_corner_origin_and_is_clipped(write_one_face):
    write_one_face(OutputFormat.yolo)
    row = list(map(float, Path("set/labels/a b.txt").read_text().split()))
    assert row == [0, 0.50125, 0.2525, 0.9975, 0.495, 0.0025, 0.005, 2, 0.5, 0.5, 2, 0, 0, 0]


def test_label_studio_regions_match_interface(write_one_face):
    write_one_face(OutputFormat.label_studio)
    (task,) = json.loads(Path("a.json").read_text())
    assert task["data"]["image"] == "/data/local-files/?d=photos/a%20b.png"
    box, *points = regions = task["predictions"][0]["result"]
    assert [(point["value"]["x"], point["value"]["y"]) for point in points] == [
        (0.25, 0.5),
        (50, 50),
    ]
    assert {point["parentID"] for point in points} == {box["id"]}
    interface = ElementTree.parse("a.interface.xml")
    for region in regions:
        tag = interface.find(f"*[@name='{region['from_name']}'][@toName='{region['to_name']}']")
        assert tag.tag.lower() == region["type"]
        assert region["value"][region["type"]][0] in [label.get("value") for label in tag]


@pytest.mark.parametrize("directory", ["photos", "out"])
@pytest.mark.parametrize("format", OutputFormat)
def test_labels_refer_to_source_images_not_drawings_or_crops(
    cli, tmp_path, monkeypatch, format, directory
):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    shutil.copy(PORTRAIT, "photos/one.jpg")
    Image.fromarray(create_frame(20, 340)).save("photos/pair.jpg")
    out = directory if format is OutputFormat.pts else Path(directory, Path(FILES[format]).name)
    image_options = (
        ("--draw", "out", "--crops", "out") if directory == "out" else ("--crops", directory)
    )
    for _ in range(2):
        assert cli("predict", "photos", "--out", out, "--format", format, *image_options)[0] == 0
    face_set = read_faces(directory)
    assert face_set.layout == IBUG
    images = [Path("photos", name).read_bytes() for name in ("one.jpg", "pair.jpg", "pair.jpg")]
    assert [face.image.read_bytes() for face in face_set.faces] == images
    np.testing.assert_allclose(
        face_set.faces[0].points, Landmarker()(PORTRAIT)[0].points, atol=0.01
    )


@pytest.mark.parametrize("names", [None, "left_eye"])
def test_pupils_and_visibility_are_written_and_add_no_points(tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PORTRAIT, "a.jpg")
    pupils, visibility = np.array([[1.0, 2], [3, 4]]), np.arange(68) % 2.0
    face = replace(Landmarker()(PORTRAIT)[0], pupils=pupils, visibility=visibility)
    selection = PointSelection(IBUG, face.points, names, has_pupils=True, has_visibility=True)
    sources, indices = find_inputs([Path("a.jpg")], None, [], False), selection.indices
    for out in ("a.jsonl", "a.csv", "a.json", "set/data.yaml"):
        output = Output(Path(out), None, OutputGuard())
        with output.open_writer(sources, selection.create_schema()) as write:
            write(selection.create_prediction(sources[0], None, Image.open(PORTRAIT).size, [face]))
        (record,) = read_faces(out, LabelOptions(check_labels=False)).faces
        np.testing.assert_allclose(record.points, face.points[indices], atol=0.01)
        if out in ("a.json", "set/data.yaml"):
            np.testing.assert_equal(record.visibility, visibility[indices])
    assert json.loads(Path("a.jsonl").read_text()) == {"file": "a.jpg", **face.to_dict(indices)}
    header, row = (line.split(",") for line in Path("a.csv").read_text().splitlines())
    start = header.index("mouth_openness") + 1
    assert header[start : start + 4] == [
        "time",
        "left_eye_openness",
        "right_eye_openness",
        "right_pupil_x_px",
    ]
    expected = [*pupils.ravel(), *visibility[indices].clip(0.001)]
    assert list(map(float, row[start + 3 :])) == expected
