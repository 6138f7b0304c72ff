"""Seeded splits that keep together a person, and an image with its copies."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from kp_tf.data.copies import find_copy_pairs, load_fingerprints, select_unique_images
from kp_tf.data.crops import Crops
from kp_tf.data.seen_images import SeenImages
from kp_tf.errors import UserError
from kp_tf.formats.records import FaceRecord


class Splits(NamedTuple):
    """The result of `split_crops`.

    Attributes:
        test_copies: The faces that are in neither split, because a test image has their pixels.
        copy_groups: The names of the images that are copies of one another, test images included.
    """

    train: Crops
    validation: Crops
    test_copies: list[FaceRecord]
    copy_groups: list[list[str]]


def split_crops(
    crops: Crops,
    fractions: Mapping[str, float],
    seed: int,
    test_faces: Sequence[FaceRecord] = (),
    trained_on: SeenImages | None = None,
) -> Splits:
    """Splits the faces of all sources into training and validation. No image is in two splits.

    Args:
        crops: The faces that are not marked as test faces.
        fractions: The validation fraction by source. A marked validation split overrides it.
        seed: Selects the validation groups.
        test_faces: Their images, and the copies of those, are in neither split.
        trained_on: Images that another model has seen, which never validate.
    """
    test_fingerprints = load_fingerprints(test_faces)
    is_readable = test_fingerprints["exact"] != b""
    faces, count = [*crops.faces, *compress(test_faces, is_readable)], len(crops)
    image_ids = identify_images(faces, np.r_[crops.fingerprints, test_fingerprints[is_readable]])
    names: dict[int, dict[str, None]] = defaultdict(dict)
    for face, image_id in zip(faces, image_ids.tolist(), strict=True):
        names[image_id][face.image.name] = None
    keep_mask = ~np.isin(image_ids[:count], image_ids[count:])
    test_copies = list(compress(crops.faces, ~keep_mask))
    if not keep_mask.any():
        raise UserError(
            f"All {count} training and validation faces are in test images or their copies, "
            f"such as {' = '.join(names[image_ids[0]])}. Add other images."
        )
    crops, image_ids = crops.select(keep_mask), image_ids[:count][keep_mask]
    seen_mask = (trained_on or SeenImages()).find_seen(crops.faces, crops.fingerprints)
    validation_mask = _select_validation(crops, image_ids.tolist(), seen_mask, fractions, seed)
    copy_groups = [list(group) for group in names.values() if len(group) > 1]
    return Splits(
        crops.select(~validation_mask), crops.select(validation_mask), test_copies, copy_groups
    )


def identify_images(faces: Sequence[FaceRecord], fingerprints: np.ndarray) -> np.ndarray:
    """Returns for each face an integer that its image shares with all of its copies."""
    indices, inverse = select_unique_images(fingerprints)
    pairs = find_copy_pairs([faces[index] for index in indices], fingerprints[indices])
    image_ids, endpoints = np.arange(len(indices)), pairs.ravel()
    for component in find_components(endpoints.tolist(), [i // 2 for i in range(len(endpoints))]):
        image_ids[endpoints[component]] = endpoints[component[0]]
    return image_ids[inverse]


def find_components(*keys: Sequence[Hashable]) -> list[list[int]]:
    """Returns the sets of indices that equal keys connect, directly or through other indices."""
    parents = list(range(len(keys[0])))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for values in keys:
        first_indices: dict[Hashable, int] = {}
        for index, value in enumerate(values):
            parents[find_root(index)] = find_root(first_indices.setdefault(value, index))
    components = defaultdict(list)
    for index in range(len(parents)):
        components[find_root(index)].append(index)
    return list(components.values())


def _select_validation(
    crops: Crops,
    image_ids: Sequence[int],
    seen_mask: np.ndarray,
    fractions: Mapping[str, float],
    seed: int,
) -> np.ndarray:
    """Returns the (faces,) mask of the validation split."""
    faces, exact = crops.faces, [hashes.exact for hashes in crops.hashes]
    groups = find_components([(face.source, face.group) for face in faces], image_ids)
    # Ordered by content, so that neither file order nor directory names change the split.
    groups.sort(key=lambda group: _hash_split_key(seed, min(exact[index] for index in group)))
    is_seen = [any(seen_mask[index] for index in group) for group in groups]

    validation_mask = np.zeros(len(crops), bool)
    for group in groups:
        validation_mask[group] = any(faces[index].split == "validation" for index in group)
    predefined = {face.source for face in faces if face.split == "validation"}
    for source, count in Counter(face.source for face in faces).items():
        if source in predefined or not fractions[source]:
            continue
        sizes = [sum(faces[index].source == source for index in group) for group in groups]
        # The last group always trains: one that has most of the faces, or one that was seen.
        order = sorted(np.flatnonzero(sizes), key=lambda i: (is_seen[i], sizes[i] > count / 2))
        remaining = max(1, round(fractions[source] * count))
        for index in order[:-1]:
            if remaining > 0:
                validation_mask[groups[index]] = True
                remaining -= sizes[index]
    if validation_mask.all() or not validation_mask.any():
        raise UserError(
            f"Cannot split {len(groups)} group(s) of images: training and validation each need one."
        )

    for group, was_seen in zip(groups, is_seen, strict=True):
        validation_mask[group] &= not was_seen
    if not validation_mask.any():
        raise UserError(
            "The teacher or the starting model has trained on every validation face. "
            "Add faces that it has not seen."
        )
    return validation_mask


def _hash_split_key(seed: int, content: str) -> bytes:
    return hashlib.sha256(f"{seed} {content}".encode()).digest()
