"""Exports one network, and verifies it against the Keras model."""

import logging
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kp_tf.config.metadata import Metadata, find_keras_file, read_metadata, write_metadata
from kp_tf.errors import UserError
from kp_tf.evaluation import score_model
from kp_tf.export.destination import write_export
from kp_tf.export.options import ExportOptions, Format
from kp_tf.export.privacy import redact_metadata
from kp_tf.export.result import ExportResult, measure_latency_ms
from kp_tf.export.samples import ExportSamples, load_export_samples
from kp_tf.inference.networks import Network, open_network
from kp_tf.inference.tensorflow_files import create_keras_network, load_model
from kp_tf.outputs import iterate_entries

if TYPE_CHECKING:
    import keras

logger = logging.getLogger(__name__)

TIMED_RUNS = 25
# Verification limits: drift as a fraction of the crop's longer side, the ratio of the exported
# model's `mae_px` to the source's, and a detector's loss of recall in percentage points.
MAX_DRIFT_FRACTION, MAX_ERROR_RATIO, MAX_RECALL_LOSS = 0.01, 1.15, 5


def export_network(options: ExportOptions) -> ExportResult:
    """Converts a Keras model, and keeps the result only if it passes verification."""
    if options.format is Format.onnx:
        # Fails before any work is done if the extra is not installed.
        import_module("kp_tf.export.onnx_file")
    with write_export(options.output_path, options.format) as path:
        model_file = find_keras_file(options.model)
        metadata = read_metadata(model_file)
        samples = load_export_samples(model_file, metadata, options.data)
        model = load_model(model_file)
        exported = _write_network(model, metadata, options, samples.calibration_images, path)
        logger.debug("Verifying %s on %d faces", options.output_path, len(samples.faces))
        scores = _verify_export(create_keras_network(model), exported, metadata, samples)
        files = iterate_entries(path) if path.is_dir() else [path]
        size_kb = sum(file.stat().st_size for file in files) // 1000
        return ExportResult({"size_kb": size_kb} | scores, metadata.terms)


def _write_network(
    model: keras.Model, metadata: Metadata, options: ExportOptions, images: np.ndarray, path: Path
) -> Network:
    """Writes `model` in the requested format, and loads the result."""
    from kp_tf.export import convert

    metadata = redact_metadata(metadata)
    if options.format is Format.onnx:
        from kp_tf.export.onnx_file import load_onnx_network, write_onnx

        write_onnx(model, metadata, path)
        return load_onnx_network(path)
    if options.format is Format.savedmodel:
        convert.write_saved_model(model, path)
    else:
        path.write_bytes(convert.convert_to_tflite(model, options.quantize, images))
    write_metadata(metadata, path)
    return open_network(path)


def _verify_export(
    source: Network, exported: Network, metadata: Metadata, samples: ExportSamples
) -> dict[str, Any]:
    """Returns the exported network's scores, or raises `UserError` if one exceeds its limit."""
    before, after = (
        score_model(network, metadata, samples.faces) for network in (source, exported)
    )
    drift = _measure_drift(source, exported, samples.images, metadata.model.task == "detection")
    max_drift = MAX_DRIFT_FRACTION * max(metadata.crop.width, metadata.crop.height)
    checks = {
        "drift_crop_px": (drift, max_drift),
        "mae_px": (after.get("mae_px", np.inf), MAX_ERROR_RATIO * before.get("mae_px", np.inf)),
        "recall loss": (before.get("found", 0) - after.get("found", 0), MAX_RECALL_LOSS),
    }
    for name, (value, limit) in checks.items():
        if not value <= limit:
            raise UserError(
                f"Export verification failed: {name}={value:.3g} exceeds {limit:.3g}. "
                "No file was written. Try --quantize float16."
            )
    scores = {
        "latency_ms": measure_latency_ms(lambda: exported(samples.images[:1]), TIMED_RUNS),
        "faces": after["faces"],
        "drift_crop_px": drift,
    }
    for key in ("mae_px", "nme", "found"):
        if key in before and key in after:
            scores |= {key: after[key], f"{key}_change": after[key] - before[key]}
    return scores


def _measure_drift(
    source: Network, exported: Network, images: np.ndarray, is_detector: bool
) -> float:
    """Returns the mean distance between the two networks' `points`, in crop pixels."""
    distances, weights = [], []
    for batch in images[:, None]:
        expected = source(batch)
        distances.append(np.linalg.norm(exported(batch)["points"] - expected["points"], axis=-1))
        # A detector's output is meaningless in cells without a face.
        weights.append(expected["confidence"] ** 4 + 1e-12)
    return float(np.average(distances, weights=weights if is_detector else None))
