"""Exact image hashes, and the perceptual hashes that models of 0.2.0 store."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import cv2
import numpy as np

# A perceptual hash is the signs of a thumbnail's lowest DCT coefficients, followed by one byte
# each for its mean and standard deviation, which separate images of similar composition.
THUMBNAIL_SIDE, SIGN_BITS, STATISTIC_BITS = 32, 72, 16
EXACT_DIGITS, PERCEPTUAL_DIGITS = 16, (SIGN_BITS + STATISTIC_BITS) // 4
MAX_STATISTIC_DIFFERENCE = 1
# A larger image is first sampled at this size, because averaging is fast only by whole factors.
SAMPLED_SIDE = 256
# Multi-index hashing: hashes that differ in fewer bits than they have bands share a band.
BAND_COUNT = 6
MAX_HAMMING_DISTANCE = BAND_COUNT - 1
# The (row, column) of each coefficient, interleaved so that every band has low frequencies.
_FREQUENCIES = sorted(np.ndindex(12, 12), key=lambda uv: uv[0] ** 2 + uv[1] ** 2)[1 : SIGN_BITS + 1]
ROWS, COLUMNS = np.concatenate([_FREQUENCIES[band::BAND_COUNT] for band in range(BAND_COUNT)]).T
# A horizontal flip negates the odd horizontal frequencies.
FLIP_MASK = int.from_bytes(np.packbits(COLUMNS % 2).tobytes()) << STATISTIC_BITS


class ImageHashes(NamedTuple):
    """An image's two hexadecimal hashes. `exact` is invariant to horizontal flips."""

    exact: str
    perceptual: str

    @classmethod
    def from_image(cls, image: np.ndarray, thumbnail: np.ndarray) -> Self:
        """Hashes a (height, width) grayscale image, given its `create_thumbnail`."""
        views = (image, cv2.flip(image, 1))
        exact = min(hashlib.sha256(np.ascontiguousarray(view).data).hexdigest() for view in views)
        signs = np.packbits(cv2.dct(thumbnail)[ROWS, COLUMNS] > 0)
        statistics = bytes([round(thumbnail.mean()), round(thumbnail.std())])
        return cls(exact[:EXACT_DIGITS], (signs.tobytes() + statistics).hex())


class ImageHashSet:
    """A set of exact or perceptual hashes, whose membership test also matches near-duplicates."""

    def __init__(self, hashes: Iterable[str]) -> None:
        self.hashes = set(hashes)
        self._by_band: dict[tuple[int, int], list[int]] = defaultdict(list)
        for bits in (int(text, 16) for text in self.hashes if len(text) == PERCEPTUAL_DIGITS):
            for band in _split_bands(bits):
                self._by_band[band].append(bits)

    def __contains__(self, image: ImageHashes) -> bool:
        return image.exact in self.hashes or any(self.find_duplicates(image))

    def find_duplicates(self, image: ImageHashes) -> Iterator[str]:
        """Yields the stored perceptual hashes of rescaled, re-encoded or flipped duplicates."""
        bits = int(image.perceptual, 16)
        for query in (bits, bits ^ FLIP_MASK):
            for band in _split_bands(query):
                for candidate in self._by_band.get(band, ()):
                    if _is_near_duplicate(query, candidate):
                        yield f"{candidate:0{PERCEPTUAL_DIGITS}x}"


def create_thumbnail(image: np.ndarray) -> np.ndarray:
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    if image.size > SAMPLED_SIDE**2:
        image = cv2.resize(image, (SAMPLED_SIDE, SAMPLED_SIDE), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA).astype(np.float32)


def _split_bands(bits: int) -> list[tuple[int, int]]:
    size = SIGN_BITS // BAND_COUNT
    return [(i, (bits >> (STATISTIC_BITS + i * size)) % 2**size) for i in range(BAND_COUNT)]


def _is_near_duplicate(first: int, second: int) -> bool:
    if ((first ^ second) >> STATISTIC_BITS).bit_count() > MAX_HAMMING_DISTANCE:
        return False
    differences = (abs((first >> shift) % 256 - (second >> shift) % 256) for shift in (0, 8))
    return max(differences) <= MAX_STATISTIC_DIFFERENCE
