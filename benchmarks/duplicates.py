"""Both error rates of copy detection, in splits and in `trained_on`, and its scaling.

python benchmarks/duplicates.py dataset PATH_TO_DATA
python benchmarks/duplicates.py video CLIP.mp4 --stride 5
python benchmarks/duplicates.py scaling
"""

import io
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import av
import numpy as np
import typer
from PIL import Image

from kp_tf.data.copies import load_fingerprints, select_unique_images
from kp_tf.data.crops import ROW_DTYPE, Crops
from kp_tf.data.seen_images import SeenImages, encode_entries
from kp_tf.data.splits import identify_images, split_crops
from kp_tf.formats import read_faces
from kp_tf.formats.records import FaceRecord
from kp_tf.geometry import Box
from kp_tf.images.loading import ImageFile
from kp_tf.labeling.boxes import get_bundled_detector

# The scale, JPEG quality, resampling filter and mirroring of each kind of copy.
VARIANTS = {
    "quality 70": (1, 70, Image.Resampling.BICUBIC, False),
    "quality 40": (1, 40, Image.Resampling.BICUBIC, False),
    "mirrored": (1, 85, Image.Resampling.BICUBIC, True),
    "x0.75": (0.75, 90, Image.Resampling.BICUBIC, False),
    "x0.5": (0.5, 70, Image.Resampling.BILINEAR, False),
    "x0.33 mirrored": (0.33, 85, Image.Resampling.LANCZOS, True),
    "x1.5": (1.5, 85, Image.Resampling.BILINEAR, False),
}
app = typer.Typer()


@dataclass(frozen=True)
class EncodedImage:
    name: str
    content: bytes

    @classmethod
    def encode(cls, name: str, image: Image.Image, quality: int) -> EncodedImage:
        image.save(stream := io.BytesIO(), "JPEG", quality=quality)
        return cls(name, stream.getvalue())

    def read_bytes(self) -> bytes:
        return self.content

    def decode(self, mode: str = "L") -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(self.content)).convert(mode))


def create_copy(face: FaceRecord, variant: str) -> FaceRecord:
    scale, quality, resampling, is_mirrored = VARIANTS[variant]
    image = Image.fromarray(face.image.decode("RGB"))
    image = image.resize((round(scale * image.width), round(scale * image.height)), resampling)
    assert face.box
    left, top, width, height = (scale * value for value in face.box)
    if is_mirrored:
        image, left = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), image.width - left - width
    encoded = EncodedImage.encode(f"{face.image.name} {variant}", image, quality)
    return replace(face, image=encoded, box=Box(left, top, width, height))


def measure_errors(faces: Sequence[FaceRecord], sample_count: int) -> Iterator[str]:
    """Yields the merges among `faces`, whose pixels all differ, and the recall of their copies."""
    fingerprints = load_fingerprints(faces)
    indices = np.sort(select_unique_images(fingerprints)[0])
    faces, fingerprints = [faces[index] for index in indices], fingerprints[indices]
    groups = defaultdict(list)
    for face, image_id in zip(faces, identify_images(faces, fingerprints), strict=True):
        groups[image_id].append(Path(face.image.name).name)
    yield f"splits: {len(faces)} images form {len(groups)} groups"
    yield from (f"  {' = '.join(names)}" for names in groups.values() if len(names) > 1)
    seen_mask = SeenImages(encode_entries(fingerprints[::2])).find_seen(
        faces[1::2], fingerprints[1::2]
    )
    yield f"trained_on of every second image: {seen_mask.sum()} of {len(seen_mask)} others match"

    seen = SeenImages(encode_entries(fingerprints))
    sample = np.random.default_rng(0).permutation(len(faces))[:sample_count]
    totals = np.zeros(2, int)
    for variant in VARIANTS:
        copies = [create_copy(faces[index], variant) for index in sample]
        copy_fingerprints = load_fingerprints(copies)
        image_ids = identify_images([*faces, *copies], np.r_[fingerprints, copy_fingerprints])
        counts = (
            (image_ids[len(faces) :] == image_ids[sample]).sum(),
            seen.find_seen(copies, copy_fingerprints).sum(),
        )
        totals += counts
        yield f"  {variant}: splits {counts[0]}, trained_on {counts[1]} of {len(sample)} copies"
    recalls = totals / (len(sample) * len(VARIANTS))
    yield f"copies found: splits {recalls[0]:.1%}, trained_on {recalls[1]:.1%}"


def create_synthetic_crops(count: int, is_fixed_camera: bool) -> Crops:
    """Returns random fingerprints whose spectrum decays like an image's. A tenth are copies."""
    rng, rows = np.random.default_rng(0), np.zeros(count, ROW_DTYPE)
    fingerprints = rows["fingerprint"]
    fingerprints["exact"], fingerprints["size"] = np.arange(count).astype(bytes), (640, 480)
    fingerprints["region"] = 4, 4, 0, 0
    for key, deviation in (("frame", 0.3 if is_fixed_camera else 30), ("face", 20)):
        values = fingerprints[key]
        values[:] = (
            rng.normal(0, deviation, values.shape) / np.arange(1, values.shape[1] + 1) ** 0.5
        )
        values[::10] = values[1::10] + rng.normal(0, 0.02, values[::10].shape)
    fingerprints["frame"] += is_fixed_camera * rng.normal(0, 15, fingerprints["frame"].shape[1])
    faces = [FaceRecord(ImageFile(Path(str(i))), np.empty((0, 2)), str(i)) for i in range(count)]
    return Crops(faces, rows, [(Path(), 0)] * count, (8, 8, 1), 0)


@app.command("dataset")
def measure_dataset(path: str, sample_count: int = 200) -> None:
    faces = [face for face in read_faces(path).faces if face.box]
    print(*measure_errors(faces, sample_count), sep="\n")


@app.command("video")
def measure_video(clip: Path, stride: int = 5, sample_count: int = 50) -> None:
    """Uses every `stride`-th frame, saved at JPEG quality 92, with its largest detected face."""
    faces = []
    with av.open(clip) as container:
        for index, frame in islice(enumerate(container.decode(video=0)), 0, None, stride):
            image = EncodedImage.encode(str(index), frame.to_image(), 92)
            if boxes := [detection.box for detection in get_bundled_detector()(image.decode())]:
                box = max(boxes, key=lambda box: box.side)
                faces.append(FaceRecord(image, np.empty((0, 2)), image.name, box))
    print(*measure_errors(faces, sample_count), sep="\n")


@app.command("scaling")
def measure_scaling() -> None:
    """Times `split_crops` on synthetic fingerprints. Decoding, which is linear, is excluded."""
    split_crops(create_synthetic_crops(100, False), {"": 0.1}, 0)
    for name, is_fixed_camera in (("varied scenes", False), ("fixed camera", True)):
        times = []
        for count in (10_000, 100_000):
            crops, start = create_synthetic_crops(count, is_fixed_camera), time.process_time()
            group_count = len(split_crops(crops, {"": 0.1}, 0).copy_groups)
            times.append(time.process_time() - start)
            print(f"{name}: {count} images, {group_count} groups of copies, {times[-1]:.2f} s")
        print(f"{name}: {times[1] / times[0]:.1f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KP_TF_CACHE"]:
        app()
