"""The entries of a model's `trained_on`, and the test of whether an image is among them.

An entry has 30 hexadecimal digits: the signs of 24 frame coefficients (6), the face's region (6),
its tolerance and quantization step (2), and its 16 coefficients in steps, modulo 16 (16). The
modulus keeps the low bits, in which a copy agrees with its original and a similar image does not.
Models of 0.1.0 and 0.2.0 store `ImageHashes` instead, which have other lengths.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched

import numpy as np

from kp_tf.data.copies import describe_regions, select_unique_images
from kp_tf.formats.records import FaceRecord
from kp_tf.images.fingerprints import (
    FACE_LENGTH,
    FRAME_FLIP,
    MAX_LEVEL,
    compute_face_tolerance,
    compute_frame_tolerance,
)
from kp_tf.images.hashes import ImageHashes, ImageHashSet

ENTRY_BYTES, MODULUS = 15, 16
# A tolerance is stored in six bits, as the exponent of TOLERANCE_BASE.
MIN_TOLERANCE, TOLERANCE_BASE, MAX_EXPONENT = 0.005, 2**0.2, 63
# Two bits select the step, as a fraction of the tolerance: the finest at which a downscaled copy is
# still within MAX_DISTANCE.
STEP_FRACTIONS = np.array([0.25, 0.35, 0.5, 0.7])
# In steps: the usual bound of the rounding error's norm, and the largest distance of a match. An
# unrelated face is within MAX_DISTANCE with a probability of 4e-10.
ROUNDING_DISTANCE, MAX_DISTANCE = 1.3, 4.5
# A sign is compared if its coefficient exceeds this fraction of the frame's tolerance.
SIGN_MARGIN = 0.4
# A copy counts as downscaled if its tolerance exceeds the original's by this factor.
DOWNSCALE_RATIO = 1.1
# Bounds the memory for candidates when all frames are alike.
MAX_COMPARISONS = 2**21


class SeenImages:
    """The images that a model, its teacher or its starting model trained on."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self.entries = set(entries)
        self._hashes = ImageHashSet(self.entries)
        text = "".join(sorted(entry for entry in self.entries if len(entry) == 2 * ENTRY_BYTES))
        table = np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, ENTRY_BYTES)
        levels = np.minimum(_unpack_digits(table[:, 3:4]), MAX_LEVEL)
        self._signs = _to_integers(table[:, :3])
        self._regions = np.c_[levels, table[:, 4:6].astype(np.int8)]
        self._tolerances, self._steps = _decode_scales(table[:, 6])
        self._codes = _unpack_digits(table[:, 7:])

    def find_seen(self, faces: Sequence[FaceRecord], fingerprints: np.ndarray) -> np.ndarray:
        """Returns a (faces,) mask of those whose image is a seen image or a copy of one."""
        if not self.entries or not len(faces):
            return np.zeros(len(faces), bool)
        indices, inverse = select_unique_images(fingerprints)
        faces, fingerprints = [faces[index] for index in indices], fingerprints[indices]
        is_readable = fingerprints["exact"] != b""
        seen_mask = np.array([entry in self.entries for entry in encode_entries(fingerprints)])
        for index in np.flatnonzero(~seen_mask & is_readable):
            hashes = (fingerprints[key][index].decode() for key in ("exact", "perceptual"))
            seen_mask[index] = ImageHashes(*hashes) in self._hashes
        remaining = np.flatnonzero(~seen_mask & is_readable & (len(self._signs) > 0))
        batch_size = max(1, MAX_COMPARISONS // max(1, len(self._signs)))
        for batch in batched(remaining, batch_size, strict=False):
            seen_mask[self._find_copies(faces, fingerprints, np.array(batch))] = True
        return (seen_mask & is_readable)[inverse]

    def merge_entries(self, fingerprints: np.ndarray) -> list[str]:
        """Returns the `trained_on` of a model that inherits these images and trains on others."""
        fingerprints = fingerprints[select_unique_images(fingerprints)[0]]
        counts = Counter(fingerprints["perceptual"].astype(str).tolist())
        # An older hash is redundant, unless it also stands for other images of a fixed camera.
        redundant = {text for text, count in counts.items() if count == 1}
        redundant |= set(fingerprints["exact"].astype(str).tolist())
        return sorted(self.entries - redundant | set(encode_entries(fingerprints)))

    def _find_copies(
        self, faces: Sequence[FaceRecord], fingerprints: np.ndarray, indices: np.ndarray
    ) -> np.ndarray:
        """Returns those of `indices` that match an entry's frame signs and face coefficients."""
        frames = fingerprints["frame"][indices]
        margins = SIGN_MARGIN * compute_frame_tolerance(frames, fingerprints["size"][indices])
        masks = _to_integers(_pack_frame_bits(abs(frames) > margins[:, None]))
        signs = np.array([_to_integers(_pack_frame_bits(frames * s > 0)) for s in (1, FRAME_FLIP)])
        flips, queries, entries = np.nonzero((signs[..., None] ^ self._signs) & masks[:, None] == 0)
        indices, regions, steps = indices[queries], self._regions[entries], self._steps[entries]
        actual = describe_regions(faces, fingerprints, indices, regions, flips == 1)
        residuals = (actual / steps[:, None] - self._codes[entries] + MODULUS / 2) % MODULUS
        distances = np.linalg.norm(residuals - MODULUS / 2, axis=1)

        sizes, original = fingerprints["size"][indices], self._tolerances[entries]
        tolerances = compute_face_tolerance(actual, regions, sizes, False)
        is_resized = tolerances > DOWNSCALE_RATIO * original
        tolerances = compute_face_tolerance(actual, regions, sizes, is_resized)
        limits = np.hypot(np.maximum(tolerances, original) / steps, ROUNDING_DISTANCE)
        # A face with less contrast than the limit would match by its small coefficients alone.
        has_contrast = np.linalg.norm(actual, axis=1) > MAX_DISTANCE * steps
        return indices[(distances < np.minimum(limits, MAX_DISTANCE)) & has_contrast]


def encode_entries(fingerprints: np.ndarray) -> list[str]:
    """Returns each fingerprint's entry of `trained_on`."""
    faces, regions = fingerprints["face"], fingerprints["region"]
    sizes = np.maximum(fingerprints["size"], 1)
    tolerances, downscaled = (
        np.maximum(compute_face_tolerance(faces, regions, sizes, is_resized), MIN_TOLERANCE)
        for is_resized in (False, True)
    )
    exponents = np.round(np.log(tolerances / MIN_TOLERANCE) / np.log(TOLERANCE_BASE))
    choices = np.searchsorted(STEP_FRACTIONS[:-1], downscaled / tolerances / MAX_DISTANCE)
    scales = np.minimum(exponents, MAX_EXPONENT).astype(int) * len(STEP_FRACTIONS) + choices
    codes = np.round(faces / _decode_scales(scales)[1][:, None]).astype(int) % MODULUS
    table = np.c_[
        _pack_frame_bits(fingerprints["frame"] > 0),
        regions[:, 0].astype(int) * MODULUS + regions[:, 1],
        regions[:, 2:],
        scales,
        codes.reshape(-1, FACE_LENGTH // 2, 2) @ (MODULUS, 1),
    ]
    return [row.tobytes().hex() for row in table.astype(np.uint8)]


def _decode_scales(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tolerances and the steps that these bytes encode."""
    exponents, choices = np.divmod(scales, len(STEP_FRACTIONS))
    tolerances = MIN_TOLERANCE * TOLERANCE_BASE ** exponents.astype(float)
    return tolerances, tolerances * STEP_FRACTIONS[choices]


def _pack_frame_bits(bits: np.ndarray) -> np.ndarray:
    """Packs a bit for each frame coefficient but the constant one into (count, 3) bytes."""
    return np.packbits(bits[:, 1:], axis=1)


def _to_integers(triples: np.ndarray) -> np.ndarray:
    return triples @ np.array([2**16, 2**8, 1], np.int32)


def _unpack_digits(table: np.ndarray) -> np.ndarray:
    return np.stack(np.divmod(table, MODULUS), axis=2).reshape(len(table), 2 * table.shape[1])
