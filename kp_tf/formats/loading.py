"""Loads a data source of any format, and normalizes its coordinates, layout and splits."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from kp_tf.config.label_options import LabelOptions
from kp_tf.errors import UserError
from kp_tf.formats import kaggle, points_csv, synthetic, tfds
from kp_tf.formats.conventions import check_conventions, swap_sides
from kp_tf.formats.coordinates import ImageFrame, check_units, normalize_coordinates
from kp_tf.formats.discovery import COURSE_LABELS, LabelSet, find_label_sets, summarize_label_sets
from kp_tf.formats.label_copies import remove_label_copies
from kp_tf.formats.missing_points import mask_missing_points
from kp_tf.formats.parsing import map_entries
from kp_tf.formats.records import FaceRecord, FaceSet, SkippedLabel, Split, refine_groups
from kp_tf.formats.registry import FORMAT_NAMES
from kp_tf.formats.shapes import matches_layout
from kp_tf.formats.splits import assign_splits, infer_directory_splits, infer_split
from kp_tf.layouts import COUNTED_LAYOUTS, Layout, create_numbered_layout
from kp_tf.layouts.conversion import LayoutConverter

logger = logging.getLogger(__name__)


class NoLabelsError(UserError):
    """Raised for a directory that contains no label file."""


def is_path(source: str) -> bool:
    """Returns False for `synthetic:` and `tfds:` sources."""
    return not source.startswith((synthetic.PREFIX, tfds.PREFIX))


def read_faces(source: str | Path, options: LabelOptions | None = None) -> FaceSet:
    """Reads the labels of a data source. Images are decoded later, on demand.

    Args:
        source: A label file, a directory, `synthetic:N` or `tfds:NAME`.
        options: Selects a directory's label set, and corrects its coordinates.

    Returns:
        The faces, in 0-based pixel coordinates of the upright images.

    Raises:
        NoLabelsError: If a directory contains no labels.
        UserError: If the labels are invalid, or a directory has several label sets.
    """
    source, options = str(source), options or LabelOptions()
    path = Path(source).expanduser().absolute()
    if is_path(source) and not path.exists():
        raise UserError(f"{source}: no such file or directory")
    is_tfds = source.startswith(tfds.PREFIX) or (path / tfds.INFO_FILE).is_file()
    if options.labels not in (None, COURSE_LABELS) and not (
        is_path(source) and not is_tfds and (path.is_dir() or path.match(str(options.labels)))
    ):
        raise UserError(
            f"{source}: data.labels='{options.labels}' requires a directory of label files"
        )
    if source.startswith(synthetic.PREFIX):
        keys = [*options.corrections, "swap_sides", "xs_then_ys", "origin"]
        _reject_settings(options, keys, source, "synthetic faces need no correction")
        return synthetic.generate_faces(source)
    if is_tfds:
        _reject_settings(options, ["xs_then_ys"], source, "it applies only to a CSV of points")
        source = f"{tfds.PREFIX}{path}" if is_path(source) else source
        return _normalize_labels([(source, tfds.read_tfds(source), 0)], options, source)
    if path.is_dir():
        return _read_directory(path, options)
    return _read_label_set(LabelSet.from_file(path), path.parent, options)


def convert_layout(face_set: FaceSet, layout: Layout) -> FaceSet:
    """Converts faces to a model's `layout`. Raises `UserError` if no point is in both layouts."""
    if layout.points == kaggle.BOTH_CONVENTIONS.points:
        return kaggle.with_both_conventions(face_set)
    names = face_set.layout.points
    if names and layout.points and not LayoutConverter(face_set.layout, layout).valid_mask.any():
        raise UserError(
            f"the model's {len(layout.points)} points ({layout.points[0]}, ...) are not among "
            f"the data's {len(names)} ({names[0]}, ...)"
        )
    return face_set.with_layout(layout)


def _read_directory(directory: Path, options: LabelOptions) -> FaceSet:
    """Reads the directory's only label set, ignoring sets that duplicate a part of it."""
    label_sets = find_label_sets(directory, options.labels)
    if not label_sets:
        raise NoLabelsError(f"{directory}: found no labels; expected {FORMAT_NAMES}")
    primary, *alternatives = [
        candidate for candidate in label_sets if not any(map(candidate.may_be_subset, label_sets))
    ]
    if not alternatives:
        face_set = _read_label_set(primary, directory, options)
        subsets = [candidate for candidate in label_sets if candidate is not primary]
        if all(_is_subset(subset, face_set, directory, options) for subset in subsets):
            files = (file for subset in subsets for file in subset.files)
            skipped = [SkippedLabel(str(file), f"duplicate of {primary.name}", 0) for file in files]
            return replace(face_set, skipped=[*face_set.skipped, *skipped])
    raise UserError(
        f"{directory}: contains {len(label_sets)} label sets, {summarize_label_sets(label_sets)}; "
        f"select one with --set '{options.section}.labels=NAME'"
    )


