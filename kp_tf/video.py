"""Tracks the faces of a video file. It needs PyAV, which is an optional dependency."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.containers import is_container_truncated
from kp_tf.images.loading import MAX_PIXELS
from kp_tf.inference.face import Face
from kp_tf.inference.landmarker import Landmarker
from kp_tf.inference.tracker import Tracker

if TYPE_CHECKING:
    import av

# FFmpeg gets an open file and no protocol, so a playlist cannot read other files or hosts.
DEMUXER_OPTIONS = {"protocol_whitelist": "none"}
# These demuxers read the duration from a header. Others estimate it from the file's size.
DURATION_DEMUXERS = {"mov", "matroska", "avi", "flv", "mxf"}
# These render text as video.
TEXT_DEMUXERS = {"tty", "bin", "adf", "idf", "xbin"}
# A complete video may be this many seconds shorter than its header declares.
DURATION_TOLERANCE = 0.25
DEFAULT_FRAME_RATE = 30


class TruncatedVideoError(UserError):
    """Raised after the readable frames of a truncated or corrupt video."""


@dataclass(frozen=True, eq=False)
class TrackedFrame:
    """One frame of `track_video`.

    Args:
        index: The frame's number, from 0.
        time: The presentation time in seconds from the start of the file. It always increases.
        image: (height, width, 3) uint8 RGB pixels, rotated and scaled as a player shows them.
        faces: The visible faces in the pixels of `image`, ordered by track ID. It may be empty.
        frame_rate: The video's nominal frames per second.
    """

    index: int
    time: float
    image: np.ndarray = field(repr=False)
    faces: list[Face]
    frame_rate: Fraction


def track_video(
    path: str | os.PathLike[str],
    landmarker: Landmarker | str | Path | None = None,
    *,
    smooth: bool = True,
) -> Generator[TrackedFrame]:
    """Decodes a video one frame at a time, and tracks its faces.

    Args:
        path: A file in any container that PyAV decodes, except playlists.
        landmarker: A `Landmarker`, or a model's name or path. Defaults to "mobile".
        smooth: Whether to filter jitter from the keypoints.

    Returns:
        An iterator over all frames, including those without a face.

    Raises:
        UserError: During iteration, if PyAV is missing, the file cannot be read or the model cannot
            track. For a truncated or corrupt video, it is raised after the readable frames.

    Example:
        ```python
        for frame in kp_tf.track_video("clip.mp4"):
            print(frame.index, frame.time, [face.id for face in frame.faces])
        ```
    """
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"path must be a video file's path, not {path!r:.60}")
    with VideoReader(Path(path).expanduser()) as video:
        tracker = Tracker(landmarker, fps=float(video.frame_rate), smooth=smooth)
        for index, (image, time) in enumerate(video.read_frames()):
            yield TrackedFrame(index, time, image, tracker(image, time), video.frame_rate)


def is_video_file(file: Path) -> bool:
    """Returns whether PyAV is installed, and finds a video rather than an image in `file`."""
    try:
        with VideoReader(file) as video:
            return not (video.demuxer.endswith("_pipe") or video.demuxer == "image2")
    except UserError:
        return False


class VideoReader(AbstractContextManager):
    """Decodes a file up to its first error."""

    def __init__(self, file: Path) -> None:
        try:
            import av
        except ImportError:
            raise UserError(f"{file}: video needs PyAV; pip install av") from None
        with ExitStack() as stack:
            try:
                source = stack.enter_context(file.open("rb"))
                self.container = av.open(source, "r", options=DEMUXER_OPTIONS)
            except (av.FFmpegError, OSError) as error:
                raise UserError(f"{file}: cannot read this video ({error.strerror})") from error
            stack.enter_context(self.container)
            self.file, self.demuxer = file, self.container.format.name.partition(",")[0]
            cover = av.stream.Disposition.attached_pic
            streams = [
                item for item in self.container.streams.video if cover not in item.disposition
            ]
            if not streams or self.demuxer in TEXT_DEMUXERS:
                raise UserError(f"{file}: has no video stream")
            self.stream, self._resources = streams[0], stack.pop_all()
        self.frame_rate = Fraction(str(self.stream.guessed_rate or DEFAULT_FRAME_RATE))
        self._is_complete = False
        self._packet_times: deque[float] = deque()

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def read_frames(self) -> Iterator[tuple[np.ndarray, float]]:
        """Yields each frame's RGB pixels as displayed, and its time in seconds."""
        import av

        reason, frame_count, interval = "it has no frames", 0, float(1 / self.frame_rate)
        previous_time, offset = -interval, -(self.container.start_time or 0) / av.time_base
        converter = av.video.reformatter.VideoReformatter()
        try:
            for frame in self._decode_packets():
                time = previous_time + interval
                if (timestamp := self._get_timestamp(frame)) is not None:
                    # Timestamps restart where two recordings were concatenated.
                    offset = offset if timestamp + offset > previous_time else time - timestamp
                    time = timestamp + offset
                pixels = converter.reformat(frame, self._get_display_width(frame), None, "rgb24")
                yield _apply_display_matrix(pixels.to_ndarray(), frame), round(time, 6) + 0.0
                previous_time, frame_count = time, frame_count + 1
        except av.FFmpegError as error:
            reason = error.strerror or reason
        if not frame_count:
            raise UserError(f"{self.file}: cannot read this video ({reason})")
        if not self._is_complete or is_container_truncated(self.file, self.demuxer):
            raise TruncatedVideoError(
                f"{self.file}: is truncated or corrupt after {frame_count} frames"
            )

    def _get_timestamp(self, frame: av.VideoFrame) -> float | None:
        """AVI has no presentation times: its frames are shown at the packets' times, in order."""
        return self._packet_times.popleft() if self._packet_times else frame.time

    def _get_display_width(self, frame: av.VideoFrame) -> int:
        ratio = Fraction(str(self.stream.sample_aspect_ratio or 1))
        width = max(round(frame.width * ratio), 1)
        if width * frame.height > MAX_PIXELS:
            raise UserError(f"{self.file}: has over {MAX_PIXELS // 10**6} megapixels per frame")
        return width

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        stream, end_time, is_corrupt = self.stream, 0.0, False
        if stream.codec_context:
            stream.codec_context.thread_type = "AUTO"
        # AVI declares a frame count, with one tick per frame. Matroska declares only the duration
        # of its longest stream, which may be audio, so all its streams are demuxed.
        ticks = stream.frames and max(stream.duration or 0, stream.frames)
        duration = ticks * (stream.time_base or 0) or (self.container.duration or 0) / 10**6
        for packet in self.container.demux([stream] if ticks else []):
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end_time = max(end_time, float((start + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                is_corrupt |= packet.is_corrupt
                if self.demuxer == "avi" and packet.dts is not None:
                    self._packet_times.append(float(packet.dts * packet.time_base))
                # The last packet is empty, and flushes the decoder.
                if not (is_corrupt and packet.size):
                    yield from stream.decode(packet)
        min_end_time = duration - DURATION_TOLERANCE - 1 / self.frame_rate
        is_short = self.demuxer in DURATION_DEMUXERS and end_time < min_end_time
        self._is_complete = not (is_corrupt or is_short)


def _apply_display_matrix(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` would form a reference cycle, which keeps the frame until a collection.
    side_data = SideDataContainer(frame)  # type: ignore[call-arg]
    if (matrix := side_data.get("DISPLAYMATRIX")) is not None:
        # The pixel at (x, y) is displayed at (a * x + c * y, b * x + d * y).
        (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)
