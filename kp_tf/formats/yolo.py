"""Ultralytics YOLO pose: a YAML file that lists the images, and one label file per image."""

import filecmp
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError

from kp_tf.config.loading import read_yaml
from kp_tf.errors import UserError
from kp_tf.files import list_files
from kp_tf.formats.image_search import find_same_stem_images
from kp_tf.formats.parsing import (
    LabelErrors,
    convert_validation_error,
    parse_faces,
    read_lines,
    read_text,
)
from kp_tf.formats.predictions import CLASS_NAME, InputFile, PredictedFace, Prediction, Writer
from kp_tf.formats.records import FaceRecord, FaceSet, Split, decode_visibility_flags, get_group_key
from kp_tf.formats.splits import infer_split
from kp_tf.formats.yolo_images import IMAGE_DIRECTORY, get_label_path, list_images
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile
from kp_tf.layouts import Layout, get_layout_by_count, get_layout_by_names
from kp_tf.outputs import OutputGuard, create_other_input_error

# A row starts with the class, the box center and the box size.
KEYPOINT_OFFSET = 5
# Relative coordinates slightly exceed 1 at the image border. Larger values must be pixels.
MAX_COORDINATE = 2


class DataYaml(BaseModel, coerce_numbers_to_str=True, defer_build=True):
    path: str | None = None
    kpt_shape: tuple[PositiveInt, Literal[2, 3]]
    flip_idx: list[int] | None = None
    kpt_names: dict[str, list[str]] | list[list[str]] | list[str] | None = None


def matches_format(file: Path) -> bool:
    """Excludes a model's YAML file, which also has `kpt_shape`."""
    return "kpt_shape" in (text := read_text(file)) and "backbone:" not in text


def read_labels(file: Path) -> FaceSet:
    document = read_yaml(file)
    try:
        data = DataYaml.model_validate(document)
    except ValidationError as error:
        raise convert_validation_error(error, "YOLO pose dataset", file) from None
    splits, skipped = list_images(file, data.path or "", _get_split_entries(document, file))
    images: dict[Path, Path] = {}
    errors = [
        _create_same_stem_error(label_file, images[label_file], image)
        for image in splits
        if (label_file := get_label_path(image)).is_file()
        and images.setdefault(label_file, image) != image
    ]
    if errors:
        raise LabelErrors(errors)
    entries = [
        (*line, ImageFile(image), splits[image], data.kpt_shape)
        for label_file, image in images.items()
        for line in read_lines(label_file)
    ]
    if not entries:
        example = f", such as {get_label_path(next(iter(splits)))}" if splits else ""
        reason = f"; {skipped[0].location}: {skipped[0].reason}" if skipped else ""
        raise UserError(f"{file}: found no labels for its {len(splits)} images{example}{reason}")
    faces = parse_faces(_parse_face, entries)
    decode_visibility_flags(faces)
    return FaceSet(faces, _create_layout(data, file), has_explicit_splits=True, skipped=skipped)


def _get_split_entries(document: dict[Any, Any], file: Path) -> dict[Split, list[str]]:
    """CVAT's keys are its subsets' names, whatever they are, each with a list named after it."""
    entries: dict[Split, list[str]] = defaultdict(list)
    for key, value in document.items():
        is_subset = value == f"{key}.txt"
        split = infer_split(str(key), strict=not is_subset) or ("train" if is_subset else None)
        if split and value is not None:
            paths = value if isinstance(value, list) else [value]
            if not all(isinstance(path, str | int) for path in paths):
                raise UserError(f"{file}, {key}: expected a path or a list of paths")
            entries[split] += [str(path) for path in paths if path != ""]
    return entries


def _create_same_stem_error(label_file: Path, first: Path, second: Path) -> UserError:
    return UserError(
        f"{label_file}: one label file cannot serve both {first.name} and {second.name}; "
        "rename one of them"
    )


def _parse_face(
    location: str, text: str, image: ImageFile, split: Split, shape: tuple[int, int]
) -> FaceRecord:
    try:
        values = np.array(text.split(), float)
    except ValueError as error:
        raise UserError(f"{location}: expected only numbers ({error!s:.80})") from None
    if len(values) != (expected := KEYPOINT_OFFSET + shape[0] * shape[1]):
        raise UserError(
            f"{location}: has {len(values)} numbers, but kpt_shape {list(shape)} needs {expected}"
        )
    center, box_size = values[1:KEYPOINT_OFFSET].reshape(2, 2)
    rows = values[KEYPOINT_OFFSET:].reshape(shape)
    valid_mask = rows[:, 2] > 0 if shape[1] == 3 else rows.min(axis=1) >= 0
    if not (abs(np.r_[center, box_size, rows[valid_mask, :2].ravel()]) <= MAX_COORDINATE).all():
        raise UserError(f"{location}: YOLO coordinates must be fractions of the image size, 0 to 1")
    size = image.read_size()
    box = Box(*((center - box_size / 2) * size).tolist(), *(box_size * size).tolist())
    points = np.where(valid_mask[:, None], rows[:, :2] * size, np.nan)
    group, flags = get_group_key(image.path), rows[:, 2] if shape[1] == 3 else None
    face_box = box if min(box_size) > 0 else None
    return FaceRecord(image, points, group, face_box, split, visibility=flags)


