"""An export replaces only an unmodified export in the same format."""

import shutil
import zipfile
from pathlib import Path

import pytest

from kp_tf import UserError
from kp_tf.config.metadata import SAVED_MODEL_METADATA, find_keras_file, read_metadata
from kp_tf.export.destination import reserve_export, write_export
from kp_tf.export.flatbuffer import parse_model, serialize_model
from kp_tf.export.options import ExportOptions, Format
from kp_tf.export.privacy import redact_metadata

# These exports have no manifest.
FIXTURES = Path(__file__).parents[1] / "format_1"


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def export_fixture(path, format, fixture):
    with write_export(path, format) as temporary_path:
        copy = shutil.copytree if format is Format.savedmodel else shutil.copy
        copy(FIXTURES / fixture, temporary_path)


@pytest.mark.parametrize("format", Format)
@pytest.mark.parametrize("name", ["", "run", "run/model.keras", "config.yaml", "other.tflite"])
def test_other_files_are_not_overwritten(cli, tmp_path, format, name):
    directory = shutil.copytree(FIXTURES, tmp_path / "files")
    without_metadata = serialize_model(parse_model((FIXTURES / "int8.tflite").read_bytes()))
    (directory / "other.tflite").write_bytes(without_metadata)
    before = read_files(directory)
    status, _, errors = cli(
        "export", FIXTURES / "run", "--format", format, "--out", directory / name
    )
    assert status == 2
    assert errors.startswith(f"error: {directory / name}: ")
    assert read_files(directory) == before


@pytest.mark.parametrize("has_manifest", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "assets/words.txt", "variables/mine.index"])
def test_saved_model_with_an_added_file_is_not_overwritten(tmp_path, name, has_manifest):
    directory = shutil.copytree(FIXTURES / "saved_model", tmp_path / "saved")
    if has_manifest:
        export_fixture(directory, Format.savedmodel, "saved_model")
    (directory / "assets").mkdir(exist_ok=True)
    (directory / name).write_text("mine")
    with pytest.raises(UserError, match="not overwritten"):
        export_fixture(directory, Format.savedmodel, "saved_model")
    (directory / name).unlink()
    export_fixture(directory, Format.savedmodel, "saved_model")


@pytest.mark.parametrize("has_manifest", [False, True])
def test_tflite_export_is_replaced_only_unmodified_and_by_its_format(tmp_path, has_manifest):
    file = Path(shutil.copy(FIXTURES / "int8.tflite", tmp_path))
    if has_manifest:
        export_fixture(file, Format.tflite, "int8.tflite")
    content = file.read_bytes()
    with pytest.raises(UserError, match="not overwritten"):
        export_fixture(file, Format.pipeline, "float16.tflite")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "mine")
    with pytest.raises(UserError, match="not overwritten"):
        export_fixture(file, Format.tflite, "float16.tflite")
    file.write_bytes(content)
    export_fixture(file, Format.tflite, "float16.tflite")
    assert file.read_bytes() == (FIXTURES / "float16.tflite").read_bytes()


def test_saved_model_with_modified_weights_is_not_overwritten(tmp_path):
    export_fixture(tmp_path / "saved", Format.savedmodel, "saved_model")
    (tmp_path / "saved/variables/variables.data-00000-of-00001").write_text("fine-tuned")
    with pytest.raises(UserError, match="not overwritten"):
        export_fixture(tmp_path / "saved", Format.savedmodel, "saved_model")


def test_file_created_during_the_export_is_not_overwritten(tmp_path):
    def export_with_concurrent_write(file):
        with write_export(file, Format.tflite) as temporary_path:
            temporary_path.write_text("export")
            file.write_text("mine")

    with pytest.raises(UserError, match="not overwritten"):
        export_with_concurrent_write(tmp_path / "output")
    assert read_files(tmp_path) == {tmp_path / "output": b"mine"}


@pytest.mark.parametrize("name", ["saved", "copy"])
def test_saved_model_with_edited_metadata_is_not_overwritten(tmp_path, name):
    export_fixture(tmp_path / "saved", Format.savedmodel, "saved_model")
    shutil.copytree(tmp_path / "saved", tmp_path / "copy")
    (tmp_path / name / SAVED_MODEL_METADATA).write_text("{}")
    with pytest.raises(UserError, match="not overwritten"):
        export_fixture(tmp_path / name, Format.savedmodel, "saved_model")


def test_export_is_replaced_only_by_the_same_model(tmp_path):
    def export(model, fixture):
        with reserve_export(ExportOptions(model, Format.tflite, tmp_path / "a.tflite")):
            export_fixture(tmp_path / "a.tflite", Format.tflite, fixture)

    export(FIXTURES / "run", "int8.tflite")
    export(FIXTURES / "run/model.keras", "float16.tflite")
    for model, message in [("mobile", "different input"), (tmp_path / "a.tflite", "is an input")]:
        with pytest.raises(UserError, match=message):
            export(model, "int8.tflite")
    assert (tmp_path / "a.tflite").read_bytes() == (FIXTURES / "float16.tflite").read_bytes()
    (tmp_path / "a.tflite").unlink()
    export("mobile", "int8.tflite")


def test_redaction_keeps_only_the_hashes_of_bundled_models():
    bundled = read_metadata(find_keras_file("mobile"))
    assert redact_metadata(bundled) is bundled
    private = read_metadata(FIXTURES / "run/model.keras").trained_on
    fine_tuned = bundled.model_copy(update={"trained_on": bundled.trained_on + private})
    assert redact_metadata(fine_tuned).trained_on == bundled.trained_on != fine_tuned.trained_on
