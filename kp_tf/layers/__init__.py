"""Augmentation layers that keep images and keypoints aligned.

Each layer maps `{"images": ..., "keypoints": ...}` to the same structure, and passes other keys
through. `images` is (batch, height, width, channels) with values from 0 to 255, and becomes
float32. `keypoints` is (batch, points, 2) x and y in pixels, with NaN where unlabeled. The batch
axis is optional. An optional `visibility`, (batch, points) from 0 to 1, follows flips and
occlusion. With `training=False` a layer is the identity.

Example:
    ```python
    layer = kp_tf.layers.RandomKeypointAffine(rotation=15, scale=0.1, seed=0)
    batch = {"images": np.zeros((8, 64, 64, 3), "uint8"), "keypoints": np.full((8, 5, 2), 32.0)}
    assert layer(batch)["keypoints"].shape == (8, 5, 2)
    ```
"""

from kp_tf.layers.base import KeypointAugmentation
from kp_tf.layers.detection import RandomFaceOcclusion, RandomSceneAffine
from kp_tf.layers.face import RandomBlink, RandomFaceMask, RandomSunglasses
from kp_tf.layers.geometric import RandomKeypointAffine, RandomKeypointFlip
from kp_tf.layers.photometric import (
    RandomBlur,
    RandomClutter,
    RandomNoise,
    RandomOcclusion,
    RandomShading,
    RandomTone,
)

__all__ = [
    "KeypointAugmentation",
    "RandomBlink",
    "RandomBlur",
    "RandomClutter",
    "RandomFaceMask",
    "RandomFaceOcclusion",
    "RandomKeypointAffine",
    "RandomKeypointFlip",
    "RandomNoise",
    "RandomOcclusion",
    "RandomSceneAffine",
    "RandomShading",
    "RandomSunglasses",
    "RandomTone",
]
