"""What must be unchanged for a run to resume: its settings and its faces."""

import hashlib
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from kp_tf.config.loading import flatten_config
from kp_tf.config.schema import Config
from kp_tf.data.crops import Crops
from kp_tf.data.training_data import TrainingData

# These do not change the result. Data and models may move, since faces are compared by content.
IGNORED_KEYS = (
    ".path",
    ".check_labels",
    "data.backgrounds",
    "data.terms",
    "model.start_from",
    "teacher.model",
    "train.profile",
    "train.steps_per_execution",
)


class RunIdentity(BaseModel):
    """A run's settings, and each face's image name, pixel hash and label hash."""

    settings: dict[str, str]
    faces: list[tuple[str, str, str]]

    @classmethod
    def create(cls, config: Config, data: TrainingData | None = None) -> Self:
        faces = [*_hash_faces(data.train), *_hash_faces(data.validation)] if data else []
        settings = flatten_config(config).items()
        return cls(
            settings={k: v for k, v in settings if not k.endswith(IGNORED_KEYS)}, faces=faces
        )

    @property
    def has_old_split(self) -> bool:
        """Whether 0.2.0 or earlier saved it, whose splits separated some copies of an image."""
        return "crop.color_mode" not in self.settings

    def migrate_split(self, data: TrainingData) -> TrainingData:
        """Removes from validation the faces that a run with an old split has trained on."""
        train = {face[1:] for face in _hash_faces(data.train)}
        # `faces` lists the training faces first, and nearly all of them still train.
        agreement = np.cumsum([1 if face[1:] in train else -1 for face in self.faces])
        trained_on = {face[1:] for face in self.faces[: agreement.argmax() + 1]}
        is_unseen = np.array([face[1:] not in trained_on for face in _hash_faces(data.validation)])
        return replace(data, validation=data.validation.select(is_unseen))

    def find_difference(self, current: Self) -> str | None:
        """Describes how `current` differs, or returns None."""
        changes = [
            f"{key} was {value} and is now {current.settings.get(key, 'unset')}"
            for key, value in self.settings.items()
            if value != current.settings.get(key) and not key.endswith(IGNORED_KEYS)
        ]
        if changes:
            return "; ".join(changes)
        old_faces, new_faces = ([face[1:] for face in run.faces] for run in (self, current))
        if old_faces == new_faces or (self.has_old_split and set(new_faces) <= set(old_faces)):
            return None
        old_set, new_set, old_images = set(old_faces), set(new_faces), dict(old_faces)
        for name, pixels, labels in current.faces:
            if (pixels, labels) not in old_set:
                return (
                    f"{name} {'has other labels' if pixels in old_images else 'is new or changed'}"
                )
        missing = (f"{face[0]} is missing" for face in self.faces if face[1:] not in new_set)
        return next(missing, "the faces have a different order or split")


def _hash_faces(crops: Crops) -> list[tuple[str, str, str]]:
    rows = []
    for face, hashes in zip(crops.faces, crops.hashes, strict=True):
        labels = hashlib.sha256(face.points.tobytes() + repr(face.box).encode())
        rows.append((ascii(face.image.name)[1:-1], hashes.exact, labels.hexdigest()[:16]))
    return rows
