"""Encodes the annotated videos of `--draw` with PyAV, which is an optional dependency."""

from contextlib import AbstractContextManager
from fractions import Fraction
from pathlib import Path

import numpy as np

TIME_BASE = Fraction(1, 90_000)


class VideoWriter(AbstractContextManager):
    """Encodes H.264 without audio. Timestamps are preserved, so the frame rate may vary."""

    def __init__(self, file: Path, frame_rate: Fraction) -> None:
        import av

        self.container = av.open(str(file.absolute()), "w", "mp4")
        options = {"preset": "veryfast", "crf": "20"}
        self.stream: av.VideoStream = self.container.add_stream("libx264", frame_rate, options)
        self.stream.codec_context.time_base = TIME_BASE
        self.start_time: float | None = None
        self.last_pts = -1

    def __exit__(self, *_: object) -> None:
        with self.container:
            if self.start_time is not None:
                self.container.mux(self.stream.encode())

    def add_frame(self, pixels: np.ndarray, time: float) -> None:
        import av

        # YUV 4:2:0 requires an even width and height.
        pixels = pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2]
        if self.start_time is None:
            self.start_time, codec = time, self.stream.codec_context
            codec.height, codec.width = pixels.shape[:2]
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        self.last_pts = max(self.last_pts + 1, round((time - self.start_time) / TIME_BASE))
        frame.pts, frame.time_base = self.last_pts, TIME_BASE
        self.container.mux(self.stream.encode(frame))
