"""Draws grids of crops with their labeled and predicted keypoints."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

TILE_WIDTH = 224
COLUMNS = 4
LABEL_COLOR, PREDICTION_COLOR = "lime", "red"


def draw_keypoint_grid(
    images: np.ndarray, y_true: np.ndarray, y_pred: np.ndarray | None = None
) -> Image.Image:
    """Tiles (batch, height, width, 1 or 3) images with their (batch, points, 2) keypoints."""
    predictions = [None] * len(images) if y_pred is None else y_pred
    return tile_images(list(map(draw_keypoint_tile, images, y_true, predictions, strict=False)))


def tile_images(
    tiles: Sequence[Image.Image], columns: int = COLUMNS, background: str = "black"
) -> Image.Image:
    """Returns a row-major grid of `tiles`, which all have the same size."""
    width, height = tiles[0].size
    grid = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height), background)
    for index, tile in enumerate(tiles):
        grid.paste(tile, (index % columns * width, index // columns * height))
    return grid


def draw_keypoint_tile(
    image: np.ndarray, y_true: np.ndarray, y_pred: np.ndarray | None
) -> Image.Image:
    """Draws (points, 2) keypoints on a (height, width) or (height, width, 1 or 3) image."""
    height, width = image.shape[:2]
    scale = TILE_WIDTH / width
    rgb = np.broadcast_to(np.atleast_3d(image), (height, width, 3)).clip(0, 255).astype(np.uint8)
    tile = Image.fromarray(rgb).resize((TILE_WIDTH, max(1, round(scale * height))))
    canvas = ImageDraw.Draw(tile)
    for points, color in ((y_true, LABEL_COLOR), (y_pred, PREDICTION_COLOR)):
        for point in () if points is None else points:
            if np.abs(point).max() < max(height, width):
                canvas.circle(((point + 0.5) * scale).tolist(), 1.5, fill=color)
    return tile
