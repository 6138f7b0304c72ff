"""Reads cached crops in `tf.data`: from memory if they are small enough, or else as a stream."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kp_tf.config.schema import NON_FACES
from kp_tf.data.crops import Crops
from kp_tf.data.pipeline import Sampler, Shard

MAX_IN_MEMORY_BYTES = 512 * 2**20
# A stream interleaves this many shards, and shuffles within a buffer of this size.
INTERLEAVED_SHARDS, SHUFFLE_BUFFER_BYTES = 16, 256 * 2**20
PARALLEL_BATCHES = min(os.cpu_count() or 1, 4)


class CropExamples:
    """The `Examples` of a landmark model.

    Targets are the keypoints alone. With several sources or `visibility`, they are a dict of
    `keypoints`, `presence`, `source` and maybe `visibility`.
    """

    def __init__(self, crops: Crops, keep_padding: bool, visibility: bool) -> None:
        self.crops, self.sources = crops, [face.source for face in crops.faces]
        self.trim = 0 if keep_padding else crops.padding
        self.record_bytes = math.prod(crops.shape)
        self.is_streamed = len(crops) * self.record_bytes > MAX_IN_MEMORY_BYTES
        with tf.device("CPU"):
            self.labels = {
                "keypoints": tf.constant(crops.points + np.float32(crops.padding - self.trim)),
                "presence": tf.constant(np.array(self.sources)[:, None] != NON_FACES, tf.float32),
            }
            if visibility:
                unknown = np.full(crops.points.shape[1], np.nan)
                rows = [unknown if f.visibility is None else f.visibility for f in crops.faces]
                self.labels["visibility"] = tf.constant(np.array(rows, np.float32))
            if not self.is_streamed:
                self.images = tf.constant(self._trim(crops.read_images(np.arange(len(crops)))))

    def read_pass(
        self, sampler: Sampler, seed: tf.Tensor, batch_size: int, shard: Shard
    ) -> tf.data.Dataset:
        def read_batch(indices: tf.Tensor, valid_mask: tf.Tensor, records: tf.Tensor = None) -> Any:
            if records is None:
                images = tf.gather(self.images, indices)
            else:
                pixels = tf.io.decode_raw(records, tf.uint8)
                images = self._trim(tf.reshape(pixels, (-1, *self.crops.shape)))
            targets = {}
            for name, values in self.labels.items():
                mask = tf.reshape(valid_mask, [-1] + [1] * (values.shape.rank - 1))
                targets[name] = tf.where(mask, tf.gather(values, indices), np.nan)
            if len(sampler.weights) == 1 and "visibility" not in targets:
                return images, targets["keypoints"], valid_mask
            return (
                images,
                targets | {"source": tf.gather(sampler.source_indices, indices)},
                valid_mask,
            )

        if self.is_streamed:
            batches = self._stream_batches(sampler, seed, batch_size, shard)
        else:
            batches = sampler.batch_indices(seed, batch_size, shard)
        return batches.map(read_batch, num_parallel_calls=PARALLEL_BATCHES)

    def _trim(self, images: Any) -> Any:
        return images[:, self.trim : -self.trim, self.trim : -self.trim] if self.trim else images

    def _stream_batches(
        self, sampler: Sampler, seed: tf.Tensor, batch_size: int, shard: Shard
    ) -> tf.data.Dataset:
        """Yields (indices, valid_mask, records), reading each shard sequentially."""
        # Every worker samples the same pass. Sorted by index, it splits into equal runs of shards.
        indices = tf.sort(sampler.sample_indices(seed))
        start, stop = (len(sampler) * (shard.position + end) // shard.total for end in (0, 1))
        counts = tf.math.bincount(tf.cast(indices[start:stop], tf.int32), minlength=len(self.crops))
        paths, example_indices = self._shard_table
        record_counts = tf.gather(tf.concat([counts, [0]], axis=0), example_indices)
        # A shard is read once for each repetition of its most repeated example.
        visits = tf.where(tf.sequence_mask(tf.reduce_max(record_counts, axis=1)))
        if sampler.shuffle:
            keys = tf.random.stateless_uniform(tf.shape(visits)[:1], seed)
            visits = tf.gather(visits, tf.argsort(keys))

        def read_shard(visit: tf.Tensor) -> tf.data.Dataset:
            shard_index, repetition = visit[0], tf.cast(visit[1], tf.int32)
            columns = example_indices[shard_index], record_counts[shard_index] > repetition
            path = tf.gather(paths, shard_index)
            records = tf.data.FixedLengthRecordDataset(
                path,
                self.record_bytes,
                footer_bytes=tf.gather(self._footer_bytes, shard_index),
                buffer_size=self.record_bytes,
            )
            dataset = tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices(columns), records)
            return dataset.filter(lambda column, _: column[1])

        dataset = tf.data.Dataset.from_tensor_slices(visits)
        if sampler.shuffle:
            dataset = dataset.interleave(
                read_shard, INTERLEAVED_SHARDS, num_parallel_calls=PARALLEL_BATCHES
            )
            # A constant seed suffices, because the order of the shards differs in every pass.
            buffer_size = max(batch_size, SHUFFLE_BUFFER_BYTES // self.record_bytes)
            dataset = dataset.shuffle(buffer_size, seed=1, reshuffle_each_iteration=False)
        else:
            dataset = dataset.flat_map(read_shard)
        size, step_count = batch_size // shard.total, math.ceil(len(sampler) / batch_size)

        def mark_padding(step: tf.Tensor, batch: Any) -> Any:
            (indices, _), records = batch
            return indices, step * size + tf.range(size, dtype=tf.int64) < stop - start, records

        return dataset.repeat().batch(size).take(step_count).enumerate().map(mark_padding)

    @cached_property
    def _records_by_shard(self) -> Mapping[Path, dict[int, int]]:
        records: dict[Path, dict[int, int]] = defaultdict(dict)
        for example_index, (path, record_index) in enumerate(self.crops.locations):
            records[path][record_index] = example_index
        return records

    @property
    def _footer_bytes(self) -> np.ndarray:
        return np.array(
            [path.stat().st_size % self.record_bytes for path in self._records_by_shard]
        )

    @property
    def _shard_table(self) -> tuple[list[str], tf.Tensor]:
        """The shards' paths, and each record's example index, or len(crops) for an unused one."""
        shards = self._records_by_shard
        table = np.full(
            (len(shards), 1 + max(map(max, shards.values()))), len(self.crops), np.int32
        )
        for row, records in zip(table, shards.values(), strict=True):
            row[list(records)] = list(records.values())
        return list(map(str, shards)), tf.constant(table)
