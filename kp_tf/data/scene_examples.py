"""Reads a detector's examples in `tf.data`: windows of real images at many scales.

The host only selects a position and a pyramid level, and copies that window.
`kp_tf.layers.RandomSceneAffine` resamples it on the device.
"""

import math
import os
from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kp_tf.cache import CHECKSUM_BYTES, evict_cache_files, get_cache_file, load_cached, map_images
from kp_tf.config.schema import Crop
from kp_tf.data.crops import Crops
from kp_tf.data.pipeline import Sampler, Shard
from kp_tf.formats.records import FaceRecord
from kp_tf.images.cropping import SHARP_BLOCK_RATIO, downsample_image

MAX_FACES = 48
# The finest cached level has at most this side length, and the coarsest at least this one.
MAX_LEVEL_SIDE, MIN_LEVEL_SIDE = 2048, 16
# Face sizes in the detector's input. POSITIVE_SIDES is slightly more than one pyramid level covers.
# Other faces within IGNORED_SIDES are neither positives nor negatives, and the rest are negatives.
POSITIVE_SIDES, IGNORED_SIDES = (15, 100), (9, 150)
MAX_SCALE = 1.6
# Face sizes in the image. Under TINY_SIDE a face is too blurred to be a positive, and under
# LARGE_SIDE it is sampled less often.
TINY_SIDE, LARGE_SIDE = 14, 32
# Windows at a random position, and their scales.
RANDOM_PROBABILITY, RANDOM_SCALES = 0.25, (0.2, 0.9)
# Faces too large for the level, whose parts must not be detected as faces.
HUGE_PROBABILITY, HUGE_SIDES = 0.04, (150, 400)
# Close-ups: the image ends this far from the face's center, as a fraction of its side length.
CLOSE_UP_PROBABILITY, CLOSE_UP_RADII = 0.06, (0.3, 0.7)
# The sampled face is offset from the center by up to this fraction of the input's size.
MAX_OFFSET = 0.42


