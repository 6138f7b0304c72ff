"""The records that every reader returns, and the grouping of related faces."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np

from kp_tf.config.schema import ImageMode
from kp_tf.geometry import Box
from kp_tf.layouts import Layout
from kp_tf.layouts.conversion import LayoutConverter

Split = Literal["train", "validation", "test"]

# The coordinate of the top left pixel's center in formats whose origin is the image's corner.
CORNER_ORIGIN = 0.5
FACE_NUMBER = re.compile(r"(?<=\d)\s*_(\d{1,2})$")
MAX_FACES_PER_IMAGE = 12
# In these 300-W directories, a numeric suffix is always a face number.
FACE_NUMBER_DIRECTORIES = ("afw", "ibug")
# The path of an extracted 300-VW frame: 001/imgs/000001.png.
VIDEO_FRAME = re.compile(r"(.*[/\\]\d{3})[/\\][a-z]+[/\\]\d{6}\.\w+")


class LazyImage(Protocol):
    """An image that is decoded on demand."""

    @property
    def name(self) -> str: ...

    def read_bytes(self) -> bytes:
        """Returns bytes that identify the pixels, for cache keys."""

    def decode(self, mode: ImageMode = "L") -> np.ndarray:
        """Returns upright uint8 pixels: (height, width) for "L", (height, width, 3) for "RGB".

        A source without color may return (height, width) in either mode.
        """


@dataclass
class FaceRecord:
    """One face of a dataset. With neither points nor a box, it represents an unlabeled image.

    Attributes:
        points: (points, 2) pixel coordinates, NaN where unlabeled.
        group: Faces with the same group are assigned to the same split.
        box: Defaults to the bounding box of `points`.
        ignored: Whether a detector treats the face as neither positive nor background.
        source: The name of the data source, set during training.
        pseudo_labeled: Whether a model produced the labels.
        roll: The clockwise rotation in radians, set during detector training if it is known.
        labeled_size: The image's (width, height) according to the label file.
        visibility: (points,): 1 for visible, 0 for occluded, NaN for unknown. None if the labels
            have no such flags.
        location: The label's file and position in it, for messages.
    """

    image: LazyImage
    points: np.ndarray
    group: str
    box: Box | None = None
    split: Split = "train"
    ignored: bool = False
    source: str = ""
    pseudo_labeled: bool = False
    roll: float | None = None
    labeled_size: tuple[int, int] | None = None
    visibility: np.ndarray | None = None
    location: str = ""

    def __post_init__(self) -> None:
        # A point with only one coordinate cannot be transformed, so it counts as unlabeled.
        if self.points.size:
            self.points = np.where(np.isnan(self.points).any(axis=1)[:, None], np.nan, self.points)
        if self.box is None and self.has_points:
            self.box = Box.from_points(self.points)

    @property
    def has_points(self) -> bool:
        return bool(self.points.size) and not np.isnan(self.points).all()


class SkippedLabel(NamedTuple):
    """A label file or entry that a reader does not use. `face_count` is 0 if it is unknown."""

    location: str
    reason: str
    face_count: int


@dataclass(frozen=True)
class FaceSet:
    """A dataset's faces and layout. If `has_explicit_splits`, paths do not override the splits."""

    faces: list[FaceRecord]
    layout: Layout
    has_explicit_splits: bool = False
    skipped: list[SkippedLabel] = field(default_factory=list)

    def filter_splits(self, *splits: Split) -> FaceSet:
        """Returns the faces in `splits`."""
        return replace(self, faces=[face for face in self.faces if face.split in splits])

    def filter_labeled(self, *splits: Split) -> FaceSet:
        """Returns the faces in `splits` that have at least one labeled point."""
        faces = self.filter_splits(*splits).faces
        return replace(self, faces=[face for face in faces if face.has_points])

    def with_layout(self, layout: Layout) -> FaceSet:
        """Returns the faces converted to `layout`. Points without a counterpart are NaN."""
        if layout.points == self.layout.points:
            return replace(self, layout=layout)
        convert = LayoutConverter(self.layout, layout)
        faces = [
            replace(
                face,
                points=convert(face.points),
                visibility=convert.convert_visibility(face.visibility),
            )
            for face in self.faces
        ]
        return replace(self, faces=faces, layout=layout)


def decode_visibility_flags(faces: Iterable[FaceRecord]) -> None:
    """Converts COCO's flags in `visibility` in place: 2 is visible, 1 occluded and 0 unknown.

    Without any 2, the flags only mark labeled points, as in mmpose's datasets, and are dropped.
    """
    flagged = [(face, face.visibility) for face in faces if face.visibility is not None]
    has_occlusion_flags = any((flags == 2).any() for _, flags in flagged)
    for face, flags in flagged:
        visibility = np.where((flags == 1) | (flags == 2), flags - 1, np.nan)
        face.visibility = visibility if has_occlusion_flags else None


def group_by_image(faces: Iterable[FaceRecord]) -> list[list[FaceRecord]]:
    """Groups consecutive faces of the same image, so that it is decoded once."""
    return [list(group) for _, group in groupby(faces, lambda face: (face.image.name, face.source))]


def get_group_key(path: Path) -> str:
    """Returns one key for copies of an image: `123_1.jpg`, `123_2.jpg`, `123_1_mirror.jpg`."""
    # Roboflow names augmented copies NAME_jpg.rf.HASH.jpg, in any of its directories.
    if original := re.fullmatch(r"(.+)\.rf\.\w+", path.stem):
        return original[1]
    return str(path.parent / FACE_NUMBER.sub("", _get_unmirrored_stem(path)))


def refine_groups(faces: Iterable[FaceRecord]) -> None:
    """Corrects the groups from `get_group_key` in place, using the names of the whole dataset.

    Splits a numbered series such as `20240612_01.jpg` into images, and merges a video's frames.
    """
    faces_by_group, faces_by_video, groups = defaultdict(list), defaultdict(list), set()
    for face in faces:
        groups.add(face.group)
        if frame := VIDEO_FRAME.fullmatch(face.image.name):
            faces_by_video[frame[1]].append(face)
        elif face.group != face.image.name:
            faces_by_group[face.group].append(face)
    for group, members in faces_by_group.items():
        paths = [Path(face.image.name) for face in members]
        if _is_series(paths, group, is_only_group=len(groups) == 1):
            for face, path in zip(members, paths, strict=True):
                face.group = str(path.parent / _get_unmirrored_stem(path))
    for video, members in faces_by_video.items():
        for face in members:
            if len(faces_by_video) > 1 and face.group == get_group_key(Path(face.image.name)):
                face.group = video


def _is_series(paths: list[Path], group: str, is_only_group: bool) -> bool:
    """Returns whether the numeric suffixes of `paths` count images rather than faces."""
    if len(paths) < 2 or paths[0].parent.name.lower() in FACE_NUMBER_DIRECTORIES:
        return False
    if any(get_group_key(path) != group for path in paths):
        return False
    matches = (FACE_NUMBER.search(_get_unmirrored_stem(path)) for path in paths)
    numbers = {match[1] for match in matches if match}
    is_zero_padded = any(number.startswith("0") for number in numbers)
    return is_zero_padded or len(numbers) > (2 if is_only_group else MAX_FACES_PER_IMAGE)


def _get_unmirrored_stem(path: Path) -> str:
    return path.stem.lower().removesuffix("_mirror")
