"""`kp-tf inspect`: statistics of a dataset, and its likely label errors."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kp_tf.data.accounting import describe_skipped
from kp_tf.data.crops import Crops
from kp_tf.data.mirror_pairs import format_mirror_pairs
from kp_tf.data.training_data import TrainingData
from kp_tf.formats.records import FaceSet
from kp_tf.geometry import Box, fit_similarity, transform_points
from kp_tf.labeling.fit import to_complex

SAMPLES = 16
MAX_LISTED = 10
# A face is an outlier if its largest residual exceeds both this multiple of the median face's, and
# this fraction of the face size.
OUTLIER_RATIO, OUTLIER_FRACTION = 2.5, 0.08
PRINCIPAL_COMPONENTS = 3


def describe_dataset(face_sets: Mapping[str, FaceSet], data: TrainingData) -> Iterator[str]:
    """Yields the lines to print. Test faces are only counted and compared for copies."""
    for name, face_set in face_sets.items():
        faces, prefix = face_set.faces, f"{name}: " if len(face_sets) > 1 else ""
        image_count, point_count = len({f.image.name for f in faces}), len(face_set.layout.points)
        yield f"{prefix}{len(faces)} faces in {image_count} images, with {point_count} points"
        yield (
            f"  {len(data.train.filter_source(name))} train, "
            f"{len(data.validation.filter_source(name))} validation, "
            f"{len(face_set.filter_splits('test').faces)} test, "
            f"{sum(not face.has_points for face in faces)} without points"
        )
        yield from (f"  {line}" for line in describe_skipped(data.skipped.get(name, ())))
    for name in data.skipped.keys() - face_sets.keys():
        yield from (f"{name}: {line}" for line in describe_skipped(data.skipped[name]))
    crops = data.train.concatenate(data.validation)
    crops = crops.select(np.array([f.has_points and not f.pseudo_labeled for f in crops.faces]))
    copies = [" = ".join(names[:4]) + " = ..." * (len(names) > 4) for names in data.copy_groups]
    yield from _format_list("Duplicates, as groups of copies", copies + _find_repeated_faces(crops))
    if not len(crops):
        return
    names, points = data.layout.points, crops.image_points
    files = [face.image.name for face in crops.faces]
    yield f"Mirror pairs: {format_mirror_pairs(data.layout)}"
    pairs = [(i, j) for i, j in enumerate(data.layout.mirror_pairs or ()) if i < j]
    if len(pairs) <= MAX_LISTED:
        yield from (f"  {names[i]}, {names[j]}" for i, j in pairs)

    missing_counts = np.isnan(points[..., 0]).sum(axis=0)
    yield f"Missing values: {missing_counts.sum()} points"
    for name, count in zip(names, missing_counts, strict=True):
        if count:
            yield f"  {name}: {count} ({count / len(crops):.0%})"

    outside_mask = ((points < -0.5) | (points > crops.image_sizes[:, None] - 0.5)).any(axis=2)
    lines = [
        f"{file}: {mask.sum()}, such as {names[mask.argmax()]}"
        for file, mask in zip(files, outside_mask, strict=True)
        if mask.any()
    ]
    yield from _format_list("Faces with points outside their image", lines)

    residuals = _compute_shape_residuals(crops.points)
    largest = residuals.max(axis=1)
    threshold = max(OUTLIER_RATIO * np.median(largest), OUTLIER_FRACTION)
    lines = [
        f"{files[index]}: {names[residuals[index].argmax()]} is {largest[index]:.0%} off"
        for index in np.argsort(-largest)
        if largest[index] > threshold
    ]
    yield from _format_list("Faces far from the mean shape", lines)


def list_splits(face_sets: Mapping[str, FaceSet], data: TrainingData) -> Iterator[str]:
    """Yields a tab-separated split, source, image name and label location for each used face."""
    test_faces = [face for part in face_sets.values() for face in part.filter_splits("test").faces]
    splits = {"train": data.train.faces, "validation": data.validation.faces, "test": test_faces}
    for split, faces in splits.items():
        yield from ("\t".join([split, f.source, f.image.name, f.location]) for f in faces)


def _format_list(title: str, lines: Sequence[str]) -> Iterator[str]:
    yield f"{title}: {len(lines)}"
    yield from (f"  {line}" for line in lines[:MAX_LISTED])
    if len(lines) > MAX_LISTED:
        yield f"  and {len(lines) - MAX_LISTED} more"


def _find_repeated_faces(crops: Crops) -> list[str]:
    """Describes the faces that are labeled twice in one image."""
    counts = Counter((face.image.name, face.points.tobytes()) for face in crops.faces)
    return [f"{name} has one face twice" for (name, _), count in counts.items() if count > 1]


def _compute_shape_residuals(points: np.ndarray) -> np.ndarray:
    """Returns the (faces, points) distances from the aligned median shape, in face sizes."""
    shape = np.ma.median(np.ma.masked_invalid(points), axis=0).filled(np.nan)
    aligned = transform_points(np.linalg.pinv(fit_similarity(shape, points)), points)
    residuals = to_complex(aligned - shape).filled(0) / (Box.from_points(shape).side or 1)
    # The leading principal components are head pose and expression, not label errors.
    count = min(PRINCIPAL_COMPONENTS, min(residuals.shape) // 10)
    components = np.linalg.svd(residuals, full_matrices=False)[2][:count]
    return abs(residuals - residuals @ components.conj().T @ components)
