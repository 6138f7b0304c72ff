"""CPU time and peak memory from label files to crops, first with an empty cache and then again.

python benchmarks/loading.py kaggle_cnn PATH_TO_DATA
"""

import json
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import typer

from kp_tf.config.loading import load_config
from kp_tf.data.preparation import prepare_data


def load(config: str, path: str) -> str:
    start = time.process_time()
    data = prepare_data(load_config(config, [f"data.path={json.dumps(path)}"]))
    seconds = time.process_time() - start
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{len(data.train) + len(data.validation)} faces, {seconds:.2f} s, {megabytes:.0f} MB"


def main(config: str, data: str) -> None:
    with tempfile.TemporaryDirectory() as os.environ["KP_TF_CACHE"]:
        for label in ("first run", "second run"):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(f"{label}: {process.submit(load, config, data).result()}")


if __name__ == "__main__":
    typer.run(main)
