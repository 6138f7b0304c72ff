"""The config schema. It imports no TensorFlow, so an invalid config fails quickly."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PrivateAttr,
    field_validator,
    model_validator,
)

from kp_tf.config.architecture import Fraction, Mobile, Model, Width
from kp_tf.config.label_options import LabelOptions
from kp_tf.config.section import Section
from kp_tf.errors import suggest_name

# Augmentation indexes a batch with int32, and padding can double the pixel count.
MAX_BATCH_PIXELS = 2**30

# Names of the sources that data preparation generates.
RESERVED_SOURCES = BACKGROUNDS, NON_FACES = "backgrounds", "non_faces"

Count = Annotated[int, Field(gt=0, le=1_000_000)]
BoxType = Literal["labels", "points", "forehead", "detector"]
ColorMode = Literal["grayscale", "rgb"]
ImageMode = Literal["L", "RGB"]
Probability = Annotated[float, Field(ge=0, le=1)]
SideLength = Annotated[int, Field(ge=8, le=2048)]
LossName = Literal["mse", "l1", "wing", "distance"]
Precision = Literal["float32", "mixed_float16", "mixed_bfloat16"]

PIXEL_LAYERS = (
    "keras.AutoContrast",
    "keras.Equalization",
    "keras.RandomBrightness",
    "keras.RandomContrast",
    "keras.RandomErasing",
    "keras.RandomInvert",
    "keras.RandomPosterization",
    "keras.RandomSharpness",
    "keras.Solarization",
    "keras_cv.AutoContrast",
    "keras_cv.Equalization",
    "keras_cv.GridMask",
    "keras_cv.Posterization",
    "keras_cv.RandomBrightness",
    "keras_cv.RandomContrast",
    "keras_cv.RandomCutout",
    "keras_cv.RandomGaussianBlur",
    "keras_cv.RandomSharpness",
    "keras_cv.Solarization",
)


class Source(LabelOptions):
    """One of a run's data sets. Each dataset pass samples each of its faces `weight` times."""

    path: str
    name: Annotated[str, Field(pattern=r"^[\w-]{1,40}$")]
    weight: Annotated[float, Field(gt=0, le=1000)] = 1
    boxes: BoxType | None = None
    validation_share: Fraction | None = None

    @model_validator(mode="before")
    @classmethod
    def _derive_name(cls, values: Any) -> Any:
        if isinstance(values, dict) and "name" not in values:
            stem = PurePath(str(values.get("path"))).stem[:40] or "data"
            return values | {"name": "".join(c if c.isalnum() else "_" for c in stem)}
        return values


class Data(LabelOptions):
    """The training data: one data set at `path`, or several `sources`."""

    sources: Annotated[list[Source], Field(max_length=32)] = []
    layout: Literal["ibug", "wflw", "imm", "kaggle"] | None = None
    points: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    mirror: list[Annotated[list[int | str], Field(min_length=2, max_length=2)]] | None = None
    two_conventions: bool = False
    backgrounds: str = "backgrounds"
    terms: Annotated[str, Field(max_length=500)] | None = None

    @property
    def all_sources(self) -> list[Source]:
        """`sources`, or the single source at `path`."""
        if self.path is None:
            return self.sources
        return [Source(name="data", **self.model_dump(include=set(LabelOptions.model_fields)))]

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for key, option in LabelOptions.model_fields.items() if self.sources else ():
            if getattr(self, key) != option.default:
                raise ValueError(f"with sources, '{key}' belongs in each source")
        names = [*RESERVED_SOURCES, *(source.name for source in self.sources)]
        for name in (name for name in names if names.count(name) > 1):
            raise ValueError(f"the name '{name}' is taken; set a unique 'name' for each source")
        return self


class Crop(Section):
    """The region of an image that becomes the model's input, and its size."""

    width: SideLength
    height: SideLength
    region: Literal["frame", "box"] = "frame"
    margin: Annotated[float, Field(ge=0, le=2)] = 0.25
    boxes: BoxType = "labels"
    color_mode: ColorMode = "grayscale"

    @property
    def channels(self) -> int:
        return 3 if self.color_mode == "rgb" else 1

    @property
    def image_mode(self) -> ImageMode:
        """The Pillow mode in which to decode images for this crop."""
        return "RGB" if self.color_mode == "rgb" else "L"


class PixelLayer(Section):
    """A layer of Keras or keras-cv that only changes pixel values, with its arguments."""

    name: str
    args: dict[str, bool | int | float | str | list[int | float]] = {}

    @field_validator("name")
    @classmethod
    def _reject_geometric_layers(cls, name: str) -> str:
        if name not in PIXEL_LAYERS:
            raise ValueError(
                f"'{name}' is not a supported pixel-only layer (to move pixels with their "
                "keypoints, use augment.rotation, shift, scale, shear or flip); "
                + suggest_name(name, PIXEL_LAYERS)
            )
        return name


