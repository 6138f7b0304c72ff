"""Builds `tf.data` pipelines from native ops only: sampling, batching and sharding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

PREFETCH_BATCHES = 4


class Shard(NamedTuple):
    """Selects one of `total` equal parts of every batch, for one worker."""

    position: int = 0
    total: int = 1


class Sampler:
    """Samples the examples of one dataset pass.

    A pass has each example of a source `weights[source]` times. For a fractional weight, it has a
    new random subset of that size. Without `shuffle`, it has each example once, in order.
    """

    def __init__(self, sources: Sequence[str], weights: Mapping[str, float], shuffle: bool) -> None:
        self.sources, self.weights, self.shuffle = sources, weights, shuffle
        self.source_indices = np.array(list(map(list(weights).index, sources)), np.int32)
        self.groups = [np.flatnonzero(self.source_indices == i) for i in range(len(weights))]
        self.counts = [
            math.ceil(weight * len(group)) if shuffle else len(group)
            for group, weight in zip(self.groups, weights.values(), strict=True)
        ]

    def __len__(self) -> int:
        return sum(self.counts)

    def sample_indices(self, seed: tf.Tensor) -> tf.Tensor:
        """Returns the (len(self),) example indices of the pass with a stateless `seed`."""
        if not self.shuffle:
            return tf.range(len(self), dtype=tf.int64)
        *seeds, final_seed = tf.unstack(tf.random.split(seed, len(self.groups) + 1))
        parts = [
            tf.gather(_shuffle(group, seed), tf.range(count) % len(group))
            for group, count, seed in zip(self.groups, self.counts, seeds, strict=True)
            if count
        ]
        return _shuffle(tf.concat(parts, axis=0), final_seed)

    def batch_indices(self, seed: tf.Tensor, batch_size: int, shard: Shard) -> tf.data.Dataset:
        """Yields (indices, valid_mask). The last batch is padded with repeated examples."""
        step_count = math.ceil(len(self) / batch_size)
        positions = tf.range(step_count * batch_size)
        positions = tf.reshape(positions, (step_count, shard.total, -1))[:, shard.position]
        indices = tf.gather(self.sample_indices(seed), positions % len(self))
        return tf.data.Dataset.from_tensor_slices((indices, positions < len(self)))


class Examples(Protocol):
    """Indexed examples with images and targets."""

    @property
    def sources(self) -> Sequence[str]:
        """The source name of each example."""

    def read_pass(
        self, sampler: Sampler, seed: tf.Tensor, batch_size: int, shard: Shard
    ) -> tf.data.Dataset:
        """Yields (images, targets, valid_mask) for ceil(len(sampler) / batch_size) batches.

        Examples outside `valid_mask` are padding, and their targets must not add to a loss.
        """


def build_dataset(
    examples: Examples,
    sampler: Sampler,
    seeds: tf.data.Dataset,
    batch_size: int,
    pad: bool = False,
    shard: Shard = Shard(),  # noqa: B008
) -> tf.data.Dataset:
    """Returns a finite dataset of (images, targets), with one pass for each element of `seeds`.

    Args:
        examples: The examples to read.
        sampler: Selects and orders them.
        seeds: Stateless seeds of shape (2,). A pass depends on nothing else.
        batch_size: The global batch size.
        pad: Whether to pad each pass's last batch with unlabeled examples, so that all batches have
            one shape and no replica gets an empty one.
        shard: The part of each batch to read.
    """

    def finish_batch(images: tf.Tensor, targets: Any, valid_mask: tf.Tensor) -> Any:
        if pad:
            size = batch_size // shard.total
            return tf.nest.map_structure(
                lambda values: tf.ensure_shape(values, (size, *values.shape[1:])), (images, targets)
            )
        count = tf.math.count_nonzero(valid_mask)
        return tf.nest.map_structure(lambda values: values[:count], (images, targets))

    step_count = int(seeds.cardinality()) * math.ceil(len(sampler) / batch_size)
    dataset = seeds.flat_map(lambda seed: examples.read_pass(sampler, seed, batch_size, shard))
    dataset = dataset.map(finish_batch).apply(tf.data.experimental.assert_cardinality(step_count))
    # Keras creates an iterator in every epoch. Graph rewrites and the autotuner's shutdown would
    # take longer than a short epoch does.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.prefetch(PREFETCH_BATCHES).with_options(options)


def create_pass_seeds(
    seed: int, epoch: tf.Variable | int | None, repeats: int = 1
) -> tf.data.Dataset:
    """Returns `repeats` seeds for the current value of `epoch`, or if None, new ones each time."""
    if epoch is None:
        numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(repeats)
    else:
        numbers = tf.data.Dataset.range(repeats).map(lambda index: epoch * repeats + index)
    return numbers.map(lambda number: tf.stack([tf.constant(seed, tf.int64), number]))


def _shuffle(values: tf.Tensor | np.ndarray, seed: tf.Tensor) -> tf.Tensor:
    return tf.gather(
        values, tf.argsort(tf.random.stateless_uniform(values.shape, seed, dtype=tf.float64))
    )
