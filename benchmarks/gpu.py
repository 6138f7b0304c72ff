"""Runs TFLite files on LiteRT's GPU accelerator and on the CPU, and compares their outputs.

    apt install chromium libvulkan1
    VK_ICD_FILENAMES=/usr/lib/chromium/vk_swiftshader_icd.json python benchmarks/gpu.py [MODEL ...]

The variable selects SwiftShader, Chromium's software Vulkan driver, so no GPU is needed. Without
arguments it runs the bundled models. It fails if an operation falls back to CPU or outputs differ.
"""

import sys

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator
from ai_edge_litert.options import Options
from matplotlib.cbook import get_sample_data

from kp_tf import Landmarker
from kp_tf.config.metadata import BUNDLED_DIRECTORY
from kp_tf.geometry import compute_crop_matrix
from kp_tf.images.cropping import crop_image
from kp_tf.images.loading import load_image
from kp_tf.inference.networks import ModelFile

SIGNATURE = "serving_default"
# A GPU computes an int8 model in floating point, so the outputs never match exactly.
MAX_DRIFT_PX, MAX_CONFIDENCE_ERROR = 0.3, 0.03


def run_on_gpu(model: ModelFile, image: np.ndarray) -> tuple[dict[str, np.ndarray], bool]:
    """Returns the model's outputs, and whether all of its operations ran on the GPU."""
    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    options.gpu_options.enforce_f32 = True
    compiled = CompiledModel.from_file(str(model.file), options=options)
    input_buffer = compiled.create_input_buffer_by_name(SIGNATURE, "image")
    expected = model.network(image)
    buffers = {name: compiled.create_output_buffer_by_name(SIGNATURE, name) for name in expected}
    input_buffer.write(image)
    compiled.run_by_name(SIGNATURE, {"image": input_buffer}, buffers)
    outputs = {
        name: buffers[name].read(values.size, np.float32).reshape(values.shape)
        for name, values in expected.items()
    }
    return outputs, compiled.is_non_cpu_fully_accelerated()


def check_model(name: str) -> bool:
    model, portrait = ModelFile(name), load_image(get_sample_data("grace_hopper.jpg", False))
    crop, (face,) = model.metadata.crop, Landmarker()(portrait)
    image = crop_image(portrait, compute_crop_matrix(crop, face.box), crop)
    image = np.atleast_3d(image)[None].astype(np.float32)
    cpu, (gpu, is_accelerated) = model.network(image), run_on_gpu(model, image)
    # A detector's axes are meaningful only in confident cells.
    weights = cpu["confidence"] ** 4 + 1e-12 if model.metadata.model.task == "detection" else None
    drift = np.average(np.linalg.norm(gpu["points"] - cpu["points"], axis=-1), weights=weights)
    confidence_error = np.abs(gpu["confidence"] - cpu["confidence"]).mean()
    print(
        f"{name}: {'all' if is_accelerated else 'NOT all'} on the GPU; compared with the CPU, "
        f"points differ by {drift:.3f} crop px and confidences by {confidence_error:.4f}"
    )
    return is_accelerated and drift <= MAX_DRIFT_PX and confidence_error <= MAX_CONFIDENCE_ERROR


if __name__ == "__main__":
    names = sys.argv[1:] or [file.stem for file in sorted(BUNDLED_DIRECTORY.glob("*.tflite"))]
    results = [check_model(name) for name in names]
    sys.exit(not all(results))
