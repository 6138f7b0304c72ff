"""Visualizes a model's first convolution filters, their activations and its heatmaps."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageOps

from kp_tf.images.grids import tile_images
from kp_tf.models.heads import HEATMAP_LAYER
from kp_tf.models.mobile import ROWS_LAYER
from kp_tf.report.page import Section

GRID_WIDTH, GRID_COLUMNS, TILE_GAP = 896, 8, 8
MAX_CONVOLUTIONS, MAX_INPUT_CHANNELS, MAX_TILES = 3, 4, 16


def create_layer_sections(model: keras.Model, image: np.ndarray) -> Iterator[Section]:
    """Yields the sections that apply to `model`. `image` is one uint8 input crop."""
    layers = list(_iterate_layers(model))
    convolutions = [layer for layer in layers if isinstance(layer, keras.layers.Conv2D)]
    has_packed_rows = any(layer.name == ROWS_LAYER for layer in layers)
    for index, layer in enumerate(convolutions[:MAX_CONVOLUTIONS]):
        kernel = layer.kernel.numpy()
        if index == 0 and has_packed_rows:
            # This stem reads adjacent pixels as channels.
            kernel = kernel.reshape(len(kernel), -1, np.atleast_3d(image).shape[2], kernel.shape[3])
        height, width, channel_count, filter_count = kernel.shape
        subset = kernel[..., :MAX_INPUT_CHANNELS, :MAX_TILES].transpose(2, 3, 0, 1)
        text = (
            f"{height}x{width} kernels. Columns are {subset.shape[1]} of {filter_count} filters, "
            f"and rows {len(subset)} of {channel_count} input channels. Red is positive."
        )
        tiles = _apply_colormap(subset.reshape(-1, height, width), "RdBu_r", is_signed=True)
        yield Section(f"Filters of {layer.name}", text, [_draw_grid(tiles, subset.shape[1])])

    heatmap_layers = [layer for layer in layers if layer.name == HEATMAP_LAYER]
    for layer, output in _record_outputs(model, convolutions[:1] + heatmap_layers, image).items():
        if layer in heatmap_layers:
            yield _create_heatmap_section(output, image)
        else:
            tiles = _apply_colormap(np.moveaxis(output, -1, 0)[:MAX_TILES], "gray")
            text = f"The first {len(tiles)} channels for a validation face, scaled independently."
            yield Section(f"Activations of {layer.name}", text, [_draw_grid(tiles)])


def _iterate_layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        yield from _iterate_layers(layer) if isinstance(layer, keras.Model) else [layer]


def _record_outputs(
    model: keras.Model, layers: Sequence[keras.Layer], image: np.ndarray
) -> dict[keras.Layer, np.ndarray]:
    """Returns the outputs of `layers` for `image`. `layer.output` cannot reach nested models."""
    outputs = {}

    def wrap_layer(layer: keras.Layer) -> keras.Layer:
        def record_output(inputs: keras.KerasTensor) -> keras.KerasTensor:
            outputs[layer] = layer(inputs)
            return outputs[layer]

        if layer not in layers:
            return layer
        return keras.layers.Lambda(record_output, layer.compute_output_shape, name=layer.name)

    recorder = keras.models.clone_model(model, clone_function=wrap_layer, recursive=True)
    recorder(np.atleast_3d(image)[None].astype(np.float32))
    return {layer: np.asarray(output[0], np.float32) for layer, output in outputs.items()}


def _create_heatmap_section(logits: np.ndarray, image: np.ndarray) -> Section:
    indices = np.unique(np.linspace(0, len(logits) - 1, MAX_TILES, dtype=int))
    background = Image.fromarray(image).convert("RGB")
    heatmaps = np.exp(logits - logits.max(axis=(1, 2), keepdims=True))[indices]
    overlays = _apply_colormap(heatmaps, "inferno")
    tiles = [Image.blend(background, overlay.resize(background.size), 0.6) for overlay in overlays]
    return Section("Heatmaps", f"Points {', '.join(map(str, indices))}.", [_draw_grid(tiles)])


def _apply_colormap(maps: np.ndarray, name: str, is_signed: bool = False) -> list[Image.Image]:
    """Normalizes each of the (count, height, width) `maps`, around zero if `is_signed`."""
    tiles = []
    for values in maps:
        high = abs(values).max() if is_signed else values.max()
        low = -high if is_signed else values.min()
        colors = colormaps[name]((values - low) / (high - low or 1), bytes=True)
        tiles.append(Image.fromarray(colors[..., :3]))
    return tiles


def _draw_grid(tiles: list[Image.Image], columns: int = GRID_COLUMNS) -> Image.Image:
    width = GRID_WIDTH // max(columns, GRID_COLUMNS) - TILE_GAP
    size = width, max(TILE_GAP, round(width * tiles[0].height / tiles[0].width))
    tiles = [tile.resize(size, Image.Resampling.NEAREST) for tile in tiles]
    tiles = [ImageOps.expand(tile, TILE_GAP // 2, "white") for tile in tiles]
    return tile_images(tiles, min(columns, len(tiles)), "white")
