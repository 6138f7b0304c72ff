"""A disk cache for slow per-image results.

Each file is named by a hash of all its inputs, and ends with a checksum of its content.
"""

import hashlib
import io
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
import PIL
from platformdirs import user_cache_path

from kp_tf.cache_eviction import evict_files, lease_file
from kp_tf.config.metadata import find_model_file
from kp_tf.errors import InputErrors, UserError, collect_errors
from kp_tf.files import list_files, write_atomically
from kp_tf.formats.records import FaceRecord, group_by_image
from kp_tf.progress import track_progress

# Increment it with any change to how cached results are computed.
CACHE_VERSION = 6
IMAGES_PER_FILE = 200
CHECKSUM_BYTES = 4

# The cache directories that have grown since their last eviction.
_grown_directories: set[Path] = set()


def get_cache_directory() -> Path:
    directory = Path(os.environ.get("KP_TF_CACHE") or user_cache_path("kp_tf"))
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    return directory


def get_cache_file(images: Sequence[list[FaceRecord]], settings: object, suffix: str) -> Path:
    """Returns the path for a result that depends on the images' bytes and `repr(settings)`."""
    key = hashlib.sha256(repr((CACHE_VERSION, PIL.__version__, cv2.__version__, settings)).encode())
    for faces in images:
        # A missing image gives a key that no file has, and is reported when it is decoded.
        with collect_errors([]):
            key.update(hashlib.sha256(faces[0].image.read_bytes()).digest())
    return get_cache_directory() / f"{key.hexdigest()[:32]}{suffix}"


def load_cached(file: Path, compute: Callable[[], Iterable[bytes]]) -> memoryview:
    """Returns a cache file's verified content, which `compute` provides if there is none.

    The file starts with that content, and is not evicted while this process runs.
    """
    lease_file(file)
    with suppress(FileNotFoundError):
        stored = memoryview(file.read_bytes())
        if stored[-CHECKSUM_BYTES:] == _compute_checksum(file, stored[:-CHECKSUM_BYTES]):
            return stored[:-CHECKSUM_BYTES]
    content = b"".join(compute())
    with write_atomically(file, durable=False) as temporary_path, temporary_path.open("wb") as out:
        out.writelines([content, _compute_checksum(file, content)])
    _grown_directories.add(file.parent)
    return memoryview(content)


def evict_cache_files() -> None:
    """Applies the size limit if this process has written to the cache since the last call."""
    if (directory := get_cache_directory()) in _grown_directories:
        _grown_directories.discard(directory)
        evict_files(directory)


def hash_model(name: str) -> str:
    """Returns a hash of a model's files, for the cache keys of its predictions."""
    file = find_model_file(name)
    files = list_files(file) if file.is_dir() else [file]
    return _hash_files(tuple((file, file.stat().st_mtime_ns) for file in files))


def map_images[Image, Result](
    function: Callable[[Image], Result], images: Iterable[Image]
) -> list[Result]:
    """Calls `function` on each of `images` in parallel, and reports all failures in one error."""
    errors: list[UserError | OSError] = []
    results = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for future in [pool.submit(function, image) for image in images]:
            with collect_errors(errors):
                results.append(future.result())
    if errors:
        raise InputErrors(errors)
    return results


def map_images_cached(
    function: Callable[[list[FaceRecord]], np.ndarray],
    faces: Sequence[FaceRecord],
    settings: object,
    description: str,
) -> list[np.ndarray]:
    """Returns `function`'s array for each image. The key is the images, boxes and `settings`."""

    def compute_archive(images: Sequence[list[FaceRecord]]) -> list[bytes]:
        np.savez(stream := io.BytesIO(), *map_images(function, images))
        return [stream.getvalue()]

    results = []
    chunks = list(batched(group_by_image(faces), IMAGES_PER_FILE, strict=False))
    for images in track_progress(chunks, description):
        boxes = [[face.box for face in image_faces] for image_faces in images]
        file = get_cache_file(images, (settings, boxes), ".npz")
        content = load_cached(file, partial(compute_archive, images))
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            results += [archive[f"arr_{index}"] for index in range(len(images))]
    evict_cache_files()
    return results


def _compute_checksum(file: Path, content: bytes | memoryview) -> bytes:
    """Returns a CRC-32 that also covers the file's name, so that a misplaced file is invalid."""
    return zlib.crc32(content, zlib.crc32(file.name.encode())).to_bytes(CHECKSUM_BYTES)


@cache
def _hash_files(files_and_times: tuple[tuple[Path, int], ...]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file, _ in files_and_times)).hexdigest()
