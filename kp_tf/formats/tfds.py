"""TensorFlow Datasets: `tfds:NAME_OR_DIRECTORY[?image=FEATURE&points=FEATURE]`."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from kp_tf.cache import get_cache_directory
from kp_tf.errors import UserError, suggest_name
from kp_tf.files import write_atomically
from kp_tf.formats import celeba
from kp_tf.formats.columns import PointColumns, find_point_columns
from kp_tf.formats.parsing import parse_faces
from kp_tf.formats.records import FaceRecord, FaceSet
from kp_tf.formats.splits import infer_split
from kp_tf.images.loading import ImageFile
from kp_tf.layouts import get_layout_by_count, get_layout_by_names

PREFIX = "tfds:"
INFO_FILE = "dataset_info.json"
CLASS_KEYS, TFDS_PACKAGE = ("pythonClassName", "python_class_name", "type"), "tensorflow_datasets."
PARAMETERS = ("image", "points", "units", "group")
# 300W-LP renders each source image in many poses, which all have the same `shape_params`.
DATASET_DEFAULTS = {
    "the300w_lp": {"points": "landmarks_2d", "units": "shares", "group": "shape_params"},
    "aflw2k3d": {"points": "landmarks_68_3d_xy_normalized", "units": "shares"},
    "celeb_a": {"points": "landmarks", "units": "pixels"},
}


@dataclass(frozen=True)
class ExampleImage(ImageFile):
    """An example's encoded image, copied to the cache because TFRecords lack random access."""

    location: str

    @property
    def name(self) -> str:
        return self.location


def read_tfds(source: str) -> FaceSet:
    name, _, query = source.removeprefix(PREFIX).partition("?")
    parameters = dict(parse_qsl(query))
    for key in parameters.keys() - PARAMETERS:
        raise UserError(f"{source}: unknown parameter '{key}'; {suggest_name(key, PARAMETERS)}")
    if parameters.get("units", "pixels") not in ("pixels", "shares"):
        raise UserError(f"{source}: units must be 'pixels' or 'shares'")
    directory = _find_dataset(name)
    import tensorflow as tf
    import tensorflow_datasets as tfds

    try:
        for file in (directory / INFO_FILE, *directory.glob("features.json")):
            _check_class_names(file)
        builder = tfds.builder_from_directory(directory)
        defaults = {"image": "image", "points": "points"} | DATASET_DEFAULTS.get(builder.name, {})
        if builder.name == "celeb_a" and "identity" in builder.info.features:
            defaults["group"] = "identity/Identity_No"
        return _read_examples(builder, defaults | parameters, source)
    except (tf.errors.OpError, ValueError, OSError) as error:
        reason = str(getattr(error, "message", error)).strip().split("\n")[0][:200]
        raise UserError(f"{source}: tensorflow-datasets cannot read it ({reason})") from error


def _find_dataset(name: str) -> Path:
    """Returns the newest local version. Avoids `tfds.builder`, which accesses the network."""
    if (Path(name).expanduser() / INFO_FILE).is_file():
        return Path(name).expanduser()
    root = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    versions = [file.parent for file in (root / name).glob(f"[0-9]*.*/{INFO_FILE}")]
    if not versions:
        raise UserError(
            f"{PREFIX}{name}: not found in {root}; download it with "
            f"python -c \"import tensorflow_datasets as tfds; tfds.load('{name}')\""
        )
    return max(versions, key=lambda path: list(map(int, re.findall(r"\d+", path.name))))


def _check_class_names(file: Path) -> None:
    """Rejects third-party classes: TFDS imports any module named here, even in nested JSON."""

    def check_object(pairs: list[tuple[str, Any]]) -> None:
        for key, value in pairs:
            if key in CLASS_KEYS and "." in str(value) and not str(value).startswith(TFDS_PACKAGE):
                raise UserError(f"{file}: references a class outside tensorflow-datasets")
            if key in ("content", "json") and isinstance(value, str):
                json.loads(value, object_pairs_hook=check_object)

    json.loads(file.read_text("utf-8"), object_pairs_hook=check_object)


def _read_examples(builder: Any, parameters: dict[str, str], source: str) -> FaceSet:
    import tensorflow_datasets as tfds

    def get_feature(features: Any, key: str) -> Any:
        return reduce(getitem, parameters[key].split("/"), features)

    for key in parameters.keys() - {"units"}:
        try:
            get_feature(builder.info.features, key)
        except KeyError, TypeError:
            name, hint = (
                parameters[key],
                suggest_name(parameters[key], builder.info.features.keys()),
            )
            raise UserError(f"{source}: no feature '{name}' for ?{key}=; {hint}") from None
    feature = get_feature(builder.info.features, "points")
    columns = _find_scalar_features(feature, source) if hasattr(feature, "keys") else None
    decoders = tfds.decode.SkipDecoding()
    for key in reversed(parameters["image"].split("/")):
        decoders = {key: decoders}

    def parse_face(location: str, split: str, example: dict) -> FaceRecord:
        image = ExampleImage(_cache_image(get_feature(example, "image")), location)
        values = get_feature(example, "points")
        values = [values[name] for name in columns.coordinates] if columns else values
        points = np.asarray(values, float)
        if not points.size or points.size % 2 or points.shape[1:] not in ((), (2,)):
            raise UserError(f"{location}: points have shape {points.shape}; expected (points, 2)")
        if "units" not in parameters and np.nanmax(points) < 2:
            raise UserError(f"{source}: ambiguous units; add ?units=pixels or ?units=shares")
        points = points.reshape(-1, 2) * (
            image.read_size() if parameters.get("units") == "shares" else 1
        )
        group = get_feature(example, "group") if "group" in parameters else image.path.name
        digest = hashlib.sha256(np.asarray(group).tobytes()).hexdigest()
        return FaceRecord(image, points, digest, split=infer_split(split) or "train")

    entries = (
        (f"{source}, {split} example {index}", split, example)
        for split in builder.info.splits
        for index, example in enumerate(tfds.as_numpy(builder.as_dataset(split, decoders=decoders)))
    )
    if not (faces := parse_faces(parse_face, entries)):
        raise UserError(f"{source}: has no examples")
    if columns:
        return FaceSet(faces, get_layout_by_names(columns.names, source))
    return FaceSet(faces, get_layout_by_count(len(faces[0].points)))


def _cache_image(content: bytes) -> Path:
    file = get_cache_directory() / "tfds" / hashlib.sha256(content).hexdigest()[:32]
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        with write_atomically(file, durable=False) as temporary_path:
            temporary_path.write_bytes(content)
    return file


def _find_scalar_features(feature: Any, source: str) -> PointColumns:
    """Returns the points of a feature dict with one scalar per coordinate, such as `nose_x`."""
    # A stored feature dict is unordered, so CelebA's order is restored by name.
    order = {name: index for index, name in enumerate(celeba.LAYOUT.points)}
    keys = sorted(feature.keys(), key=lambda key: (order.get(key[:-2], len(order)), key))
    columns = find_point_columns(keys, source)
    if not columns.names:
        raise UserError(f"{source}: ?points= has no coordinates, only {', '.join(keys)[:200]}")
    return columns
