"""Writes the annotated images of `--draw` and the aligned face crops of `--crops`."""

import filecmp
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from kp_tf.cli.predict.selection import PointSelection
from kp_tf.cli.predict.video import VideoWriter
from kp_tf.errors import UserError
from kp_tf.formats.predictions import FaceFileWriter, InputFile, Prediction
from kp_tf.inference.drawing import draw
from kp_tf.inference.face import Face
from kp_tf.outputs import Inputs, OutputGuard


class ImageWriter:
    """Saves drawings and crops. A directory of None disables that output."""

    def __init__(
        self,
        draw_directory: Path | None,
        crop_directory: Path | None,
        inputs: Sequence[InputFile],
        selection: PointSelection,
        guard: OutputGuard,
    ) -> None:
        self.draw_directory, self.selection, self.guard = draw_directory, selection, guard
        self.is_enabled = bool(draw_directory or crop_directory)
        self.crop_writer = None
        if crop_directory:
            # Raises once, rather than per image, if the model lacks the points for alignment.
            selection.mean_face.aligned(np.zeros((1, 1), np.uint8), size=8)
            self.crop_writer = FaceFileWriter(crop_directory, ".png", inputs, guard)

    def get_drawing_path(self, source: InputFile, frame_tag: str = "") -> Path | None:
        """Maps `a.jpg` to `a.jpg` and `a.png` to `a.png.jpg`, so that no two inputs collide."""
        suffixes = (".mp4",) if source.is_video else (".jpg", ".jpeg")
        suffix = "" if source.name.suffix.lower() in suffixes else suffixes[0]
        return self.draw_directory and self.draw_directory / f"{source.name}{frame_tag}{suffix}"

    @contextmanager
    def open_video(
        self, source: InputFile, file: Path, frame_rate: Fraction
    ) -> Iterator[VideoWriter]:
        """Yields the writer of a video's drawing, which replaces `file` if the block succeeds."""
        with (
            self.guard.reserve(file, Inputs(lambda: [self._get_owner(source)])),
            self.guard.write_atomically(file) as temporary_path,
            VideoWriter(temporary_path, frame_rate) as writer,
        ):
            yield writer

    def draw_faces(self, pixels: np.ndarray, faces: Sequence[Face]) -> Image.Image:
        return draw(pixels, map(self.selection.select_points, faces))

    def save(self, pixels: np.ndarray, faces: Sequence[Face], prediction: Prediction) -> None:
        """Saves the crops of an image or video frame, and the drawing of an image."""
        if self.crop_writer:
            crops = [Image.fromarray(face.aligned(pixels)) for face in faces]
            contents = [_encode_image(crop, "PNG") for crop in crops]
            self.crop_writer.write(prediction, self.crop_writer.get_stem(prediction), contents)
        source = prediction.source
        if not source.is_video and (file := self.get_drawing_path(source, prediction.frame_tag)):
            # A dataset's copy of the image may predate the manifest's owners.
            if file.is_file() and filecmp.cmp(file, source.path, shallow=False):
                raise UserError(
                    f"{file}: is an input or its copy, so it was not overwritten. "
                    "Choose another output path."
                )
            content = _encode_image(
                self.draw_faces(pixels, faces), "JPEG", quality=92, subsampling=0
            )
            self.guard.write_files({file: content}, self._get_owner(source))

    def _get_owner(self, source: InputFile) -> str:
        return f"drawing:{self.guard.identify_input(source.path)}"


def _encode_image(image: Image.Image, format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
