"""Exports a detector with a static input size, for runtimes that cannot resize inputs."""

import numpy as np

from kp_tf.config.defaults import DETECTOR_STRIDE
from kp_tf.config.metadata import write_metadata
from kp_tf.errors import UserError
from kp_tf.export.destination import write_export
from kp_tf.export.flatbuffer import infer_static_tensors, parse_model, serialize_model
from kp_tf.export.options import ExportOptions, Size
from kp_tf.export.privacy import redact_metadata
from kp_tf.export.result import ExportResult, measure_latency_ms
from kp_tf.export.tflite_files import check_quantize, ensure_tflite
from kp_tf.inference.networks import ModelFile, open_network

TIMED_RUNS = 5


def export_fixed_size_detector(options: ExportOptions, size: Size) -> ExportResult:
    """Makes all shapes in a detector's TFLite file static, and verifies that its outputs match."""
    detector = ModelFile(options.model)
    if detector.metadata.model.task != "detection":
        raise UserError(
            f"{options.model}: is a landmark model; --size is for detectors and pipelines"
        )
    if size.width % DETECTOR_STRIDE or size.height % DETECTOR_STRIDE:
        rounded = Size(*(side + -side % DETECTOR_STRIDE for side in size))
        raise UserError(
            f"--size of a detector must be a multiple of {DETECTOR_STRIDE}, such as {rounded}"
        )
    check_quantize(options, detector)
    shape = (1, size.height, size.width, detector.metadata.crop.channels)
    with (
        write_export(options.output_path, options.format) as file,
        ensure_tflite(detector, options.quantize, options.data) as tflite_name,
    ):
        source = ModelFile(tflite_name)
        model = parse_model(content := source.file.read_bytes())
        model.subgraphs[0].tensors = infer_static_tensors(content, model, shape)
        file.write_bytes(serialize_model(model))
        write_metadata(redact_metadata(detector.metadata), file)

        exported = open_network(file)
        image = 255 * np.random.default_rng(0).random(shape, np.float32)
        expected, actual = source.network(image), exported(image)
        if not all(np.array_equal(expected[name], actual[name]) for name in expected):
            raise UserError(f"Export verification failed at size {size}. No file was written.")
        latency = measure_latency_ms(lambda: exported(image), TIMED_RUNS)
        scores = {"size_kb": file.stat().st_size // 1000, "latency_ms": latency}
        return ExportResult(scores, detector.metadata.terms)
