"""Loads timm's ImageNet weights into a ResNet."""

from pathlib import Path

import keras
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from kp_tf.errors import UserError

RGB_MEAN, RGB_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The averages over the three channels.
GRAY_MEAN, GRAY_STD = 0.449, 0.226
BATCH_NORM_WEIGHTS = ("weight", "bias", "running_mean", "running_var")


def load_timm_weights(backbone: keras.Model, source: str) -> None:
    """Sets weights by layer name, from a file or a hub name like `timm/resnet18.tv_in1k`."""
    file = Path(source).expanduser()
    if source.startswith("timm/") and not file.exists():
        file = download_weights(source)
    try:
        tensors = load_file(file)
        if backbone.input.shape[3] == 1:
            # On an image with three equal channels, their kernels act as their sum.
            tensors["conv1.weight"] = tensors["conv1.weight"].sum(axis=1, keepdims=True)
        for layer in backbone.layers:
            if isinstance(layer, keras.layers.Conv2D):
                layer.set_weights([np.transpose(tensors[f"{layer.name}.weight"], (2, 3, 1, 0))])
            elif isinstance(layer, keras.layers.BatchNormalization):
                layer.set_weights([tensors[f"{layer.name}.{name}"] for name in BATCH_NORM_WEIGHTS])
    except (SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{file}: not timm's {backbone.name} as safetensors ({error})") from error


def download_weights(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, "model.safetensors"))
    except Exception as error:  # It re-raises its HTTP client's errors, which share no other base.
        raise UserError(
            f"Cannot download {hub_id} from huggingface.co ({type(error).__name__}). Check its "
            "name, or set model.backbone.weights to a local copy of its model.safetensors."
        ) from error
