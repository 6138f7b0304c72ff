"""Runs a `Landmarker` over many inputs in parallel, and continues after a failed input."""

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from kp_tf.cli.console import print_error
from kp_tf.cli.predict.images import ImageWriter
from kp_tf.cli.predict.output import Output
from kp_tf.cli.predict.selection import PointSelection
from kp_tf.errors import UserError, collect_errors
from kp_tf.formats.predictions import InputFile, Prediction, Writer
from kp_tf.images.loading import load_pages
from kp_tf.inference.landmarker import Landmarker
from kp_tf.progress import track_progress
from kp_tf.video import TruncatedVideoError, track_video

logger = logging.getLogger(__name__)

# Each thread holds a decoded image, and more threads would only contend for the GIL.
MAX_THREADS = 4
# Results hold no pixels. A long queue keeps the other threads busy behind a slow image.
PREFETCH_PER_THREAD = 16


class UnreadPageError(UserError):
    """Raised after the earlier pages of an image, whose results are kept."""


@dataclass(frozen=True)
class BatchPredictor:
    landmarker: Landmarker
    selection: PointSelection
    images: ImageWriter
    output: Output
    smooth: bool = True

    def run(self, inputs: Sequence[InputFile], write: Writer) -> int:
        """Writes the predictions in input order. Returns the number of failed inputs."""
        failure_count = empty_count = 0
        for future in track_progress(self._submit_inputs(inputs), "Predicting", len(inputs)):
            try:
                face_count = 0
                # Closed here if `write` fails, so that a video's drawing is discarded at once.
                with closing(future.result()) as predictions:
                    for prediction in predictions:
                        write(prediction)
                        face_count += len(prediction.faces)
                empty_count += not face_count
            except UserError as error:
                is_partial = isinstance(error, TruncatedVideoError | UnreadPageError)
                if len(inputs) == 1 and not is_partial:
                    raise
                failure_count += 1
                print_error(error)
        if empty_count:
            logger.info(f"Found no face in {empty_count} of {len(inputs)} files")
        return failure_count

    def _submit_inputs(self, inputs: Sequence[InputFile]) -> Iterator[Future]:
        """Yields one future per input. A bounded queue keeps memory use constant."""
        # The extra thread runs native code on the core of one that waits for the GIL.
        thread_count = min((os.process_cpu_count() or 1) + 1, MAX_THREADS)
        with ThreadPoolExecutor(thread_count) as pool:
            queue: deque[Future] = deque()
            for source in inputs:
                predict = self._predict_video if source.is_video else self._predict_image
                queue.append(pool.submit(predict, source))
                if len(queue) > PREFETCH_PER_THREAD * thread_count:
                    yield queue.popleft()
            yield from queue

    def _predict_image(self, source: InputFile) -> Generator[Prediction]:
        """Returns each page's prediction. A later error is raised after the earlier pages."""
        if self.output.path:
            self.output.guard.identify_input(source.path)  # Hashed in parallel, and then cached.
        mode = "RGB" if self.images.is_enabled else None
        pages = load_pages(source.path, mode, logger.info)
        predictions: list[Prediction] = []
        page_errors: list[UserError | OSError] = []
        pixels: np.ndarray | None = next(pages)
        while pixels is not None:
            next_pixels = None
            with collect_errors(page_errors):
                next_pixels = next(pages, None)
            if next_pixels is not None and (
                source.boxes is not None or not self.output.supports_video
            ):
                option = "this format" if source.boxes is None else "--boxes"
                page_errors.append(
                    UserError(
                        f"{source.path}: has several pages, but {option} covers only the first"
                    )
                )
                next_pixels = None
            try:
                faces = self.landmarker(pixels, source.boxes)
            except UserError as error:
                raise UserError(f"{source.path}: {error}") from None
            page = len(predictions) if predictions or next_pixels is not None else None
            predictions.append(
                self.selection.create_prediction(source, page, pixels.shape[1::-1], faces)
            )
            try:
                self.images.save(pixels, faces, predictions[-1])
            except UserError as error:
                return _yield_then_raise(predictions, error)
            pixels = next_pixels
        return _yield_then_raise(
            predictions, UnreadPageError(page_errors[0]) if page_errors else None
        )

    def _predict_video(self, source: InputFile) -> Generator[Prediction]:
        """Yields each frame's prediction. As a generator, it runs in the consuming thread."""
        if source.boxes is not None:
            raise UserError(f"{source.path}: --boxes does not support videos")
        file, writer, truncation = self.images.get_drawing_path(source), None, None
        frame_count = empty_count = 0
        with ExitStack() as stack:
            frames = track_video(source.path, self.landmarker, smooth=self.smooth)
            try:
                for frame in stack.enter_context(closing(frames)):
                    image, faces = frame.image, frame.faces
                    prediction = self.selection.create_prediction(
                        source, frame.index, image.shape[1::-1], faces, frame.time
                    )
                    if file:
                        writer = writer or stack.enter_context(
                            self.images.open_video(source, file, frame.frame_rate)
                        )
                        writer.add_frame(
                            np.asarray(self.images.draw_faces(image, faces)), frame.time
                        )
                    self.images.save(image, faces, prediction)
                    frame_count, empty_count = frame_count + 1, empty_count + (not faces)
                    yield prediction
            except TruncatedVideoError as error:
                truncation = error  # The drawing of the readable frames is kept.
        if empty_count:
            logger.info(f"{source.path}: found no face in {empty_count} of {frame_count} frames")
        if truncation:
            raise truncation


def _yield_then_raise(
    predictions: list[Prediction], error: UserError | None
) -> Generator[Prediction]:
    """Lets the labels be written even though a later step failed."""
    yield from predictions
    if error:
        raise error
