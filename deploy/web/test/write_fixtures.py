"""Writes the browser tests' inputs, and Python's results for them as `expected.json`.

Usage: python write_fixtures.py PIPELINE_FILE OUTPUT_DIRECTORY
"""

import json
import math
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from kp_tf import Face, Landmarker
from kp_tf.config.metadata import PIPELINE_MEMBER
from kp_tf.export.pipeline.export import PORTRAIT
from kp_tf.export.pipeline.file import PipelineFile
from kp_tf.export.pipeline.graph import Graph
from kp_tf.export.pipeline.tensor import Tensor

FRAME_SIZE = (640, 480)
# The fake camera shows the portrait sliding right and back, by STEP pixels per frame.
FRAME_COUNT, STEP = 60, 3

# The left, top and side length of a portrait.
Placement = tuple[int, int, int]
GROUP = [(20 + 250 * (i % 4), 30 + 330 * (i // 4), 150 + 12 * i) for i in range(8)]
# Each image's size and portraits. A face is about 0.4 of its portrait's side.
IMAGES: dict[str, tuple[tuple[int, int], Sequence[Placement]]] = {
    "single.png": (FRAME_SIZE, [(150, 20, 448)]),
    "close_up.png": ((1280, 960), [(100, -100, 1200)]),
    "group.png": ((1040, 680), GROUP),
    "tall.jpg": ((3024, 4032), [(2300, 3500, 250), (400, 250, 460), (1500, 1900, 130)]),
}


def compose_image(size: tuple[int, int], placements: Sequence[Placement]) -> Image.Image:
    image, portrait = Image.new("RGB", size, "gray"), Image.open(PORTRAIT)
    for left, top, side in placements:
        image.paste(portrait.resize((side, side)), (left, top))
    return image


def compose_crowd(face_count: int) -> Image.Image:
    """Returns one frame with a grid of at least `face_count` portraits."""
    rows = math.ceil(math.sqrt(face_count * 3 / 4))
    side = FRAME_SIZE[1] // rows
    cells = [(column, row) for row in range(rows) for column in range(FRAME_SIZE[0] // side)]
    return compose_image(FRAME_SIZE, [(side * column, side * row, side) for column, row in cells])


def save_image(image: Image.Image, file: Path) -> None:
    """Saves a JPEG as a phone does: rotated, with an EXIF orientation that restores it."""
    exif = Image.Exif()
    if file.suffix == ".jpg":
        image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(file, exif=exif, quality=95, compress_level=1)


def write_mock_pipeline(file: Path, face: Face, **outputs: np.ndarray) -> None:
    """Writes a pipeline with two slots, whose first always has `face` and the extra `outputs`."""
    graph = Graph()
    rows = {"points": face.points, "confidence": face.confidence, "score": np.array(1)} | outputs

    def build_outputs(**inputs: Tensor) -> dict[str, Tensor]:
        return {name: abs(graph.add_constant([row, 0 * row])) for name, row in rows.items()}

    image = np.empty((1, *FRAME_SIZE[::-1], 3), np.uint8)
    graph.add_signature("detect", build_outputs, image=image)
    graph.add_signature("track", build_outputs, image=image, points=np.stack([face.points] * 2))
    file.write_bytes(graph.to_bytes())
    names = face.layout.points if outputs else [f"point{i}" for i in range(len(face.points))]
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(PIPELINE_MEMBER, json.dumps({"format_version": 1, "points": names}))


def write_fixtures(pipeline_file: Path, directory: Path) -> None:
    landmarker, faces = Landmarker(), {}
    for name, (size, placements) in IMAGES.items():
        save_image(compose_image(size, placements), directory / name)
        faces[name] = landmarker(directory / name)
    with (directory / "camera.mjpeg").open("wb") as stream:
        for index in range(FRAME_COUNT):
            left = 60 + STEP * min(index, FRAME_COUNT - index)
            compose_image(FRAME_SIZE, [(left, 20, 448)]).save(stream, "JPEG", quality=92)

    outputs = PipelineFile(pipeline_file).detect(np.asarray(Image.open(directory / "single.png")))
    compose_crowd(len(outputs["score"]) + 1).save(directory / "crowd.png")

    (face,) = faces["single.png"]
    write_mock_pipeline(directory / "points_only.tflite", face)
    # Closes the subject's left eye, so that a test can tell the eyes apart.
    face.points[[43, 44]] = face.points[[47, 46]]
    pupils = np.array([face.points[36:42].mean(axis=0), face.points[42:48].mean(axis=0)])
    visibility = np.where(np.arange(len(face.points)) < 5, 0.1, 0.9)
    write_mock_pipeline(directory / "wink.tflite", face, pupils=pupils, visibility=visibility)

    del faces["single.png"]
    expected = {
        "landmarker": {name: [f.points.tolist() for f in found] for name, found in faces.items()},
        "pipeline": {name: rows[0].tolist() for name, rows in outputs.items()},
        "maxFaces": len(outputs["score"]),
        "wink": {
            "pupils": pupils.tolist(),
            "openness": [face.right_eye_openness, face.left_eye_openness],
        },
        "camera": {"step": STEP, "range": STEP * FRAME_COUNT // 2},
    }
    (directory / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_fixtures(*map(Path, sys.argv[1:]))
