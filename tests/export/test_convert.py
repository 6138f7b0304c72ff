import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import layers

from kp_tf.config.loading import load_config
from kp_tf.export.convert import convert_to_tflite
from kp_tf.export.gpu_rewrites import rewrite_for_gpu
from kp_tf.export.options import Quantization
from kp_tf.inference.tflite import TFLiteNetwork
from kp_tf.models.augmented_model import select_serving_outputs
from tests.samples import build_network, create_noise, load_tiny_config

CONFIDENCE_TOLERANCE = 0.02


def randomize_confidence(model, images):
    """Gives the confidence head, which starts near 0.5 everywhere, logits of about unit size."""
    layer = model.get_layer("sureness")
    kernel, bias = layer.get_weights()
    kernel = np.random.default_rng(0).normal(size=kernel.shape)
    layer.set_weights([kernel, bias])
    logits = keras.Model(model.input, layer.output)(images)
    layer.set_weights([kernel / np.std(logits), bias])


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        ("{type: cnn, channels: [4, 8], batch_norm: true}", "{type: dense, units: [8]}"),
        ("{type: cnn, channels: [4, 8], activation: selu}", "{type: spatial, stride: 2}"),
        ("{type: unet, channels: [4, 8]}", "{type: heatmap}"),
        ("{type: resnext50, weights: null, stages: 2}", "{type: dense, pooling: average}"),
    ],
)
def test_every_layer_type_converts_to_builtin_int8_ops(backbone, head):
    keras.utils.set_random_seed(0)
    config = load_tiny_config(
        "crop={width: 32, height: 32}", f"model={{backbone: {backbone}, head: {head}}}"
    )
    model = select_serving_outputs(build_network(config))
    images = np.float32([create_noise(seed, 32, 32) / (1 + seed) for seed in range(3)])[..., None]
    randomize_confidence(model, images)
    content = convert_to_tflite(model, Quantization.int8, images)
    actual, expected = TFLiteNetwork(content, "model")(images), model(images)
    # No constant output, even one for each point, could pass the comparison.
    assert np.ptp(expected["confidence"], axis=0).max() > 2 * CONFIDENCE_TOLERANCE
    np.testing.assert_allclose(actual["points"], expected["points"], atol=0.2)
    np.testing.assert_allclose(
        actual["confidence"], expected["confidence"], atol=CONFIDENCE_TOLERANCE
    )


@pytest.mark.parametrize("side", [32, 36])
def test_resnet_shortcuts_become_equivalent_2x2_convolutions(side):
    config = load_tiny_config(
        f"crop={{width: {side}, height: {side}}}",
        "model.backbone={type: resnet18, weights: null, stages: 2}",
    )
    model = select_serving_outputs(build_network(config))
    rewritten, images = (
        rewrite_for_gpu(model),
        np.float32(create_noise(0, side, side))[None, ..., None],
    )
    kernels = {layer.kernel_size for layer in rewritten.layers if isinstance(layer, layers.Conv2D)}
    assert kernels == {(7, 7), (3, 3), (2, 2)}
    np.testing.assert_allclose(rewritten(images)["points"], model(images)["points"], atol=1e-5)


def test_detector_has_no_op_that_the_gpu_accelerator_lacks():
    config = load_config("face_detector")
    model = select_serving_outputs(build_network(config))
    content = convert_to_tflite(model, None, np.empty((0, 96, 96, 1)))
    operations = {op["op_name"] for op in Interpreter(model_content=content)._get_ops_details()}
    assert not operations & {"SQUEEZE", "SHAPE"}
