"""Throughput of the input pipeline on 224 px crops, against a bare reader of the same shards.

python benchmarks/input_pipeline.py 300W_DIRECTORY
"""

import math
import statistics
import time

import tensorflow as tf
import typer

from kp_tf import load_config
from kp_tf.data import Datasets, crop_examples

REPEATS = 3


def create_bare_dataset(datasets: Datasets, batch_size: int) -> tf.data.Dataset:
    """Reads, batches and decodes the records in order, without shuffling or labels."""
    crops = datasets.data.train
    record_bytes = math.prod(crops.shape)
    paths = list(dict.fromkeys(path for path, _ in crops.locations))
    files = list(map(str, paths)), [path.stat().st_size % record_bytes for path in paths]
    records = tf.data.Dataset.from_tensor_slices(files).flat_map(
        lambda path, footer: tf.data.FixedLengthRecordDataset(
            path, record_bytes, None, tf.cast(footer, "int64")
        )
    )
    batches = records.repeat(REPEATS).batch(batch_size)
    return batches.map(lambda batch: (tf.io.decode_raw(batch, tf.uint8),)).prefetch(4)


def measure_rate(dataset: tf.data.Dataset) -> float:
    start = time.perf_counter()
    return sum(len(batch[0]) for batch in dataset) / (time.perf_counter() - start)


def main(data: str, batch_size: int = 32, rounds: int = 5) -> None:
    config = load_config("ibug_resnet18", data=data)
    datasets = Datasets(config)
    contenders = {"bare": create_bare_dataset(datasets, batch_size)}
    contenders["in memory"] = datasets.build_train(batch_size, repeats=REPEATS, pad=True)
    crop_examples.MAX_IN_MEMORY_BYTES = 0
    streamed = Datasets(config, datasets.data)
    contenders["streamed"] = streamed.build_train(batch_size, repeats=REPEATS, pad=True)
    rates = [
        {name: measure_rate(dataset) for name, dataset in contenders.items()} for _ in range(rounds)
    ]
    for name in contenders:
        rate = statistics.median(result[name] for result in rates)
        ratio = statistics.median(result[name] / result["bare"] for result in rates)
        print(f"{name:<10}{rate:8.0f} crops/s  {ratio:.2f} of the bare rate")


if __name__ == "__main__":
    typer.run(main)
