"""The layers, losses, metrics, optimizers and `KeypointModel` on Keras's JAX backend."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import keras, numpy as np
from kp_tf import layers, losses, metrics, models, optimizers
from kp_tf.config.metadata import find_model_file, read_metadata
from kp_tf.config.schema import Crop

assert keras.backend.backend() == "jax"
keras.utils.set_random_seed(0)
bundled = read_metadata(find_model_file("mobile"))
metadata = bundled.model_copy(update={"crop": Crop(width=32, height=32)})
rng = np.random.default_rng(0)
images = rng.integers(0, 256, (64, 32, 32, 1), np.uint8)
keypoints = np.float32(np.array(bundled.mean_shape) / 4 + np.zeros((64, 1, 1)))
keypoints[::4, :10] = np.nan
augmentation = [layers.RandomKeypointFlip(metadata.layout)]
augmentation += [layers.RandomKeypointAffine(5, bend=0.02)]
names = "Blink FaceMask Sunglasses Clutter Noise Blur Shading Tone Occlusion".split()
augmentation += [getattr(layers, f"Random{name}")(0.2) for name in names]
backbone = {"type": "mobile", "channels": [16, 16], "blocks": [0, 0]}
network = models.create_model(backbone, metadata, {"type": "spatial", "stride": 8})
model = models.KeypointModel(network, metadata, augmentation, weight_averaging=0.2, gap_weight=1)
model.compile(optimizers.Muon(0.03), loss=losses.MaskedMeanDistance(32),
              metrics=[metrics.NormalizedMeanError(metadata.layout)], steps_per_execution=2)
history = model.fit(images, keypoints, 16, 12, 0, validation_data=(images, keypoints)).history
assert history["val_nme"][-1] < history["val_nme"][0] / 2, history["val_nme"]
assert int(model.average_step_count.numpy()) == 48
assert all(int(layer.seed_generator.state.numpy()[1]) > 0 for layer in augmentation)
errors = np.linalg.norm(model.predict(images, verbose=0) - keypoints, axis=2)
np.testing.assert_allclose(history["val_loss"][-1], np.nanmean(errors) / 32, rtol=0.01)

faces = np.float32([[[31.5, 31.5, 8, 0, 1, 1]]])
batch = {"images": np.zeros((1, 64, 64, 1)), "faces": faces, "scale": np.float32([0.5]),
         "bounds": np.float32([[0, 0, 63, 63]])}
batch = layers.RandomFaceOcclusion(1)(layers.RandomSceneAffine((32, 32))(batch))
np.testing.assert_allclose(batch["faces"], [[[15.5, 15.5, 4, 0, 1, 1]]], atol=1e-4)
assert losses.DetectionLoss()(np.dstack([batch["faces"], [[1]]]), np.zeros((1, 2, 2, 5))) > 0
"""


def test_components_train_on_jax():
    pytest.importorskip("jax", reason="needs the dev extra")
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
