"""Runs a TFLite model with LiteRT."""

import threading

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kp_tf.errors import UserError

# Resizing an interpreter costs half an invocation. Each thread therefore caches one interpreter per
# input shape up to this size, and one per pyramid level above it.
SMALL_INPUT_SIZE = 96 * 96


class TFLiteNetwork:
    """The `Network` of a TFLite file. It runs one image at a time on the calling thread."""

    def __init__(self, content: bytes, name: str) -> None:
        self.content, self.name, self._thread_local = content, name, threading.local()
        try:
            (interpreter := self._create_interpreter()).allocate_tensors()
            signature = interpreter.get_signature_runner()
            self._input_index = signature.get_input_details()["image"]["index"]
        except (ValueError, RuntimeError, KeyError) as error:
            raise UserError(f"{name}: LiteRT can't load this model ({str(error)[:200]})") from error
        details = signature.get_output_details()
        self._outputs = {output: detail["index"] for output, detail in details.items()}

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        if len(images) == 1:
            return self._run_image(images)
        results = [self._run_image(image[None]) for image in images]
        return {key: np.concatenate([result[key] for result in results]) for key in self._outputs}

    def __reduce__(self) -> tuple:
        return type(self), (self.content, self.name)

    def _create_interpreter(self) -> Interpreter:
        return Interpreter(model_content=self.content, num_threads=1)

    def _run_image(self, image: np.ndarray) -> dict[str, np.ndarray]:
        interpreters = vars(self._thread_local)
        key = str(image.shape if image.size <= SMALL_INPUT_SIZE else image.size.bit_length() // 2)
        interpreter, shape = interpreters.get(key) or (self._create_interpreter(), None)
        if image.shape != shape:
            interpreter.resize_tensor_input(self._input_index, image.shape)
            interpreter.allocate_tensors()
            interpreters[key] = interpreter, image.shape
        interpreter.set_tensor(self._input_index, image)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in self._outputs.items()}
