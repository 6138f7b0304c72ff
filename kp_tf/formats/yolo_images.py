"""Lists the images of a YOLO dataset, with their splits and label files."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import get_args

from kp_tf.errors import UserError
from kp_tf.files import list_files
from kp_tf.formats.image_search import resolve_spelling
from kp_tf.formats.parsing import map_entries, read_lines
from kp_tf.formats.records import SkippedLabel, Split
from kp_tf.formats.splits import infer_directory_splits
from kp_tf.images.loading import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

IMAGE_DIRECTORY = "images"
# An MPO file is a JPEG with further images appended.
READABLE_SUFFIXES = {*IMAGE_SUFFIXES, ".mpo"}


def get_label_path(image: Path) -> Path:
    """Replaces the suffix by `.txt` and the last `images` directory by `labels`, as YOLO does."""
    parts = list(reversed(image.with_suffix(".txt").parts))
    if IMAGE_DIRECTORY in parts:
        parts[parts.index(IMAGE_DIRECTORY)] = "labels"
    return Path(*reversed(parts))


def list_images(
    file: Path, root: str, entries: Mapping[Split, list[str]]
) -> tuple[dict[Path, Split], list[SkippedLabel]]:
    """Returns each image's split, and the labels that have no readable image.

    An image that is listed twice is held out, unless that would leave the earlier split empty.

    Args:
        file: The YAML file.
        root: Its `path`.
        entries: Each split's directories, and text files of image paths.
    """
    roots = [*filter(None, [_resolve_path(root, [file.parent], any_tail=True)]), file.parent]
    splits: dict[Path, Split] = {}
    directories: dict[Path, Split] = {}
    for split in get_args(Split):
        images = []
        for entry in entries.get(split, ()):
            path = _resolve_path(entry, roots)
            if path is None and split == "train":
                raise UserError(f"{file}: no such directory or list, {entry}")
            if path is None:
                logger.warning(
                    f"{file}: skipping the {split} split, because {entry} does not exist"
                )
            elif path.is_dir():
                directories.setdefault(path, split)
                images += [
                    item for item in list_files(path) if item.suffix.lower() in READABLE_SUFFIXES
                ]
            else:
                lines = ((*line, [path.parent, *roots]) for line in read_lines(path))
                images += map_entries(_find_listed_image, lines)
        _add_split(splits, images, split, file)
    for directory in (path for path, split in directories.items() if split == "train"):
        _hold_out_subdirectories(splits, directory)
    label_files = set(map(get_label_path, splits))
    skipped = (label for path in directories for label in _find_unused_labels(path, label_files))
    return splits, list(dict.fromkeys(skipped))


def _add_split(splits: dict[Path, Split], images: list[Path], split: Split, file: Path) -> None:
    """Assigns `images` to `split`, except those of an earlier split that they contain entirely."""
    listed = set(images)
    emptied = set(splits.values()) - {name for path, name in splits.items() if path not in listed}
    for name in sorted(emptied):
        key, count = "val" if split == "validation" else split, list(splits.values()).count(name)
        logger.warning(f"{file}: `{key}` is ignored for {count} images, which are the {name} split")
    splits |= {image: split for image in images if splits.get(image) not in emptied}


def _hold_out_subdirectories(splits: dict[Path, Split], directory: Path) -> None:
    """Moves the training images in a subdirectory such as `test` to that split."""
    prefix = os.path.join(directory, "")
    images = [
        path for path, split in splits.items() if split == "train" and str(path).startswith(prefix)
    ]
    directory_splits = infer_directory_splits(map(os.path.dirname, images), directory)
    splits |= {image: directory_splits[os.path.dirname(image)] or "train" for image in images}


def _find_listed_image(location: str, name: str, roots: list[Path]) -> Path:
    if (image := _resolve_path(name, roots)) is None:
        raise UserError(f"{location}: no such image, {name[:200]}")
    return image


def _find_unused_labels(directory: Path, used: set[Path]) -> list[SkippedLabel]:
    label_directory = get_label_path(directory / "image").parent
    files = list_files(label_directory) if label_directory.is_dir() else []
    unused = [file for file in files if file.suffix == ".txt" and file not in used]
    others = {get_label_path(path): path for path in (list_files(directory) if unused else ())}
    return [
        SkippedLabel(
            str(file),
            f"{others[file].name} has an unsupported image format; convert it to PNG"
            if others.get(file, file) != file
            else "has no image",
            len(read_lines(file)),
        )
        for file in unused
        if file.name != "classes.txt"
    ]


def _resolve_path(name: str, roots: list[Path], any_tail: bool = False) -> Path | None:
    """Also tries the tails of an absolute path, and drops Roboflow's `..` or CVAT's `data`."""
    path = PureWindowsPath(name)
    has_prefix = path.parts[:1] in (("..",), ("data",))
    tail_count = len(path.parts) if path.anchor or any_tail else 1 + has_prefix
    tails = [path.as_posix(), *("/".join(path.parts[start:]) for start in range(1, tail_count))]
    if path.parts[:1] == ("..",) and not any_tail:
        tails.reverse()  # The parent directory may contain another Roboflow dataset.
    candidates = [root / tail for tail in tails for root in roots]
    match = next(filter(os.path.exists, candidates), None) or next(
        filter(os.path.exists, map(resolve_spelling, candidates)), None
    )
    return match and Path(os.path.normpath(match))
