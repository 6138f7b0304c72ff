"""Compares a TFLite model's single-thread latency with one pass of MediaPipe's network.

    pip install --no-deps --target peer mediapipe==0.10.21
    python benchmarks/networks.py mobile peer/mediapipe/modules/face_landmark/face_landmark.tflite

Both run interleaved in the same LiteRT version. Neither time includes cropping.
"""

import timeit
from pathlib import Path

import numpy as np
import typer
from ai_edge_litert.interpreter import Interpreter

from kp_tf.inference.networks import ModelFile

ROUNDS, RUNS = 30, 50


def load_interpreter(file: Path) -> Interpreter:
    interpreter = Interpreter(str(file), num_threads=1)
    interpreter.allocate_tensors()
    image = interpreter.get_input_details()[0]
    interpreter.set_tensor(image["index"], np.random.default_rng(0).random(image["shape"], "f"))
    return interpreter


def main(model: str, peer: Path) -> None:
    loaded = ModelFile(model)
    settings = loaded.metadata.predict
    passes = 1 + settings.mirror
    if settings.passes == 2:
        passes = 1 + len(settings.zooms) * passes
    interpreters = [load_interpreter(loaded.file), load_interpreter(peer)]
    rounds = [
        [timeit.timeit(interpreter.invoke, number=RUNS) for interpreter in interpreters]
        for _ in range(ROUNDS)
    ]
    kp_tf_ms, peer_ms = 1000 * np.array(rounds).T / RUNS
    low, ratio, high = np.percentile(passes * kp_tf_ms / peer_ms, [10, 50, 90])
    print(f"{model}: {loaded.file.stat().st_size:,} bytes, {passes} x {np.median(kp_tf_ms):.3f} ms")
    print(f"{peer.name}: {peer.stat().st_size:,} bytes, {np.median(peer_ms):.3f} ms")
    print(f"All passes over the peer's single pass: {ratio:.3f} ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    typer.run(main)
