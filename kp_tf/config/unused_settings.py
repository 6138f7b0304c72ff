"""Finds the settings that differ from their defaults, but have no effect on a run."""

from collections.abc import Collection, Iterator
from operator import attrgetter

from pydantic import BaseModel

from kp_tf.config.architecture import DenseHead
from kp_tf.config.schema import Config
from kp_tf.errors import InputErrors, UserError

LANDMARK_KEYS = (
    *("data.layout", "data.points", "data.mirror", "data.two_conventions"),
    *("augment.shift", "augment.scale", "augment.bend", "augment.blink", "augment.sunglasses"),
    *("model.pupils", "train.loss", "train.gap_weight"),
)


def check_unused_settings(config: Config, presplit_sources: Collection[str] = ()) -> None:
    """Raises a UserError that names each setting without an effect, unless it is exempt.

    Args:
        config: A config from `load_config`, or one without exemptions.
        presplit_sources: The names of the sources that mark their own validation split.
    """
    errors = [
        UserError(f"{key} has no effect {condition}. Remove it.")
        for key, condition in find_unused_settings(config, presplit_sources).items()
        if key not in config.exempt_keys
    ]
    if errors:
        raise InputErrors(errors)


def find_unused_settings(config: Config, presplit_sources: Collection[str] = ()) -> dict[str, str]:
    """Returns each such dotted key, with the condition that disables it."""
    unused = {}
    for key, condition in _list_disabled_keys(config, presplit_sources):
        section_name, _, name = key.rpartition(".")
        if not _is_default(attrgetter(section_name)(config), name):
            unused[key] = condition
    for source in config.data.sources:
        if source.boxes and config.crop.region == "frame" and not config.train.teacher:
            unused[f"data.sources.{source.name}.boxes"] = "with crop.region=frame"
        if source.validation_share and source.name in presplit_sources:
            key = f"data.sources.{source.name}.validation_share"
            unused[key] = "on data that marks a validation split"
    return unused


def _list_disabled_keys(
    config: Config, presplit_sources: Collection[str]
) -> Iterator[tuple[str, str]]:
    is_frame, head = config.crop.region == "frame", config.model.head
    sources = config.data.all_sources
    if config.model.task == "detection":
        yield from ((key, "on a detector") for key in LANDMARK_KEYS)
    else:
        yield "data.backgrounds", "on a landmark model"
    if is_frame:
        if not config.train.teacher:
            yield "crop.boxes", "with crop.region=frame"
        # The margin sets the size of the box that `rough_box` perturbs.
        if not config.augment.rough_box:
            yield "crop.margin", "with crop.region=frame"
    if config.predict.passes == 1:
        yield "predict.blend", "with predict.passes=1"
        # With a box crop, tracking uses the zooms.
        if is_frame:
            yield "predict.zooms", "with predict.passes=1 and crop.region=frame"
    if not config.augment.rough_box:
        yield "augment.rough_rotation", "with augment.rough_box=0"
    if isinstance(head, DenseHead) and not head.units:
        yield "model.head.activation", "without model.head.units"
        yield "model.head.dropout", "without model.head.units"
    if sources and all(
        source.name in presplit_sources or source.validation_share is not None for source in sources
    ):
        yield "data.validation_share", "when every source marks or sets its own validation split"


def _is_default(section: BaseModel, name: str) -> bool:
    return getattr(section, name) == type(section).model_fields[name].default
