"""Export options and their validation. The command line imports this module at startup."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum, auto
from numbers import Integral
from pathlib import Path
from typing import NamedTuple, Self

from kp_tf.errors import UserError

# A pipeline computes pixel indices in float32, which is exact for frames up to 4K.
MIN_SIDE, MAX_PIXELS = 96, 4096 * 2304


class Format(StrEnum):
    savedmodel = auto()
    tflite = auto()
    pipeline = auto()
    onnx = auto()


class Quantization(StrEnum):
    float16 = auto()
    int8 = auto()


class Size(NamedTuple):
    """An input size in pixels."""

    width: int
    height: int

    @classmethod
    def parse(cls, value: str | tuple[int, int]) -> Self:
        """Parses and validates `"WxH"` or `(width, height)`."""
        text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[xX\xd7]\s*(\d{1,9})\s*", text)):
            raise UserError(
                f"--size must be a width and height such as {DEFAULT_FRAME_SIZE}, not {value!r:.40}"
            )
        size = cls(*map(int, match.groups()))
        if min(size) < MIN_SIDE or size.width * size.height > MAX_PIXELS:
            raise UserError(f"--size must be from {MIN_SIDE}x{MIN_SIDE} to 4096x2304, not {size}")
        return size

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


DEFAULT_FRAME_SIZE, DEFAULT_MAX_FACES = Size(640, 480), 16
SUPPORTED_FORMATS = {
    "quantize": (Format.tflite, Format.pipeline),
    "size": (Format.tflite, Format.pipeline),
    "max_faces": (Format.pipeline,),
    "min_face": (Format.pipeline,),
    "detector": (Format.pipeline,),
}
INTEGER_LIMITS = {"max_faces": 100, "min_face": math.inf}


@dataclass(frozen=True)
class ExportOptions:
    """The validated arguments of `export_model`."""

    model: str | Path
    format: Format
    output_path: Path
    quantize: Quantization | None = None
    data: str | None = None
    size: Size | None = None
    max_faces: int | None = None
    min_face: int | None = None
    detector: str | Path | None = None

    def __post_init__(self) -> None:
        for name, formats in SUPPORTED_FORMATS.items():
            value, flag = getattr(self, name), f"--{name.replace('_', '-')}"
            if value is None:
                continue
            if self.format not in formats:
                raise UserError(f"{flag} requires --format {' or '.join(formats)}")
            limit = INTEGER_LIMITS.get(name)
            if limit and not (isinstance(value, Integral) and 1 <= int(value) <= limit):
                raise UserError(f"{flag} must be an integer in [1, {limit}], not {value!r}")
