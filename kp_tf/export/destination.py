"""Writes an export through the overwrite guard."""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from kp_tf.config.metadata import (
    BUNDLED_DIRECTORY,
    METADATA_MEMBER,
    PIPELINE_MEMBER,
    SAVED_MODEL_METADATA,
    find_model_file,
)
from kp_tf.errors import UserError
from kp_tf.export.options import ExportOptions, Format
from kp_tf.outputs import Inputs, OutputGuard, identify_location, iterate_entries

# Reveals an edit of a SavedModel that was moved away from its manifest.
SAVED_MODEL_CHECKSUM = SAVED_MODEL_METADATA.with_name("kp_tf.sha256")
SAVED_MODEL_FILES = {
    SAVED_MODEL_METADATA.as_posix(),
    "fingerprint.pb",
    "saved_model.pb",
    "variables/variables.data-00000-of-00001",
    "variables/variables.index",
}


def reserve_export(options: ExportOptions) -> AbstractContextManager[None]:
    """Locks the output path. Raises if it is an input, or the export of a different model."""
    model, guard = find_model_file(options.model), OutputGuard()
    guard.protect_inputs([model, find_model_file(options.detector or model)])
    # A model is identified by its location, so that a retrained one replaces its export.
    is_bundled = model.parent == BUNDLED_DIRECTORY
    model_id = model.stem if is_bundled else identify_location(model, options.output_path)
    return guard.reserve(options.output_path.absolute(), Inputs(lambda: [model_id]))


@contextmanager
def write_export(path: Path, format: Format) -> Iterator[Path]:
    """Yields a temporary path, which replaces an unmodified `format` export at `path`."""
    suffix = path.suffix.lower()
    if suffix == ".keras" or (suffix == ".onnx" and format is not Format.onnx):
        raise UserError(f"{path}: a {format} export cannot end in {suffix}. Choose another path.")
    guard = OutputGuard(format, partial(_is_export, format), format is Format.savedmodel)
    with guard.write_atomically(path.absolute()) as temporary_path:
        yield temporary_path
        if format is Format.savedmodel:
            (temporary_path / SAVED_MODEL_CHECKSUM).write_bytes(_hash_saved_model(temporary_path))


def _hash_saved_model(directory: Path) -> bytes:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, map(directory.joinpath, sorted(SAVED_MODEL_FILES))):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest().encode()


def _is_export(format: Format, path: Path) -> bool:
    """Returns whether `path` has kp_tf's metadata for `format`, and no added members."""
    if format is Format.savedmodel:
        checksum = path / SAVED_MODEL_CHECKSUM
        if checksum.is_file() and checksum.read_bytes() != _hash_saved_model(path):
            return False
        entries = set(iterate_entries(path)) - {checksum}
        names = (entry.relative_to(path).as_posix() for entry in entries)
        return (path / SAVED_MODEL_METADATA).is_file() and SAVED_MODEL_FILES.issuperset(names)
    if format is Format.onnx:
        from kp_tf.export.onnx_file import read_metadata_keys

        return read_metadata_keys(path) == [METADATA_MEMBER]
    try:
        with zipfile.ZipFile(path) as archive:
            member = PIPELINE_MEMBER if format is Format.pipeline else METADATA_MEMBER
            return archive.namelist() == [member]
    except zipfile.BadZipFile:
        return False
