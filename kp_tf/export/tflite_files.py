"""Provides a model as a TFLite file, for the exports that are built from one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kp_tf.errors import UserError
from kp_tf.export.options import ExportOptions, Format, Quantization
from kp_tf.files import create_system_temporary_path
from kp_tf.inference.networks import ModelFile


def needs_conversion(model: ModelFile) -> bool:
    return model.file.is_dir() or model.file.suffix.lower() == ".keras"


def check_quantize(options: ExportOptions, *models: ModelFile) -> None:
    """Raises `UserError` if `options.quantize` would have no effect on any of `models`."""
    if options.quantize and not any(map(needs_conversion, models)):
        raise UserError(f"{options.model}: is already a TFLite file. Remove --quantize.")


@contextmanager
def ensure_tflite(
    model: ModelFile, quantize: Quantization | None, data: str | None
) -> Iterator[str | Path]:
    """Yields `model.name` for a TFLite model, or else the path of a verified temporary export."""
    if not needs_conversion(model):
        yield model.name
        return
    from kp_tf.export.network import export_network

    with create_system_temporary_path("export") as directory:
        export_network(
            ExportOptions(model.name, Format.tflite, directory / "model.tflite", quantize, data)
        )
        yield directory / "model.tflite"