class Augment(Section):
    """Training augmentation. Everything is disabled by default."""

    rotation: Annotated[float, Field(ge=0, le=180)] = 0
    shift: Fraction = 0
    scale: Fraction = 0
    shear: Annotated[float, Field(ge=0, le=45)] = 0
    stretch: Fraction = 0
    bend: Annotated[float, Field(ge=0, le=0.1)] = 0
    rough_box: Probability = 0
    rough_rotation: Annotated[float, Field(ge=0, le=180)] = 0
    flip: bool | Literal["auto"] = False
    brightness: Fraction = 0
    contrast: Fraction = 0
    gamma: NonNegativeFloat = 0
    shading: Fraction = 0
    blur: Probability = 0
    occlusion: Probability = 0
    clutter: Probability = 0
    noise: Fraction = 0
    blink: Probability = 0
    mask: Probability = 0
    sunglasses: Probability = 0
    layers: list[PixelLayer] = []


class Teacher(Section):
    """A model whose predictions are blended into the labels and fill in missing ones."""

    model: str
    weight: Probability = 0.5
    min_confidence: Probability = 0.5


class Train(Section):
    """The training schedule, loss and optimizer."""

    epochs: Count = 30
    repeats: Count = 1
    min_steps: Count = 1
    batch_size: Width = 32
    loss: LossName = "mse"
    gap_weight: NonNegativeFloat = 0
    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: Fraction = 0.03
    averaging: Fraction = 0
    teacher: Teacher | None = None
    patience: Count | None = None
    precision: Literal["auto", Precision] = "auto"
    steps_per_execution: Literal["auto"] | Annotated[int, Field(ge=1, le=10_000)] = "auto"
    profile: bool = False


class Predict(Section):
    """The passes and test-time augmentation that a trained model uses."""

    passes: Annotated[int, Field(ge=1, le=2)] = 1
    zooms: Annotated[
        list[Annotated[float, Field(ge=0.5, le=2)]], Field(min_length=1, max_length=8)
    ] = [1]
    blend: Fraction = 0
    mirror: bool = False
    asymmetry: bool = False


@dataclass(frozen=True)
class _Exemptions:
    """Does not affect the equality of configs."""

    keys: frozenset[str] = field(default=frozenset(), compare=False)


class Config(Section):
    """All the settings of a run."""

    format_version: Literal[1] = 1
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: Data = Data()
    crop: Crop
    augment: Augment = Augment()
    model: Model
    train: Train = Train()
    predict: Predict = Predict()
    _exemptions: _Exemptions = PrivateAttr(_Exemptions())

    @property
    def exempt_keys(self) -> frozenset[str]:
        """The dotted keys that may have no effect, because the user did not choose them."""
        return self._exemptions.keys

    def with_exempt_keys(self, keys: frozenset[str]) -> Self:
        config = self.model_copy()
        config._exemptions = _Exemptions(keys)
        return config

    def get_source_crop(self, source: Source) -> Crop:
        """Returns the crop rule with the box type of `source`."""
        return self.crop.model_copy(update={"boxes": source.boxes or self.crop.boxes})

    @model_validator(mode="after")
    def _check_mirror(self) -> Self:
        predict = self.predict
        if (predict.mirror or predict.blend or predict.asymmetry) and not self.augment.flip:
            raise ValueError(
                "predict.asymmetry, predict.mirror and predict.blend need augment.flip"
            )
        return self

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        max_batch_size = MAX_BATCH_PIXELS // (
            self.crop.width * self.crop.height * self.crop.channels
        )
        if self.train.batch_size > max_batch_size:
            raise ValueError(
                f"train.batch_size: at most {max_batch_size} crops of this size fit a batch"
            )
        return self

    @model_validator(mode="after")
    def _check_detector(self) -> Self:
        crop, backbone = self.crop, self.model.backbone
        if self.model.task != "detection":
            return self
        if not isinstance(backbone, Mobile) or len(backbone.channels) != 3:
            raise ValueError("a detector needs a mobile backbone of three stages")
        if crop.region != "box" or crop.width % 16 or crop.height % 16:
            raise ValueError("a detector needs crop.region 'box', and sides divisible by 16")
        if crop.color_mode != "grayscale":
            raise ValueError("a detector needs crop.color_mode 'grayscale'")
        if self.train.teacher or self.model.presence:
            raise ValueError("a detector takes neither train.teacher nor model.presence")
        if self.predict != Predict(passes=self.predict.passes):
            raise ValueError("predict.passes is the only key of predict that a detector takes")
        return self
