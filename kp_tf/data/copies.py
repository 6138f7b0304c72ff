"""Finds exact, re-encoded, resized and mirrored copies of images, in O(n log n) time."""

import hashlib
from collections.abc import Sequence
from itertools import batched

import numpy as np

from kp_tf.cache import evict_cache_files, get_cache_file, load_cached, map_images
from kp_tf.config.schema import NON_FACES
from kp_tf.errors import UserError
from kp_tf.formats.records import FaceRecord, group_by_image
from kp_tf.geometry import Box
from kp_tf.images.fingerprints import (
    FACE_FLIP,
    FACE_LENGTH,
    FINGERPRINT_DTYPE,
    FRAME_FLIP,
    compute_face_tolerance,
    compute_fingerprint,
    compute_frame_tolerance,
    describe_region,
    flip_regions,
)
from kp_tf.progress import track_progress

IMAGES_PER_FILE = 1000
# Candidates are each image's nearest neighbors, in this many of the lowest frequencies.
NEIGHBOR_COUNT, SEARCH_DIMENSIONS = 4, 6
# A neighbor may be 1 + SEARCH_EPSILON times as far as the true one, which bounds a query's time.
SEARCH_EPSILON, SEARCH_RADIUS = 3, 20


def get_fingerprint_box(faces: Sequence[FaceRecord]) -> Box | None:
    """Returns the largest face's box among the records of one image."""
    boxes = (face.box for face in faces if face.box and face.source != NON_FACES)
    return max(boxes, key=lambda box: box.side, default=None)


def load_fingerprints(faces: Sequence[FaceRecord]) -> np.ndarray:
    """Returns each face's image fingerprint. That of an unreadable image is all zeros."""

    def fingerprint_image(image_faces: list[FaceRecord]) -> bytes:
        try:
            pixels = image_faces[0].image.decode()
        except UserError:
            return bytes(FINGERPRINT_DTYPE.itemsize)
        fields = compute_fingerprint(pixels, get_fingerprint_box(image_faces))
        return np.array(fields, FINGERPRINT_DTYPE).tobytes()

    def load_chunk(chunk: Sequence[list[FaceRecord]]) -> memoryview:
        file = get_cache_file(chunk, list(map(get_fingerprint_box, chunk)), ".fingerprints")
        return load_cached(file, lambda: map_images(fingerprint_image, chunk))

    images = group_by_image(faces)
    chunks = list(batched(images, IMAGES_PER_FILE, strict=False))
    content = b"".join(map(load_chunk, track_progress(chunks, "Hashing")))
    evict_cache_files()
    return np.frombuffer(content, FINGERPRINT_DTYPE).repeat(list(map(len, images)))