def _create_layout(data: DataYaml, file: Path) -> Layout:
    count = data.kpt_shape[0]
    values: list[Any] = list(
        data.kpt_names.values() if isinstance(data.kpt_names, dict) else data.kpt_names or ()
    )
    name_lists = set(map(tuple, [values] if values and isinstance(values[0], str) else values))
    if len(name_lists) > 1 or any(len(names) != count for names in name_lists):
        raise UserError(f"{file}: kpt_names needs the same {count} names for every class")
    names = next(iter(name_lists), None)
    layout = get_layout_by_names(names, file) if names else get_layout_by_count(count)
    identity = list(range(count))
    pairs = data.flip_idx or identity
    if sorted(pairs) != identity or [pairs[index] for index in pairs] != identity:
        raise UserError(f"{file}: flip_idx must pair each of the {count} points with its mirror")
    # Labeling tools write the identity when the pairs were never set.
    if layout.mirror_pairs or pairs == identity:
        return layout
    return replace(layout, mirror_pairs=tuple(pairs))


def create_writer(
    file: Path, layout: Layout, inputs: Sequence[InputFile], guard: OutputGuard
) -> Writer:
    """Returns a writer of the YAML `file`, with label files and image copies beside it."""
    directory, yaml = file.parent / IMAGE_DIRECTORY, _format_yaml(layout).encode()
    if guard.needs_write(file, yaml) and file.exists() and file.stat().st_size:
        _check_labels_replaceable(file, [_locate_image(item, directory) for item in inputs], guard)
    write_yaml_once = cache(lambda: guard.write_bytes(file, yaml))

    def write(prediction: Prediction) -> None:
        source = prediction.source
        image, owner = _locate_image(source, directory), f"yolo:{guard.identify_input(source.path)}"
        label_file, contents = get_label_path(image), {}
        needs_copy = not (image.exists() and image.samefile(source.path))
        # Listing the directory after every copy would take quadratic time.
        may_collide = not needs_copy or (label_file.exists() and not image.exists())
        if may_collide and (others := find_same_stem_images(image)):
            raise _create_same_stem_error(label_file, *sorted([image, others[0]]))
        if needs_copy:
            contents[image] = source.path.read_bytes()
            if image.is_file() and image.read_bytes() != contents[image]:
                raise create_other_input_error(image)
        rows = (_format_row(prediction, face) for face in prediction.faces)
        contents[label_file] = "".join(rows).encode()
        guard.write_files(contents, owner, is_label=True)
        write_yaml_once()

    return write


def _locate_image(source: InputFile, directory: Path) -> Path:
    """YOLO derives label paths from image paths, so each image must be in `directory`."""
    parent, root = source.path.parent.resolve(), directory.resolve()
    if parent.is_relative_to(root):
        return directory / parent.relative_to(root) / source.path.name
    # An earlier run, with other inputs, may have chosen the other stem.
    stems = (source.stem, source.name, source.name.with_suffix(""))
    images = [directory / f"{stem}{source.path.suffix}" for stem in dict.fromkeys(stems)]
    copies = (path for path in images if path.is_file() and filecmp.cmp(path, source.path, False))
    return next(copies, images[0])


def _check_labels_replaceable(file: Path, images: Sequence[Path], guard: OutputGuard) -> None:
    """Raises unless every label file will be rewritten for the new keypoints of `file`."""
    directory = get_label_path(file.parent / IMAGE_DIRECTORY / "image").parent
    replaced = set(map(get_label_path, images))
    for label_file in list_files(directory) if directory.is_dir() else ():
        if label_file in replaced:
            guard.check_replaceable(label_file)
        elif label_file.suffix == ".txt" and label_file.stat().st_size:
            raise UserError(
                f"{file}: describes the different keypoints of {label_file}, so it was not "
                "overwritten. Choose another output path."
            )


def _format_row(prediction: Prediction, face: PredictedFace) -> str:
    points, corners = prediction.to_relative_coordinates(face)
    box = " ".join(f"{value:.7f}" for value in (*corners.mean(axis=0), *corners[1] - corners[0]))
    keypoints = (
        "0 0 0" if np.isnan(x) else f"{x:.7f} {y:.7f} {flag}"
        for (x, y), flag in zip(points.tolist(), face.get_visibility_flags(), strict=True)
    )
    return f"0 {box} {' '.join(keypoints)}\n"


def _format_yaml(layout: Layout) -> str:
    flip = f"flip_idx: {list(layout.mirror_pairs)}\n" if layout.mirror_pairs else ""
    return (
        "# Model-labeled by kp_tf. Before training, set val to held-out images.\n"
        f"train: {IMAGE_DIRECTORY}\nval: {IMAGE_DIRECTORY}\nnames:\n  0: {CLASS_NAME}\n"
        f"kpt_shape: [{len(layout.points)}, 3]\n{flip}"
        f"kpt_names:\n  0: {json.dumps(layout.points, ensure_ascii=False)}\n"
    )
