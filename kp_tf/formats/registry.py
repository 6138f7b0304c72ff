"""The table of readable label formats. To add one, write its module and add a row to `FORMATS`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kp_tf.errors import UserError
from kp_tf.formats import (
    celeba,
    coco,
    cvat,
    deeplabcut,
    dlib_xml,
    imm,
    json_lines,
    kaggle,
    label_studio,
    labelme,
    points_csv,
    pts,
    wflw,
    wider,
    yolo,
)
from kp_tf.formats.records import CORNER_ORIGIN, FaceSet


@dataclass(frozen=True)
class Format:
    """A label format. `loading` removes the origin, masks hidden points and infers the splits.

    Attributes:
        name: The name in error messages.
        suffixes: The label files' suffixes, in lowercase.
        read: Reads one file, or all files if `per_image`. Returns pixels in the file's origin.
        matches: Returns whether a file with one of `suffixes` has this format.
        origin: The coordinate of the top left pixel's center, or a function of the file.
        per_image: Whether each image, or each video, has a separate label file.
    """

    name: str
    suffixes: tuple[str, ...]
    read: Callable[..., FaceSet]
    matches: Callable[[Path], bool] = Path.is_file
    origin: float | Callable[[Path], float] = 0
    per_image: bool = False


XML, JSON, TEXT, TABLE = (".xml",), (".json",), (".txt",), (".csv", ".tsv", ".zip")
BOX_TABLE = Format("a CSV of boxes", TABLE, points_csv.read_labels, points_csv.has_only_boxes)

# In order of precedence.
FORMATS = (
    Format(".asf files", (".asf",), imm.read_labels, per_image=True),
    Format(".pts files", (".pts",), pts.read_labels, origin=pts.ORIGIN, per_image=True),
    Format("CVAT XML", XML, cvat.read_labels, cvat.matches_format, CORNER_ORIGIN),
    Format("dlib XML", XML, dlib_xml.read_labels, dlib_xml.matches_format),
    Format("LabelMe JSON", JSON, labelme.read_labels, labelme.matches_format, CORNER_ORIGIN, True),
    Format(
        "Label Studio JSON",
        JSON,
        label_studio.read_labels,
        label_studio.matches_format,
        CORNER_ORIGIN,
    ),
    Format("COCO keypoints JSON", JSON, coco.read_labels, coco.matches_format, coco.detect_origin),
    Format("YOLO pose", (".yaml", ".yml"), yolo.read_labels, yolo.matches_format, CORNER_ORIGIN),
    Format("JSON lines", (".jsonl",), json_lines.read_labels, json_lines.matches_format),
    Format("DeepLabCut CSV", TABLE, deeplabcut.read_labels, deeplabcut.matches_format, 0, True),
    Format("Kaggle's table", TABLE, kaggle.read_labels, kaggle.matches_format),
    BOX_TABLE,
    Format("a CSV of points", TABLE, points_csv.read_labels, points_csv.matches_format),
    Format("a CelebA list", TEXT, celeba.read_labels, celeba.matches_format),
    Format("a WIDER list", TEXT, wider.read_labels, wider.matches_format),
    Format("a WFLW list", TEXT, wflw.read_labels, wflw.matches_format),
)
FORMAT_NAMES = f"{', '.join(format.name for format in FORMATS[:-1])} or {FORMATS[-1].name}"


def detect_format(file: Path) -> Format | None:
    """Returns the first format that matches `file`, if any."""
    suffix = file.suffix.lower()
    for format in (format for format in FORMATS if suffix in format.suffixes):
        with suppress(UserError, OSError):
            if format.matches(file):
                return format
    return None
