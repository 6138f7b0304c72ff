"""Training throughput of kp_tf and of PyTorch, over full epochs with augmentation.

    pip install torch
    python benchmarks/training.py kaggle_cnn PATH_TO_DATA

Both use a GPU if there is one. Each contender has its own process, and they alternate, so that
background load affects all of them equally.
"""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import typer

from kp_tf import load_config
from kp_tf.data import Datasets

# `input_pipeline` only iterates over kp_tf's dataset, so its ratio is its fraction of a step.
CONTENDERS = ("kp_tf", "input_pipeline", "pytorch_tuned")

run_epoch: Callable


def create_kp_tf_epoch(datasets: Datasets, input_only: bool) -> tuple[Callable, int]:
    """Returns a function that runs one epoch, and the number of weights that it trains."""
    import tensorflow as tf

    from kp_tf.training.distribution import distribute_dataset
    from kp_tf.training.trainer import Trainer

    trainer = Trainer(datasets, tf.distribute.get_strategy())
    dataset = distribute_dataset(
        trainer.strategy, lambda **options: datasets.build_train(trainer.batch_size, **options)
    )

    def run() -> None:
        if input_only:
            for _ in dataset:
                pass
        else:
            trainer.model.fit(dataset, shuffle=False, verbose=0)

    # The PyTorch networks have no confidence output.
    weights = [w for w in trainer.model.trainable_weights if "sureness" not in w.path]
    return run, sum(int(np.prod(weight.shape)) for weight in weights)


def set_up(contender: str, name: str, path: str, face_count: int | None) -> tuple[int, int]:
    """Returns the numbers of faces and weights that this contender trains."""
    global run_epoch
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", TF_CPP_MIN_LOG_LEVEL="3")
    config = load_config(name, data=path)
    data = Datasets(config).data
    data = replace(data, train=data.train.select(np.arange(len(data.train))[:face_count]))
    if contender.startswith("pytorch"):
        from pytorch_peers import create_pytorch_epoch

        is_tuned, pairs = contender == "pytorch_tuned", data.layout.mirror_pairs
        run_epoch, weight_count = create_pytorch_epoch(config, data.train, pairs, is_tuned)
    else:
        run_epoch, weight_count = create_kp_tf_epoch(Datasets(config, data), contender != "kp_tf")
    return len(data.train), weight_count


def time_epoch() -> float:
    start = time.perf_counter()
    run_epoch()
    return time.perf_counter() - start


def main(
    config: str, data: str, epochs: int = 3, faces: int | None = None, untuned: bool = False
) -> None:
    """Times EPOCHS epochs after a warm-up. FACES limits the data, and UNTUNED adds a contender."""
    contenders = [*CONTENDERS, *["pytorch_untuned"] * untuned]
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for name in contenders
        }
        sizes = {
            process.submit(set_up, name, config, data, faces).result()
            for name, process in processes.items()
        }
        assert len(sizes) == 1, f"The contenders differ in faces or weights: {sizes}"
        timings = [
            {name: process.submit(time_epoch).result() for name, process in processes.items()}
            for _ in range(1 + epochs)
        ][1:]

    face_count, weight_count = sizes.pop()
    print(f"{config}: {face_count} faces per epoch, {weight_count:,} weights")
    for name in contenders:
        rate = face_count / statistics.median(seconds[name] for seconds in timings)
        ratios = sorted(seconds[name] / seconds["kp_tf"] for seconds in timings)
        print(
            f"  {name:<17}{rate:8.1f} images/s  {statistics.median(ratios):.3f} of kp_tf's time "
            f"({ratios[0]:.3f} to {ratios[-1]:.3f})"
        )


if __name__ == "__main__":
    typer.run(main)
