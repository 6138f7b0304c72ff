"""A config's network and augmentation in PyTorch, untuned and tuned.

Untuned is float32 with a DataLoader that decodes every image. Tuned keeps the crops on the device,
and uses batched augmentation, channels last, fused Adam and the fastest supported precision. Both
omit shear, blur and occlusion, which kp_tf pays for.
"""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from kp_tf.config.architecture import Cnn
from kp_tf.config.schema import Augment, Config
from kp_tf.data.crops import Crops
from kp_tf.geometry import Box, compute_crop_matrix, transform_points

LOADER_WORKERS = 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Without these instructions, bfloat16 is many times slower on a CPU than float32.
HAS_BFLOAT16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


def create_conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, grouped: bool) -> None:
        super().__init__()
        width, relu = outputs // 2, nn.ReLU(inplace=True)
        if grouped:
            branch = [
                *create_conv_norm(inputs, width, 1),
                relu,
                *create_conv_norm(width, width, 3, stride, 32),
            ]
            branch += [relu, *create_conv_norm(width, outputs, 1)]
        else:
            branch = [
                *create_conv_norm(inputs, outputs, 3, stride),
                relu,
                *create_conv_norm(outputs, outputs, 3),
            ]
        self.branch = nn.Sequential(*branch)
        projection = create_conv_norm(inputs, outputs, 1, stride) if inputs != outputs else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


def build_network(config: Config, point_count: int) -> nn.Module:
    backbone, head = config.model.backbone, config.model.head
    if isinstance(backbone, Cnn):
        layers = []
        for channels, kernel, pool_size, pool_stride in backbone.get_stages():
            layers.append(nn.LazyConv2d(channels, kernel, bias=not backbone.batch_norm))
            layers += [nn.BatchNorm2d(channels)] * backbone.batch_norm + [nn.ReLU(inplace=True)]
            layers += [nn.MaxPool2d(pool_size, pool_stride)] * (pool_size > 1)
    else:
        grouped = backbone.type == "resnext50"
        layers, inputs = (
            [*create_conv_norm(1, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)],
            64,
        )
        for stage, depth in enumerate((3, 4, 6, 3) if grouped else (2, 2, 2, 2)):
            for index in range(depth):
                outputs = (256 if grouped else 64) << stage
                layers.append(Block(inputs, outputs, 2 if stage and not index else 1, grouped))
                inputs = outputs
        layers.append(nn.AdaptiveAvgPool2d(1))
    layers.append(nn.Flatten())
    for units in head.units:
        layers += [nn.LazyLinear(units), nn.ReLU(inplace=True), nn.Dropout(head.dropout)]
    network = nn.Sequential(*layers, nn.LazyLinear(2 * point_count))
    network(torch.zeros(2, 1, config.crop.height, config.crop.width))
    return network


def sample_transforms(config: Config, mirror_pairs: tuple, points: np.ndarray) -> tuple:
    """Returns random (faces, 3, 3) transforms of the crop, and the transformed keypoints."""
    augment, size = config.augment, np.array([config.crop.width, config.crop.height])
    rotation, scale_change, flip, *shift = 2 * torch.rand(5, len(points)).numpy() - 1
    angle, scale, sign = (
        np.radians(augment.rotation) * rotation,
        1 + augment.scale * scale_change,
        np.sign(flip),
    )
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    matrices = np.tile(np.eye(3), (len(points), 1, 1))
    matrices[:, :2, :2] = np.moveaxis([[sign * cos, -sin], [sign * sin, cos]], 2, 0)
    matrices[:, :2, 2] = size * (0.5 + augment.shift * np.transpose(shift))
    matrices[:, :2, 2] -= matrices[:, :2, :2] @ (size / 2)
    points = np.where(sign[:, None, None] < 0, points[:, mirror_pairs], points)
    return matrices, torch.from_numpy(transform_points(matrices, points) / size).float().flatten(1)


def augment_tone(images: Tensor, augment: Augment) -> Tensor:
    gamma, contrast, brightness = 2 * torch.rand(3, len(images), 1, 1, 1, device=images.device) - 1
    images = images ** ((1 + augment.gamma) ** gamma)
    images = images + augment.contrast * contrast * (images - 0.5) + augment.brightness * brightness
    return images.clamp(0, 1)


class DecodingDataset(Dataset):
    def __init__(self, config: Config, crops: Crops, mirror_pairs: tuple) -> None:
        self.config, self.faces, self.points, self.mirror_pairs = (
            config,
            crops.faces,
            crops.points,
            mirror_pairs,
        )

    def __len__(self) -> int:
        return len(self.faces)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        face, crop = self.faces[index], self.config.crop
        source = Image.fromarray(face.image.decode())
        box = face.box if crop.region == "box" else Box.from_frame(*source.size)
        matrices, points = sample_transforms(self.config, self.mirror_pairs, self.points[[index]])
        inverse = np.linalg.inv(matrices[0] @ compute_crop_matrix(crop, box))[:2].ravel()
        image = source.transform((crop.width, crop.height), Image.AFFINE, inverse, Image.BILINEAR)
        pixels = torch.from_numpy(np.array(image))[None, None] / 255
        return augment_tone(pixels, self.config.augment)[0], points[0]


def create_in_memory_loader(config: Config, crops: Crops, mirror_pairs: tuple) -> Callable:
    images = torch.from_numpy(crops.read_images(np.arange(len(crops)))).permute(0, 3, 1, 2)
    images = images.to(DEVICE)
    all_points, crop = crops.points, config.crop
    to_unit = np.array([[2 / crop.width, 0, -1], [0, 2 / crop.height, -1], [0, 0, 1]])

    def run_epoch():
        for indices in torch.randperm(len(images)).split(config.train.batch_size):
            matrices, points = sample_transforms(config, mirror_pairs, all_points[indices.numpy()])
            theta = (
                (to_unit @ np.linalg.inv(to_unit @ matrices))[:, :2] * crop.width / images.shape[3]
            )
            shape = [len(indices), 1, crop.height, crop.width]
            grid = functional.affine_grid(torch.from_numpy(theta).float().to(DEVICE), shape, False)
            warped = functional.grid_sample(
                images[indices] / 255, grid, "bilinear", "border", False
            )
            yield augment_tone(warped, config.augment), points

    return run_epoch


def create_pytorch_epoch(
    config: Config, crops: Crops, mirror_pairs: tuple, tuned: bool
) -> tuple[Callable, int]:
    """Returns a function that trains one epoch, and the number of weights that it trains."""
    network = build_network(config, len(mirror_pairs))
    memory_format = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = tuned
    network.to(DEVICE, memory_format=memory_format)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=tuned or None)
    if tuned:
        batches = create_in_memory_loader(config, crops, mirror_pairs)
    else:
        batches = DataLoader(
            DecodingDataset(config, crops, mirror_pairs),
            config.train.batch_size,
            shuffle=True,
            num_workers=LOADER_WORKERS,
            persistent_workers=True,
            multiprocessing_context="fork",
        ).__iter__

    def run_epoch() -> None:
        for images, y_true in batches():
            images, y_true = images.to(DEVICE), y_true.to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=tuned and HAS_BFLOAT16):
                y_pred = network(images.contiguous(memory_format=memory_format)).float()
            valid_mask = ~y_true.isnan()
            optimizer.zero_grad()
            errors = (y_pred - y_true.nan_to_num()).abs() * valid_mask
            (errors.sum() / valid_mask.sum()).backward()
            optimizer.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run_epoch, sum(weight.numel() for weight in network.parameters())