def select_unique_images(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns an index for each distinct exact hash, and each fingerprint's position among them.

    Of identical images, the one with the largest face region represents them.
    """
    regions = fingerprints["region"]
    order = np.lexsort((regions[:, :2].sum(axis=1), ~regions.any(axis=1)))
    hashes, first_indices = np.unique(fingerprints["exact"][order], return_index=True)
    return order[first_indices], np.searchsorted(hashes, fingerprints["exact"])


def find_copy_pairs(faces: Sequence[FaceRecord], fingerprints: np.ndarray) -> np.ndarray:
    """Returns (pairs, 2) indices of copies, among images with distinct exact hashes.

    A pair's frames must match, and so must the pixels of both images at the face of each.
    """
    file = get_cache_file([], hashlib.sha256(fingerprints.tobytes()).digest(), ".pairs")
    content = load_cached(file, lambda: [_confirm_neighbors(faces, fingerprints).tobytes()])
    evict_cache_files()
    return np.frombuffer(content, np.int64).reshape(-1, 2)


def describe_regions(
    faces: Sequence[FaceRecord],
    fingerprints: np.ndarray,
    indices: np.ndarray,
    regions: np.ndarray,
    flips: np.ndarray,
) -> np.ndarray:
    """Returns the coefficients of the images at `indices` in `regions`, after optional flips.

    An image is decoded only for a region that is not its fingerprint's, and the result is cached.
    """
    regions, coefficients = flip_regions(regions, flips), fingerprints["face"][indices]
    missing_mask = (regions != fingerprints["region"][indices]).any(axis=1)
    if missing_mask.any():
        requests, inverse = np.unique(
            np.c_[indices, regions][missing_mask], axis=0, return_inverse=True
        )
        by_image = np.split(requests, np.flatnonzero(np.diff(requests[:, 0])) + 1)

        def describe_image(rows: np.ndarray) -> bytes:
            pixels = faces[rows[0, 0]].image.decode()
            return b"".join(describe_region(pixels, row[1:]).tobytes() for row in rows.tolist())

        key = requests.tobytes(), fingerprints[np.unique(requests[:, 0])].tobytes()
        file = get_cache_file([], key, ".regions")
        content = load_cached(file, lambda: map_images(describe_image, by_image))
        described = np.frombuffer(content, np.float32).reshape(-1, FACE_LENGTH)
        coefficients[missing_mask] = described[inverse]
    return np.where(flips[:, None], coefficients * FACE_FLIP, coefficients)


def _confirm_neighbors(faces: Sequence[FaceRecord], fingerprints: np.ndarray) -> np.ndarray:
    pairs = _find_neighbors(fingerprints)
    sizes, frames = fingerprints["size"][pairs], fingerprints["frame"]
    tolerances = compute_frame_tolerance(frames[pairs[:, 0]], sizes.min(axis=1))
    plain, flipped = (
        pairs[np.linalg.norm(frames[pairs[:, 0]] - frames[pairs[:, 1]] * sign, axis=1) < tolerances]
        for sign in (1, FRAME_FLIP)
    )
    pairs, flips = np.r_[plain, flipped], np.arange(len(plain) + len(flipped)) >= len(plain)
    for owner in (0, 1):
        expected, sizes = fingerprints[pairs[:, owner]], fingerprints["size"][pairs]
        regions = expected["region"]
        actual = describe_regions(faces, fingerprints, pairs[:, 1 - owner], regions, flips)
        is_resized = (sizes[:, 0] != sizes[:, 1]).any(axis=1)
        tolerances = compute_face_tolerance(actual, regions, sizes.min(axis=1), is_resized)
        match_mask = np.linalg.norm(actual - expected["face"], axis=1) < tolerances
        pairs, flips = pairs[match_mask], flips[match_mask]
    return np.unique(pairs, axis=0).astype(np.int64)


def _find_neighbors(fingerprints: np.ndarray) -> np.ndarray:
    """Returns (pairs, 2) indices of images with similar frames, in either orientation.

    The search by frame finds copies whose labels differ. The search by frame and face finds the
    copies among images from a fixed camera, whose frames are all alike.
    """
    # SciPy takes longer to import than a cached data set takes to load.
    from scipy.spatial import KDTree

    frames, faces = (
        np.where(flip < 0, abs(fingerprints[key]), fingerprints[key])[:, :SEARCH_DIMENSIONS]
        for key, flip in (("frame", FRAME_FLIP), ("face", FACE_FLIP))
    )
    count, keys = len(fingerprints), []
    for vectors in (frames, np.c_[frames, faces]):
        # Queries in the tree's order stay within the processor's cache.
        tree = KDTree(vectors)
        _, neighbors = tree.query(
            vectors[tree.indices],
            NEIGHBOR_COUNT + 1,
            SEARCH_EPSILON,
            distance_upper_bound=SEARCH_RADIUS,
        )
        indices = tree.indices[:, None]
        pair_keys = np.minimum(indices, neighbors) * count + np.maximum(indices, neighbors)
        keys.append(pair_keys[(neighbors != indices) & (neighbors < count)])
    return np.stack(np.divmod(np.unique(np.concatenate(keys)), count), axis=1)
