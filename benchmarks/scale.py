"""Time and memory of `predict` and `train` as their input grows.

python benchmarks/scale.py predict IMAGE_DIRECTORY
python benchmarks/scale.py train
"""

import os
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import typer
from processes import measure_command

KP_TF = Path(sys.executable).with_name("kp-tf")

app = typer.Typer()


@app.command("predict")
def time_predict(directory: Path) -> None:
    """The directory's JPEG images, repeated."""
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            for number, image in zip(
                range(count), cycle(sorted(directory.absolute().rglob("*.jpg")))
            ):
                Path(temporary_directory, f"{number}.jpg").symlink_to(image)
            usage = measure_command(
                [
                    KP_TF,
                    "predict",
                    temporary_directory,
                    "--out",
                    Path(temporary_directory, "faces.jsonl"),
                ]
            )
            print(f"{count} images: {usage}")


@app.command("train")
def time_train() -> None:
    """One epoch on synthetic faces, from an empty cache, which takes 32 kB a face."""
    settings = [
        "crop={width: 128, height: 128, region: box, margin: 0.6}",
        "model.backbone={type: mobile, channels: [16, 32, 64], blocks: [0, 0, 0]}",
        "model.head={type: spatial}",
        "train={epochs: 1, batch_size: 64, loss: distance}",
    ]
    for count in (7500, 15_000, 30_000, 60_000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["KP_TF_CACHE"] = temporary_directory
            command = [KP_TF, "train", "--config", "quickstart", "--data", f"synthetic:{count}"]
            command += [
                "--out",
                Path(temporary_directory, "run"),
                *(f"--set={text}" for text in settings),
            ]
            print(f"{count} faces: {measure_command(command)}")


if __name__ == "__main__":
    app()
