"""A second `predict` run never loses a result, or attaches a label to another image."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from kp_tf.formats import read_faces
from kp_tf.outputs import MANIFEST_FILE
from tests.samples import create_frame


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, positions in (("day1", (20, 340)), ("day2", (100,))):
        Path(name).mkdir()
        Image.fromarray(create_frame(*positions)).save(f"{name}/a.jpg")


def read_outputs():
    files = (file for file in Path("out").rglob("*") if file.name != MANIFEST_FILE)
    return {file: file.read_bytes() for file in files if file.is_file()}


def assert_rejected(cli, command, message):
    previous = read_outputs()
    status, _, errors = cli("predict", *command.split())
    assert (status, errors.count("\n"), message in errors) == (2, 1, True), errors
    assert read_outputs() == previous


@pytest.mark.parametrize(
    "options",
    ["--out out/data.yaml", "--out out", "--out out/a.json", "--draw out", "--crops out"],
)
def test_output_is_replaced_only_for_the_same_image(cli, options):
    assert cli("predict", "day1", *options.split())[0] == 0
    assert_rejected(cli, f"day2 {options}", "different input")
    Path("day1").rename("moved")
    Path("day2").rename("day1")
    assert_rejected(cli, f"day1 {options}", "different input")
    assert cli("predict", "moved", *options.split())[0] == 0


def test_table_follows_its_directory_but_keeps_other_rows(cli):
    assert cli("predict", "day1", "--out", "out/a.csv")[0] == 0
    shutil.copy("day2/a.jpg", "day1/b.jpg")
    assert cli("predict", "day1", "--out", "out/a.csv")[0] == 0
    assert_rejected(cli, "day1/b.jpg --out out/a.csv", "different input")
    Path("day1/a.jpg").unlink()
    assert cli("predict", "day1", "--out", "out/a.csv")[0] == 0
    assert len(read_faces("out/a.csv").faces) == 1


def test_input_is_never_an_output(cli):
    assert cli("predict", "day1", "--out", "out/data.yaml")[0] == 0
    assert_rejected(cli, "out/images/a.jpg --draw out/images", "is an input")
    assert_rejected(cli, "day1 --draw out/images", "or its copy")
    assert cli("predict", "day1", "--out", "out/a.csv")[0] == 0
    assert_rejected(cli, "--boxes out/a.csv --out out/a.csv", "is an input")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_edited_label_stays_with_its_image(cli, has_manifest):
    assert cli("predict", "day1", "--out", "out")[0] == 0
    Path("out/a.pts").unlink()
    Path("out/a.face1.pts").write_text(Path("out/a.face1.pts").read_text() + "\n")
    if not has_manifest:
        Path("out", MANIFEST_FILE).unlink()
    assert_rejected(cli, "day2 --out out", "different input")


@pytest.mark.parametrize(
    ("out", "name"),
    [("out", "a.face1.pts"), ("out/d.yaml", "labels/a.txt"), ("out/d.yaml", "images/a.jpg")],
)
def test_deleted_label_stays_deleted(cli, out, name):
    assert cli("predict", "day1", "--out", out)[0] == 0
    Path("out", name).unlink()
    previous = read_outputs()
    status, _, errors = cli("predict", "day1", "--out", out)
    assert (status, errors) == (0, f"out/{name}: was deleted, so it was not written again\n")
    assert read_outputs() == previous


def test_stale_label_returns_and_keeps_its_name(cli):
    for options in ((), ("--max-faces", "1")):
        assert cli("predict", "day1", "--out", "out", *options)[0] == 0
    Image.open("day2/a.jpg").save("day1/a.png")
    assert cli("predict", "day1", "--out", "out")[0] == 0
    assert {file.name for file in Path("out").glob("*.pts")} == {
        "a.pts",
        "a.face1.pts",
        "a.png.pts",
    }


def test_yolo_labels_keep_their_image_and_keypoints(cli):
    assert cli("predict", "day1", "--out", "out/data.yaml")[0] == 0
    for name in ("a.png", "b.png"):
        Image.open("day2/a.jpg").save(name)
    assert_rejected(cli, "a.png --out out/data.yaml", "cannot serve both a.jpg and a.png")
    assert_rejected(cli, "b.png --out out/data.yaml --points jaw", "different keypoints")
    assert cli("predict", "b.png", "--out", "out/data.yaml")[0] == 0
    assert len(read_faces("out/data.yaml").faces) == 3


def test_all_pages_of_a_tiff_are_predicted(cli):
    first, second = Image.open("day2/a.jpg"), Image.open("day1/a.jpg")
    first.save("pages.tiff", save_all=True, append_images=[second])
    for out in ("a.jsonl", "a.csv"):
        assert cli("predict", "pages.tiff", "--out", out, "--draw", "out")[::2] == (0, "")
        face_set = read_faces(out)
        assert (len(face_set.faces), len(face_set.skipped)) == (1, 2)
    assert {file.name for file in read_outputs()} == {"pages.tiff.jpg", "pages.tiff.frame1.jpg"}
    status, _, errors = cli("predict", "pages.tiff", "--out", "a.json")
    assert (status, "has several pages" in errors, len(read_faces("a.json").faces)) == (1, True, 1)
