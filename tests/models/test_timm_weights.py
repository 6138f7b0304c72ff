from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kp_tf.config.architecture import ResNet
from kp_tf.config.schema import Crop
from kp_tf.errors import UserError
from kp_tf.models import create_backbone, timm_weights
from kp_tf.models.acceleration import accelerate
from kp_tf.models.resnet import VARIANTS

CROP = Crop(width=224, height=224)


@pytest.mark.parametrize("name", VARIANTS)
def test_resnet_matches_timm_features(name):
    try:
        file = timm_weights.download_weights(VARIANTS[name].hub_id)
    except UserError:
        pytest.skip("needs the ImageNet weights from huggingface.co")
    reference = np.load(Path(__file__).with_name("timm_features.npz"))
    backbone = create_backbone(ResNet(type=name, weights=str(file)), CROP)
    for model in (backbone, accelerate(backbone)):
        features = model(reference["picture"][None, ..., None])[-1][0, ..., ::8]
        error = np.linalg.norm(features - reference[name]) / np.linalg.norm(reference[name])
        print(f"{name}: relative error {error:.1e}")
        assert error < 1e-3


def test_mismatched_weights_raise(tmp_path):
    save_file({"conv1.weight": np.zeros((8, 3, 3, 3), np.float32)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="not timm's resnet18"):
        create_backbone(ResNet(type="resnet18", weights=str(tmp_path / "other.safetensors")), CROP)
