"""iBUG's `.pts` files: one per face, named after its image, with 1-based coordinates."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from kp_tf.errors import UserError
from kp_tf.formats.image_search import find_image_for_label
from kp_tf.formats.parsing import check_point_count, parse_faces, parse_point, read_lines
from kp_tf.formats.predictions import FACE_TAG, FaceFileWriter, InputFile, Prediction, Writer
from kp_tf.formats.records import FaceRecord, FaceSet, Split, get_group_key
from kp_tf.images.loading import ImageFile
from kp_tf.layouts import get_layout_by_count
from kp_tf.outputs import OutputGuard, create_other_input_error

ORIGIN = 1
TEST_DIRECTORIES = {"testset", "ibug", "01_indoor", "02_outdoor"}


class ImageIndex:
    """A hidden file that maps the stems of a directory's predicted `.pts` files to their images.

    The format cannot store an image path, and an annotated copy may have the image's name.
    """

    def __init__(self, directory: Path) -> None:
        self.file = directory / ".kp_tf-photos"
        self.paths: dict[str, str] = {}
        for line in self.file.read_bytes().splitlines() if self.file.is_file() else ():
            with suppress(ValueError, TypeError):  # A full disk may have truncated an entry.
                stem, path = json.loads(line)
                self.paths[str(stem)] = str(path)

    def find_image(self, stem: str) -> ImageFile | None:
        path = self.file.parent / self.paths.get(stem, "")
        return ImageFile(path.resolve()) if path.is_file() else None

    def add_image(self, stem: str, relative_path: str) -> None:
        if self.paths.get(stem) != relative_path:
            self.paths[stem] = relative_path
            with self.file.open("a") as stream:
                stream.write(f"\n{json.dumps([stem, relative_path])}")


def read_labels(*files: Path) -> FaceSet:
    load_index = cache(ImageIndex)

    def parse_face(file: Path) -> FaceRecord:
        index, stem = load_index(file.parent), FACE_TAG.sub("", file.stem)
        image = index.find_image(file.stem) or index.find_image(stem)
        image = image or find_image_for_label(file, stem)
        split: Split = "test" if file.parent.name.lower() in TEST_DIRECTORIES else "train"
        return FaceRecord(image, _read_points(file), get_group_key(image.path), split=split)

    faces = parse_faces(parse_face, zip(files))
    if _has_negated_points(faces):
        faces = list(map(_decode_negated_points, faces))
    return FaceSet(faces, get_layout_by_count(len(faces[0].points)))


def _has_negated_points(faces: list[FaceRecord]) -> bool:
    """Returns whether most points with two negative coordinates are on their face when negated.

    That is MERL-RAV's mark of occlusion. A point that is just beyond the image's corner is near
    its face either way.
    """
    votes: list[bool] = []
    for points in (face.points for face in faces if face.box and max(face.box[:2]) < -1):
        negated, positive = points[(points < -1).all(axis=1)], points[(points > 0).all(axis=1)]
        if len(negated) and len(positive):
            before, after = (
                np.linalg.norm(candidates[:, None] - positive, axis=2).min(axis=1)
                for candidates in (negated, -negated)
            )
            spacing = np.ptp(positive, axis=0).max() / 2
            votes += ((before > spacing) & (before > 2 * after)).tolist()
    return 2 * sum(votes) > len(votes)


def _decode_negated_points(face: FaceRecord) -> FaceRecord:
    """(-x, -y) is an occluded point at (x, y), and (-1, -1) one without a position."""
    is_occluded = (face.points < 0).all(axis=1, keepdims=True)
    points = np.where(is_occluded & (face.points != -1), -face.points, face.points)
    return replace(face, points=points, box=None, visibility=1.0 - is_occluded[:, 0])


def _read_points(file: Path) -> np.ndarray:
    lines = read_lines(file)
    texts = [text for _, text in lines]
    header = re.search(r"n_points\s*:\s*(\d+)", "\n".join(texts), re.IGNORECASE)
    if not header or "{" not in texts or "}" not in texts:
        raise UserError(f"{file}: expected 'n_points: N' and points between {{ and }}")
    body = lines[texts.index("{") + 1 : texts.index("}")]
    points = [parse_point(location, text.split()) for location, text in body]
    check_point_count(file, len(points), int(header[1]))
    return np.array(points)


def create_writer(directory: Path, inputs: Sequence[InputFile], guard: OutputGuard) -> Writer:
    """Returns a writer of one file per face into `directory`."""
    face_files = FaceFileWriter(directory, ".pts", inputs, guard, is_label=True)
    load_index = cache(ImageIndex)

    def check_same_image(stem: Path, source: InputFile) -> None:
        """Raises if existing files label another image. It covers files without an owner."""
        if not (files := face_files.existing_files.get(str(stem))):
            return
        image = load_index(stem.parent).find_image(stem.name)
        if not image and not any(map(guard.is_unmodified_output, files)):
            with suppress(UserError):
                image = find_image_for_label(files[0], stem.name)
        if image and guard.identify_input(image.path) != guard.identify_input(source.path):
            raise create_other_input_error(min(files))

    def index_image(stem: Path, source: InputFile) -> None:
        load_index(stem.parent).add_image(stem.name, source.get_path_from(stem.parent))

    def write(prediction: Prediction) -> None:
        stem, source = face_files.get_stem(prediction), prediction.source
        contents, before_commit = [_encode_points(face.points) for face in prediction.faces], None
        if not prediction.frame_tag:
            if not face_files.has_labeled(stem, source):
                check_same_image(Path(stem), source)
            before_commit = partial(index_image, Path(stem), source) if contents else None
        face_files.write(prediction, stem, contents, before_commit)

    return write


def _encode_points(points: np.ndarray) -> bytes:
    lines = "".join(f"{x + ORIGIN:.3f} {y + ORIGIN:.3f}\n" for x, y in points.tolist())
    return f"version: 1\nn_points: {len(points)}\n{{\n{lines}}}\n".encode()
