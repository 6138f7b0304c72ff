"""The records that the writers take, and the naming of per-face output files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kp_tf.formats.records import CORNER_ORIGIN, FaceRecord, SkippedLabel
from kp_tf.geometry import Box
from kp_tf.layouts import Layout
from kp_tf.outputs import OutputGuard

CLASS_NAME = "face"
# A point with a lower visibility gets the flag for occlusion in COCO and YOLO files.
MIN_VISIBILITY = 0.5
# Ends the file stem of every face of an image but the first.
FACE_TAG = re.compile(r"\.face\d+$")


class InputFile(NamedTuple):
    """An image or video to predict on.

    Attributes:
        name: `path` relative to the common directory of all inputs. Outputs mirror it.
        stem: `name` without its suffix, unless that could collide with another input's outputs.
        boxes: Face boxes that replace detection.
        is_video: Whether it is decoded as a video instead of an image.
    """

    path: Path
    name: Path
    stem: Path
    boxes: list[Box] | None = None
    is_video: bool = False

    def get_path_from(self, directory: Path) -> str:
        """Returns the path to store in a label file in `directory`. Absolute paths are kept."""
        if self.path.is_absolute():
            return self.path.as_posix()
        path, base = Path(os.path.abspath(self.path)), os.path.abspath(directory)
        # In a symlinked directory, ".." is the parent of the link's target.
        start = base if path.is_relative_to(base) else directory.resolve()
        return Path(os.path.relpath(path, start)).as_posix()


class PredictedFace(NamedTuple):
    """A face with the points to write. `record` is its `Face.to_dict` for those points."""

    id: int
    box: Box
    score: float
    points: np.ndarray
    record: dict[str, Any]

    def get_visibility_flags(self) -> list[int]:
        """Returns COCO's flag for each point: 2 if visible, 1 if occluded."""
        visibility = self.record.get("visibility", [1] * len(self.points))
        return [2 if probability >= MIN_VISIBILITY else 1 for probability in visibility]


class OutputSchema(NamedTuple):
    """The layout to write, whether it differs from the model's, and the mean face in it."""

    layout: Layout
    is_subset: bool
    mean_face: PredictedFace


class Prediction(NamedTuple):
    """The faces of an image, of a multi-page image's page, or of a video's frame.

    Attributes:
        frame: The index of the page or frame.
        size: The upright (width, height).
        time: A video frame's presentation time in seconds.
    """

    source: InputFile
    frame: int | None
    size: tuple[int, int]
    faces: Sequence[PredictedFace]
    time: float | None = None

    @property
    def frame_tag(self) -> str:
        """Follows the stem of its files. A first page has none, so that it reads back as labels."""
        return f".frame{self.frame}" if self.frame or self.source.is_video else ""

    def get_location(self, directory: Path) -> dict[str, Any]:
        """Returns `file`, relative to `directory`, and `frame` and `time` if they apply."""
        location = {
            "file": self.source.get_path_from(directory),
            "frame": self.frame,
            "time": self.time,
        }
        return {key: value for key, value in location.items() if value is not None}

    def to_relative_coordinates(self, face: PredictedFace) -> tuple[np.ndarray, np.ndarray]:
        """Returns (points, 2) and the box's (2, 2) corners as fractions of the image size.

        Labeling tools reject values outside [0, 1], so such points are NaN and the box is clipped.
        """
        left, top, width, height = face.box
        corners = np.array([[left, top], [left + width, top + height]])
        points = (face.points.astype(float) + CORNER_ORIGIN) / self.size
        points[((points < 0) | (points > 1)).any(axis=1)] = np.nan
        return points, ((corners + CORNER_ORIGIN) / self.size).clip(0, 1)


Writer = Callable[[Prediction], None]


class FaceFileWriter:
    """Writes one file per face: `NAME`, `NAME.face1`, and in a video `NAME.frame7.face1`."""

    def __init__(
        self,
        directory: Path,
        suffix: str,
        inputs: Sequence[InputFile],
        guard: OutputGuard,
        is_label: bool = False,
    ) -> None:
        self.directory, self.suffix, self.guard, self.is_label = directory, suffix, guard, is_label
        # Indexed by image or frame, so that each directory is listed once.
        self.existing_files: dict[str, list[Path]] = defaultdict(list)
        for parent in {directory / source.stem.parent for source in inputs}:
            for file in parent.glob(f"*{suffix}"):
                self.existing_files[FACE_TAG.sub("", str(file.with_suffix("")))].append(file)

    def get_stem(self, prediction: Prediction) -> str:
        """Prefers the stem of an earlier run, which its other inputs may have changed."""
        source, tag = prediction.source, prediction.frame_tag
        names = dict.fromkeys([source.stem, source.name, source.name.with_suffix("")])
        stems = [f"{self.directory / name}{tag}" for name in names]
        return next((stem for stem in stems if self.has_labeled(stem, source)), stems[0])

    def has_labeled(self, stem: str, source: InputFile) -> bool:
        """Returns whether the label files at `stem` were written for `source`."""
        file = Path(f"{stem}{self.suffix}")
        return self.is_label and self.guard.has_written(file, self._get_owner(source))

    def write(
        self,
        prediction: Prediction,
        stem: str,
        contents: Sequence[bytes],
        before_commit: Callable[[], None] | None = None,
    ) -> None:
        """Writes all of an image's files and deletes stale ones. See `OutputGuard.write_files`."""
        face_tags = (f".face{face.id}" if face.id > 0 else "" for face in prediction.faces)
        files = [Path(f"{stem}{tag}{self.suffix}") for tag in face_tags]
        self.guard.write_files(
            dict(zip(files, contents, strict=True)),
            self._get_owner(prediction.source),
            sorted(set(self.existing_files.pop(stem, ())) - set(files)),
            self.is_label,
            before_commit,
        )

    def _get_owner(self, source: InputFile) -> str:
        return f"faces:{self.guard.identify_input(source.path)}"


def is_page(image_name: str) -> bool:
    """Returns whether the `frame` of a written face is a page of its image."""
    return image_name.lower().endswith((".tif", ".tiff"))


def skip_later_pages(
    faces: Sequence[FaceRecord], pages: Sequence[tuple[str, int | None]]
) -> tuple[list[FaceRecord], list[SkippedLabel]]:
    """Keeps the faces on first pages. `pages` has each face's location and page index."""
    reason = "is on a later page of a TIFF, but labels require its first page"
    kept = [face for face, (_, page) in zip(faces, pages, strict=True) if not page]
    return kept, [SkippedLabel(location, reason, 1) for location, page in pages if page]
