"""The config keys that describe one data set, in `data` or in an entry of `data.sources`."""

import json
import shlex
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kp_tf.config.section import Section

Length = Annotated[float, Field(gt=0, le=100_000)]
CORRECTION_KEYS = (
    "units",
    "scale",
    "labelled_size",
    "swap_axes",
    "before_exif",
    "flip_x",
    "flip_y",
)


class LabelOptions(Section):
    """A data set's path, and how to read its labels."""

    path: str | None = None
    # Selects one of several label sets: a file, a subdirectory or a pattern such as `./*.pts`.
    labels: str | None = None
    all_faces_labelled: bool | None = None
    check_labels: bool = True

    # The coordinate of the top left pixel's center. The default depends on the format.
    origin: Annotated[float, Field(ge=-1, le=1)] | None = None
    # With `mixed`, a face's points or box are fractions if they are all within 0 to 1.
    units: Literal["pixels", "shares", "percent", "mixed"] = "pixels"
    # For labels made on resized images: the factor to these images, or the resized size.
    scale: Length = 1
    labelled_size: Annotated[list[Length], Field(min_length=2, max_length=2)] | None = None
    swap_axes: bool = False
    before_exif: bool = False
    # Whether x counts from the image's right edge, and y from its bottom edge.
    flip_x: bool = False
    flip_y: bool = False
    # Whether `left` and `right` in point names are the image's sides rather than the subject's.
    swap_sides: bool = False
    # Whether a CSV's coordinate columns hold all x values, then all y values.
    xs_then_ys: bool = False

    @property
    def corrections(self) -> list[str]:
        """The non-default keys that move the labels by more than a pixel."""
        fields = LabelOptions.model_fields
        return [key for key in CORRECTION_KEYS if getattr(self, key) != fields[key].default]

    @property
    def section(self) -> str:
        """The config path of these keys. Only an entry of `data.sources` has its own name."""
        name = getattr(self, "name", "data")
        return "data" if name == "data" else f"data.sources.{name}"

    def format_setting(self, key: str, value: object, section: str | None = None) -> str:
        """Returns the `--set` flag for `key`, in `section` or else in this data set's section."""
        text = value if isinstance(value, str) else json.dumps(value)
        return f"--set {shlex.quote(f'{section or self.section}.{key}={text}')}"

    @model_validator(mode="after")
    def _reject_conflicting_scales(self) -> Self:
        if len({"units", "scale", "labelled_size"}.intersection(self.corrections)) > 1:
            raise ValueError("set only one of units, scale and labelled_size")
        return self
