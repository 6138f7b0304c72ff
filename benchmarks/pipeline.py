"""Compares a pipeline's accuracy with `Landmarker`'s, and its one-core latency with MediaPipe's.

    python -m venv peers && peers/bin/pip install mediapipe==0.10.21
    kp-tf export mobile --format pipeline --out pipeline.tflite
    python benchmarks/pipeline.py pipeline.tflite 300W_DIRECTORY peers/bin/python

Each 300-W test image, or each of `--count N`, is letterboxed to the pipeline's frame. Only frames
in which both libraries find exactly one face are timed. MediaPipe is limited to one face if the
pipeline is. CPU pinning requires Linux.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import numpy as np
import typer
from inference import CHUNK_SIZE, FRAME_COUNT, MATCH_IOU, WORKER_SCRIPT, report_times, select_evenly
from PIL import Image
from tracking import create_frame

from kp_tf import Landmarker
from kp_tf.formats import read_faces
from kp_tf.geometry import Box
from kp_tf.inference.pipeline import PipelineFile, letterbox_image

EYE_CORNERS = [36, 45]


def compute_nme(y_true: np.ndarray, faces: list[np.ndarray]) -> float:
    """Returns the NME of the face that matches `y_true`, or NaN if none does."""
    ious = [Box.from_points(y_true).compute_iou(Box.from_points(points)) for points in faces]
    if max(ious, default=0) <= MATCH_IOU:
        return np.nan
    distances = np.linalg.norm(faces[np.argmax(ious)] - y_true, axis=1)
    return 100 * distances.mean() / np.linalg.norm(np.subtract(*y_true[EYE_CORNERS]))


def compare_scores(
    pipeline: PipelineFile,
    landmarker: Landmarker,
    data_directory: Path,
    frame_directory: Path,
    count: int | None,
) -> list[Path]:
    """Prints the scores of both implementations, and returns the paths of the frames."""
    errors, files, size = [], [], (pipeline.width, pipeline.height)
    faces = select_evenly(read_faces(data_directory).filter_labeled("test").faces, count)
    for index, face in enumerate(faces):
        image = face.image.decode("RGB")
        frame, scale = letterbox_image(image, size), min(np.divide(size, image.shape[1::-1]))
        detected = pipeline.detect(frame)["points"]
        python = [result.points for result in landmarker(frame)]
        results = (
            detected,
            python,
            python[: len(detected)],
            pipeline.track(frame, detected)["points"],
        )
        errors.append(
            [compute_nme((face.points + 0.5) * scale - 0.5, [*result]) for result in results]
        )
        files.append(frame_directory / f"image{index}.bmp")
        Image.fromarray(frame).save(files[-1])
    names = "detect", "Landmarker", f"Landmarker's {len(detected)} largest", "detect, then track"
    for name, column in zip(names, np.transpose(errors), strict=True):
        print(f"{name}: finds {np.isfinite(column).mean():.1%}, NME {np.nanmean(column):.3f}")
    return files


def compare_times(title: str, run_pipeline: Callable, peer: list, files: list[Path]) -> None:
    """Interleaves both libraries. `run_pipeline` maps a frame to its slots' scores."""
    results = {"kp_tf": [], "mediapipe": []}
    with Popen(peer, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True) as worker:
        for start in range(0, len(files), CHUNK_SIZE):
            chunk = files[start : start + CHUNK_SIZE]
            print(*chunk, sep="\n", file=worker.stdin, flush=True)
            for file, line in zip(chunk, [worker.stdout.readline() for _ in chunk], strict=True):
                frame, peer_result = np.asarray(Image.open(file)), json.loads(line)
                start_time, start_cpu_time = time.perf_counter(), time.process_time()
                score = run_pipeline(frame)
                ms = 1000 * (time.perf_counter() - start_time)
                cpu_ms = 1000 * (time.process_time() - start_cpu_time)
                if np.count_nonzero(score) == len(peer_result["boxes"]) == 1:
                    results["kp_tf"].append({"ms": ms, "cpu_ms": cpu_ms})
                    results["mediapipe"].append(peer_result)
    report_times(f"{title}, {len(results['kp_tf'])} frames", results)


def create_tracking_loop(pipeline: PipelineFile) -> Callable:
    """Returns a function that detects only when there is no face to track, as MediaPipe does."""
    last = {"score": np.zeros(1)}

    def process_frame(frame: np.ndarray) -> np.ndarray:
        has_face = last["score"].any()
        last.update(pipeline.track(frame, last["points"]) if has_face else pipeline.detect(frame))
        return last["score"]

    return process_frame


def main(
    file: Path,
    data_directory: Path,
    peer_python: Path,
    model: str = "mobile",
    detector: str = "face_detector",
    count: int | None = None,
) -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    pipeline, peer = PipelineFile(file), [peer_python, WORKER_SCRIPT, "mediapipe"]
    print(f"{file.name}: {file.stat().st_size:,} bytes")
    with tempfile.TemporaryDirectory() as frame_directory:
        image_files = compare_scores(
            pipeline, Landmarker(model, detector), data_directory, Path(frame_directory), count
        )
        mode = "largest" if pipeline.slot_count == 1 else "image"
        compare_times(
            "detect", lambda frame: pipeline.detect(frame)["score"], [*peer, mode], image_files
        )
        frames = [Path(frame_directory, f"{index}.bmp") for index in range(FRAME_COUNT)]
        for index, frame in enumerate(frames):
            Image.fromarray(create_frame(60 * np.sin(index / 20), seed=index)).save(frame)
        compare_times(
            "track", create_tracking_loop(pipeline), [*peer, "video"], frames + frames[::-1]
        )


if __name__ == "__main__":
    typer.run(main)
