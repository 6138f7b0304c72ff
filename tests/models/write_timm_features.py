"""Writes timm_features.npz, which test_pretrained.py compares against. Needs timm."""

from pathlib import Path

import numpy as np
import timm
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnext50": "resnext50_32x4d.a1h_in1k",
}

# The public-domain portrait of Grace Hopper, stored so that no JPEG decoder can change it.
picture = np.array(Image.open(get_sample_data("grace_hopper.jpg")).convert("L").resize((224, 224)))
standardised = (torch.from_numpy(picture) / 255 - 0.449) / 0.226
features = {}
for name, timm_name in MODELS.items():
    model = timm.create_model(timm_name, pretrained=True).eval()
    with torch.no_grad():
        full = model.forward_features(standardised.expand(1, 3, -1, -1))
    features[name] = full[0].permute(1, 2, 0)[..., ::8].numpy()
np.savez_compressed(Path(__file__).with_name("timm_features.npz"), picture=picture, **features)