class SceneExamples:
    """The `Examples` of a detector: one for each image, and more for an image with many faces.

    Targets are those that `RandomSceneAffine` takes, with `is_fully_annotated` and `source`.
    """

    def __init__(self, crops: Crops, fully_annotated_sources: Collection[str], crop: Crop) -> None:
        self.input_size = np.array([crop.width, crop.height], np.float32)
        # It covers the input at any rotation, at the smallest scale that a level is used with.
        self.window_size = 2 * math.ceil(
            math.hypot(crop.width, crop.height) * 1.1 / SHARP_BLOCK_RATIO
        )
        by_image, sizes = defaultdict(list), {}
        for face, size in zip(crops.faces, crops.image_sizes.tolist(), strict=True):
            by_image[face.source, face.image.name].append(face)
            sizes[face.image.name] = size
        images = list(by_image.values())
        levels = map_images(lambda faces: _cache_levels(faces, *sizes[faces[0].image.name]), images)
        evict_cache_files()
        faces = [
            _encode_faces(image_faces, image_levels[0][1])
            for image_faces, image_levels in zip(images, levels, strict=True)
        ]
        repeats = [max(1, round(rows[:, 6].sum() ** 0.6)) for rows in faces]
        image_indices = np.repeat(np.arange(len(images)), repeats)
        self.sources = [images[index][0].source for index in image_indices]
        flat_levels = [level for image_levels in levels for level in image_levels]
        with tf.device("CPU"):
            self.image_indices = tf.constant(image_indices)
            self.faces = tf.constant(np.concatenate([*faces, np.full((1, 7), np.nan, np.float32)]))
            self.face_starts = tf.constant(np.cumsum([0, *map(len, faces)]), tf.int32)
            self.level_starts = tf.constant(np.cumsum([0, *map(len, levels)]), tf.int32)
            self.paths = tf.constant([path for path, *_ in flat_levels])
            self.level_shapes = tf.constant([shape for _, *shape in flat_levels], tf.float32)
            self.is_fully_annotated = tf.constant(
                [faces[0].source in fully_annotated_sources for faces in images]
            )

    def read_pass(
        self, sampler: Sampler, seed: tf.Tensor, batch_size: int, shard: Shard
    ) -> tf.data.Dataset:
        """Padding examples count like any other, because each window is a new sample."""
        size = batch_size // shard.total

        def read_batch(step: tf.Tensor, batch: Any) -> Any:
            indices, valid_mask = batch
            shape = shard.total, size, 8
            random_values = tf.random.stateless_uniform(shape, tf.random.fold_in(seed, step))
            image_indices = tf.gather(self.image_indices, indices)
            levels, origins, targets = self._sample_windows(
                image_indices, random_values[shard.position]
            )
            images = tf.map_fn(self._read_window, (levels, origins), fn_output_signature=tf.uint8)
            source = tf.gather(sampler.source_indices, indices)
            return images[..., None], targets | {"source": source}, valid_mask

        batches = sampler.batch_indices(seed, batch_size, shard).enumerate()
        return batches.map(read_batch, num_parallel_calls=os.cpu_count())

    def _sample_windows(
        self, images: tf.Tensor, random_values: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, dict]:
        """Returns each window's level index, its (x, y) origin in that level, and the targets."""
        is_random, face_choice, is_huge, scale_choice, is_close_up, radius_choice = tf.unstack(
            random_values[:, :6], axis=1
        )
        position_choice = random_values[:, 6:]
        faces = self._gather_faces(images)
        cumulative = tf.cumsum(tf.where(faces[..., 6] > 0, faces[..., 6], 0), axis=1)
        face_index = tf.argmax(cumulative > (face_choice * cumulative[:, -1])[:, None], 1, tf.int32)
        face = tf.gather(faces, face_index, batch_dims=1)
        side = 2 * tf.norm(face[:, 2:4], axis=1)
        is_fully_annotated = tf.gather(self.is_fully_annotated, images)
        has_face = (cumulative[:, -1] > 0) & ~(
            is_fully_annotated & (is_random < RANDOM_PROBABILITY)
        )

        first_level, end_level = (tf.gather(self.level_starts, images + end) for end in (0, 1))
        base_size = tf.gather(self.level_shapes, first_level)[:, 1:]
        sides = tf.where(
            is_huge[:, None] < HUGE_PROBABILITY,
            tf.constant(HUGE_SIDES, tf.float32),
            tf.constant(POSITIVE_SIDES, tf.float32),
        )
        low, high = tf.unstack(
            tf.where(
                has_face[:, None],
                tf.minimum(sides / side[:, None], MAX_SCALE),
                tf.constant(RANDOM_SCALES),
            ),
            axis=1,
        )
        scale = low * (high / low) ** scale_choice
        offset = MAX_OFFSET * (2 * position_choice - 1) * self.input_size / scale[:, None]
        center = tf.where(has_face[:, None], face[:, :2] + offset, position_choice * base_size)

        # The level that prediction's pyramid would use at this scale.
        depth = tf.cast(tf.floor(tf.math.log(SHARP_BLOCK_RATIO / scale) / math.log(2)), tf.int32)
        depth = tf.clip_by_value(depth, 0, end_level - first_level - 1)
        factor = 2 ** tf.cast(depth, tf.float32)[:, None]
        origin = tf.round((center + 0.5) / factor - self.window_size / 2)

        def to_window(points: tf.Tensor) -> tf.Tensor:
            return (points + 0.5) / factor[:, None] - 0.5 - origin[:, None]

        level_size = tf.gather(self.level_shapes, first_level + depth)[:, 1:]
        is_close_up = (has_face & (is_close_up < CLOSE_UP_PROBABILITY))[:, None]
        radius = side * (CLOSE_UP_RADII[0] + float(np.ptp(CLOSE_UP_RADII)) * radius_choice)
        radius = radius[:, None] / factor
        face_center = to_window(face[:, None, :2])[:, 0]
        minimum = tf.maximum(-origin, tf.where(is_close_up, face_center - radius, 0))
        maximum = tf.minimum(
            level_size - 1 - origin,
            tf.where(is_close_up, face_center + radius, self.window_size - 1),
        )

        input_sides = 2 * tf.norm(faces[..., 2:4], axis=2) * scale[:, None]
        distances = tf.norm(faces[..., :2] - center[:, None], axis=2) * scale[:, None]
        is_sampled = has_face[:, None] & (tf.range(tf.shape(faces)[1]) == face_index[:, None])
        keep_mask = (input_sides > IGNORED_SIDES[0]) & (input_sides < IGNORED_SIDES[1])
        keep_mask &= distances < 0.55 * math.hypot(*self.input_size) + input_sides / 2
        keep_mask &= is_sampled | ~is_close_up
        is_positive = (input_sides >= POSITIVE_SIDES[0]) & (input_sides <= POSITIVE_SIDES[1])
        flags = tf.stack([faces[..., 4] * tf.cast(is_positive, tf.float32), faces[..., 5]], axis=2)
        rows = tf.concat([to_window(faces[..., :2]), faces[..., 2:4] / factor[:, None], flags], 2)
        # The sampled face comes first, and then the largest.
        priorities = tf.where(keep_mask, tf.where(is_sampled, np.inf, input_sides), -1)
        order = tf.math.top_k(priorities, MAX_FACES).indices
        has_all_faces = tf.math.count_nonzero(keep_mask, axis=1) <= MAX_FACES
        targets = {
            "faces": tf.gather(tf.where(keep_mask[..., None], rows, np.nan), order, batch_dims=1),
            "is_fully_annotated": tf.cast(is_fully_annotated & has_all_faces, tf.float32),
            "scale": scale * factor[:, 0],
            "bounds": tf.concat([minimum, maximum], axis=1),
        }
        return first_level + depth, tf.cast(origin, tf.int32), targets

    def _gather_faces(self, images: tf.Tensor) -> tf.Tensor:
        """Returns (batch, at least MAX_FACES, 7) rows of `_encode_faces`, padded with NaN."""
        starts, ends = (tf.gather(self.face_starts, images + end)[:, None] for end in (0, 1))
        indices = starts + tf.range(tf.maximum(tf.reduce_max(ends - starts), MAX_FACES))
        return tf.gather(self.faces, tf.where(indices < ends, indices, self.face_starts[-1]))

    def _read_window(self, level_and_origin: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        """Copies a window of a level. The part outside the image is zero."""
        level, origin = level_and_origin
        shape, origin = tf.cast(self.level_shapes[level, :0:-1], tf.int32), origin[::-1]
        content = tf.io.decode_raw(tf.io.read_file(self.paths[level]), tf.uint8)
        pixels = tf.reshape(content[:-CHECKSUM_BYTES], shape)
        start, stop = (tf.clip_by_value(origin + end, 0, shape) for end in (0, self.window_size))
        before = tf.clip_by_value(start - origin, 0, self.window_size)
        paddings = tf.stack([before, self.window_size - before - (stop - start)], axis=1)
        window = tf.pad(tf.slice(pixels, start, stop - start), paddings)
        return tf.ensure_shape(window, (self.window_size, self.window_size))


def _cache_levels(
    faces: list[FaceRecord], width: int, height: int
) -> list[tuple[str, int, int, int]]:
    """Caches an image's pyramid as raw bytes. Returns each (path, reduction, width, height)."""
    reduction = min(math.ceil(max(width, height) / MAX_LEVEL_SIDE), width, height)
    base = get_cache_file([faces], reduction, "")
    levels: list[tuple[str, int, int, int]] = []
    while not levels or min(width, height) // reduction >= MIN_LEVEL_SIDE:
        levels.append(
            (f"{base}.{reduction}.gray", reduction, width // reduction, height // reduction)
        )
        reduction *= 2
    decode_image = cache(faces[0].image.decode)

    def compute_level(reduction: int, columns: int, rows: int) -> list[bytes]:
        pixels = decode_image()[: rows * reduction, : columns * reduction]
        return [downsample_image(pixels, reduction, reduction).tobytes()]

    for path, *shape in levels:
        load_cached(Path(path), partial(compute_level, *shape))
    return levels


def _encode_faces(faces: list[FaceRecord], reduction: int) -> np.ndarray:
    """Returns (faces, 7) in the finest level's pixels: a row of `faces` and a sampling weight."""
    rows = []
    for face, box in ((face, face.box) for face in faces if face.box):
        side, roll = box.side / reduction, face.roll or 0
        is_positive = not face.ignored and side >= TINY_SIDE
        half_axis = side / 2 * math.cos(roll), side / 2 * math.sin(roll)
        weight = is_positive * min(side / LARGE_SIDE, 1) ** 3
        center = (box.center + 0.5) / reduction - 0.5
        rows.append([*center, *half_axis, is_positive, face.roll is not None, weight])
    return np.array(rows, np.float32).reshape(-1, 7)
