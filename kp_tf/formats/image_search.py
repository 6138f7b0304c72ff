"""Resolves the image file that a label refers to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from kp_tf.errors import UserError
from kp_tf.images.loading import IMAGE_SUFFIXES, ImageFile

MAX_NAME_LENGTH, MAX_PATH_DEPTH = 1024, 64
IMAGE_DIRECTORY = re.compile(r"(?i)(jpeg)?(image|img|photo|picture|pic|frame)s?(_.*)?")
LABEL_DIRECTORY = re.compile(r"(?i)ann(o|ot|otation)?s?|labels?|landmarks?|(key)?points|pts")


class _Listing(NamedTuple):
    """A directory's images, its subdirectories, and all entries. Keys are normalized names."""

    images: dict[str, list[Path]]
    subdirectories: list[Path]
    entries: dict[str, list[Path]]


def find_image(location: str, name: str, directories: Sequence[Path]) -> ImageFile:
    """Searches `directories` in order, then the image directories related to the first one.

    `name` may lack its suffix, differ in case, or be an absolute path from another machine.
    """
    name = name.strip().replace("\\", "/")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise UserError(f"{location}: invalid image name '{name[:40]}'")
    for directory in directories:
        if os.path.isfile(directory / name):
            return ImageFile(directory / name)
    parts, tails = PureWindowsPath(name).parts, [name]
    if PureWindowsPath(name).anchor:
        tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
    tiers = [*([directory] for directory in directories), _list_related(directories[0])]
    for tail in tails:
        for tier in tiers:
            paths = (resolve_spelling((root / tail).parent) / Path(tail).name for root in tier)
            if matches := [image for path in paths for image in _match_images(path)]:
                return _get_unique_match(location, matches)
    raise UserError(f"{location}: no such image, {directories[0] / name}")


def find_image_for_label(label_file: Path, stem: str | None = None) -> ImageFile:
    """Finds the image with the label file's stem, in its directory or a related one."""
    stem = stem or label_file.stem
    matches = _match_images(label_file.parent / stem) or [
        image for root in _list_related(label_file.parent) for image in _match_images(root / stem)
    ]
    if not matches:
        raise UserError(f"{label_file}: no such image, {stem}.*")
    return _get_unique_match(str(label_file), matches)


def find_same_stem_images(image: Path) -> list[Path]:
    """Returns the images in `image`'s directory that differ from it only in their suffix."""
    matches = _match_images(image.with_suffix(""))
    return [path for path in matches if path.stem == image.stem and path.name != image.name]


def list_subdirectories(directory: Path) -> list[Path]:
    return _list_directory(directory).subdirectories


def resolve_spelling(path: Path) -> Path:
    """Returns the only existing path that differs at most in case and Unicode composition."""
    if os.path.exists(path) or not 1 < len(path.parts) < MAX_PATH_DEPTH:
        return path
    parent = resolve_spelling(path.parent)
    matches = _list_directory(parent).entries.get(_normalize_name(path.name), [])
    return matches[0] if len(matches) == 1 else parent / path.name


def _get_unique_match(location: str, matches: list[Path]) -> ImageFile:
    image, *duplicates = dict.fromkeys(matches)
    if duplicates:
        root = os.path.commonpath([image, duplicates[0]])
        first, second = (path.relative_to(root) for path in (image, duplicates[0]))
        raise UserError(f"{location}: matches both {first} and {second}; move one of them")
    return ImageFile(image)


def _list_related(directory: Path) -> list[Path]:
    """Returns the directories that may contain the images for the labels in `directory`.

    These are its children and siblings with names such as `images`, all siblings of a directory
    with a name such as `labels`, and `*/train` for `labels/train`.
    """
    siblings = _list_directory(directory.parent).subdirectories
    candidates = _list_directory(directory).subdirectories + siblings
    related = [path for path in candidates if IMAGE_DIRECTORY.fullmatch(path.name)]
    related += [path / path.name for path in related]  # Archives often extract to images/images.
    if LABEL_DIRECTORY.fullmatch(directory.name):
        return related + siblings
    if LABEL_DIRECTORY.fullmatch(directory.parent.name):
        roots = _list_directory(directory.parent.parent).subdirectories
        return related + [root / directory.name for root in roots]
    return related


def _match_images(path: Path) -> list[Path]:
    """Returns the images whose name or stem is `path.name`, preferring an exact case match."""
    matches = _list_directory(path.parent).images.get(_normalize_name(path.name), [])
    return [image for image in matches if path.name in (image.name, image.stem)] or matches


def _normalize_name(name: str) -> str:
    """Removes differences in case and Unicode composition: macOS stores names decomposed."""
    return unicodedata.normalize("NFC", name).lower()


def _list_directory(directory: Path) -> _Listing:
    try:
        return _scan_directory(directory, directory.stat().st_mtime_ns)
    except OSError, ValueError:
        return _Listing({}, [], {})


@lru_cache(maxsize=1024)
def _scan_directory(directory: Path, mtime_ns: int) -> _Listing:
    """`mtime_ns` is only a part of the cache key."""
    listing = _Listing(defaultdict(list), [], defaultdict(list))
    for path in sorted(path for path in directory.iterdir() if not path.name.startswith(".")):
        name = _normalize_name(path.name)
        listing.entries[name].append(path)
        if path.suffix.lower() in IMAGE_SUFFIXES:
            listing.images[name].append(path)
            listing.images[_normalize_name(path.stem)].append(path)
        elif not path.suffix and path.is_dir():
            listing.subdirectories.append(path)
    return listing