def _is_subset(label_set: LabelSet, face_set: FaceSet, root: Path, options: LabelOptions) -> bool:
    """Returns whether `face_set` contains every face of `label_set`."""
    image_names = {face.image.name for face in face_set.faces}
    face_keys = {(face.image.name, face.points.tobytes()) for face in face_set.faces}
    try:
        faces = _read_label_set(label_set, root, options).faces
    except UserError:
        return False
    return all(
        (face.image.name, face.points.tobytes()) in face_keys
        if face.has_points
        else face.image.name in image_names
        for face in faces
    )


def _read_label_set(label_set: LabelSet, root: Path, options: LabelOptions) -> FaceSet:
    """Reads and normalizes all files of a set. Only directories below `root` can name a split."""
    format, source = label_set.format, root / label_set.name
    read = format.read
    if read is points_csv.read_labels:
        read = partial(read, options=options)
    else:
        _reject_settings(options, ["xs_then_ys"], source, "it applies only to a CSV of points")
    batches = [label_set.files] if format.per_image else [[file] for file in label_set.files]
    directory_splits = infer_directory_splits(map(os.path.dirname, label_set.files), root)
    parts = []
    for (file, *_), part in zip(batches, map_entries(read, batches), strict=True):
        if format.per_image:
            part = remove_label_copies(part, root, options)
            _assign_label_directory_splits(part.faces, root, directory_splits)
        elif not part.has_explicit_splits:
            split = infer_split(file.stem) or directory_splits[str(file.parent)]
            assign_splits(part.faces, root, split)
        origin = format.origin(file) if callable(format.origin) else format.origin
        parts.append((source if format.per_image else file, part, origin))
    if len({part.layout for _, part, _ in parts}) > 1:
        raise UserError(f"{root}: the files {label_set.name} have different layouts; select one")
    face_set = _normalize_labels(parts, options, source)
    refine_groups(face_set.faces)
    return replace(face_set, skipped=[*label_set.skipped, *face_set.skipped])


def _assign_label_directory_splits(
    faces: list[FaceRecord], root: Path, splits: dict[str, Split | None]
) -> None:
    """Sets the split of each face's label directory, or else of its image's."""
    assign_splits(faces, root)
    for face in faces:
        face.split = splits.get(os.path.dirname(face.location)) or face.split


def _normalize_labels(
    parts: Sequence[tuple[object, FaceSet, float]], options: LabelOptions, source: object
) -> FaceSet:
    """Corrects, checks and merges `parts`, which are each a location, its faces and its origin."""
    faces, layout = [face for _, part, _ in parts for face in part.faces], parts[0][1].layout
    if layout in COUNTED_LAYOUTS or swap_sides(layout) == layout:
        _reject_settings(options, ["swap_sides"], source, "the labels name no left or right point")
    layout = swap_sides(layout) if options.swap_sides else layout
    if options.before_exif and all(ImageFrame.from_image(f.image).orientation == 1 for f in faces):
        _reject_settings(options, ["before_exif"], source, "no image has an EXIF orientation")
    mask_missing_points(faces)
    check_units(faces, options, source)
    for location, part, origin in parts:
        normalize_coordinates(part.faces, options, origin)
        if options.check_labels:
            check_conventions(replace(part, layout=layout), options, location)
    skipped = [label for _, part, _ in parts for label in part.skipped]
    return _verify_layout(FaceSet(faces, layout, skipped=skipped), options, source)


def _reject_settings(options: LabelOptions, keys: list[str], source: object, reason: str) -> None:
    """Raises `UserError` if one of `keys` is set."""
    for key in keys:
        if (value := getattr(options, key)) != LabelOptions.model_fields[key].default:
            setting = options.format_setting(key, value).removeprefix("--set ")
            raise UserError(f"{source}: {setting} has no effect, because {reason}; remove it")


def _verify_layout(face_set: FaceSet, options: LabelOptions, source: object) -> FaceSet:
    """Replaces a layout inferred from the point count by a numbered one if the shape differs."""
    faces, layout = face_set.faces, face_set.layout
    if layout not in COUNTED_LAYOUTS or not options.check_labels:
        return face_set
    if matches_layout([face.points for face in faces], layout):
        return face_set
    logger.warning(
        f"{source}: its {len(layout.points)} points are not in the standard order "
        f"({layout.points[0]}, ...); using a numbered layout"
    )
    return replace(face_set, layout=create_numbered_layout(len(layout.points)))
