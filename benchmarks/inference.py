"""Compares image and video inference with MediaPipe, YuNet and dlib, interleaved on one machine.

    python -m venv peers
    peers/bin/pip install mediapipe==0.10.21 dlib-bin face-recognition-models 'setuptools<80'
    python benchmarks/inference.py DATA WIDER peers/bin/python yunet_n_640_640.onnx [--only NAME]

NAME is 300w, largest, groups, wider, video, video_largest or process. `--count N` takes N evenly
spaced images of each set, and `--no-dlib` omits the slowest peer. On a busy machine, set CPU_TIME=1
to compare CPU time instead of elapsed time.
DATA contains 300w/ and wild/, and its parent contains the reference scorer score_wild.py.
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import numpy as np
import typer
from matplotlib.cbook import get_sample_data
from PIL import Image
from processes import measure_command
from tracking import create_frame

from kp_tf.formats import read_faces
from kp_tf.geometry import Box

WORKER_SCRIPT = Path(__file__).with_name("library_worker.py")
ROUNDS, CHUNK_SIZE, FRAME_COUNT, MATCH_IOU = 3, 20, 300, 0.4
# A group image has at least two faces of this size, which is large enough for MediaPipe.
GROUP_FACE_SIDE = 80

# For each library, one JSON line of library_worker.py per file.
Results = dict[str, list[dict]]


def run_workers(pythons: dict[str, Path], mode: str, files: list[Path]) -> Results:
    """Interleaves the libraries in small chunks, to cancel drift in the machine's speed."""
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL, "text": True}
    workers = {
        library: Popen([pythons[library], WORKER_SCRIPT, library, mode], **pipes)
        for library in pythons
    }
    results = {library: [] for library in pythons}
    for start in range(0, len(files), CHUNK_SIZE):
        chunk = files[start : start + CHUNK_SIZE]
        for library, worker in workers.items():
            print(*chunk, sep="\n", file=worker.stdin, flush=True)
            results[library] += [json.loads(worker.stdout.readline()) for _ in chunk]
    for worker in workers.values():
        worker.communicate()
    return results


def print_comparison(title: str, rounds: dict[str, list[float]], unit: str) -> None:
    """Prints each library's median, and the ratio of kp_tf to it with its range over rounds."""
    (_, kp_tf_values), *peers = rounds.items()
    print(f"{title}: kp_tf {np.median(kp_tf_values):.3g} {unit}")
    for library, peer in peers:
        low, ratio, high = np.percentile(np.divide(kp_tf_values, peer), [0, 50, 100])
        print(f"  {library} {np.median(peer):.3g} {unit}: {ratio:.2f} ({low:.2f} to {high:.2f})")


def report_times(title: str, results: Results, key: str = "ms") -> None:
    """Assigns chunks to rounds cyclically. Drops the first result, which includes warm-up."""
    key = "cpu_ms" if os.environ.get("CPU_TIME") else key
    rounds = {}
    for library, lines in results.items():
        times = np.array([line[key] for line in lines[1:]])
        round_indices = np.arange(len(times)) // CHUNK_SIZE % ROUNDS
        rounds[library] = [times[round_indices == index].mean() for index in range(ROUNDS)]
    print_comparison(title, rounds, "ms")


def select_evenly[Item](items: list[Item], count: int | None) -> list[Item]:
    count = min(count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def read_wider_rows(wider: Path) -> list[tuple[str, list[str]]]:
    """Returns the name and the label rows of each validation image."""
    lines = iter((wider / "wider_face_split/wider_face_val_bbx_gt.txt").read_text().splitlines())
    return [(name, [next(lines) for _ in range(int(next(lines)))]) for name in lines]


def benchmark_groups(pythons: dict[str, Path], wider: Path, count: int | None) -> None:
    """Times the search for one face among several."""
    groups = []
    for name, rows in read_wider_rows(wider):
        sides = np.array([row.split()[2:4] for row in rows], int).min(axis=1)
        if (sides >= GROUP_FACE_SIDE).sum() >= 2:
            groups.append((wider / "WIDER_val/images" / name, len(rows)))
    files, face_counts = zip(*select_evenly(groups, count), strict=True)
    results = run_workers(pythons, "largest", list(files))
    report_times(f"{len(files)} groups of {np.mean(face_counts):.1f} faces, largest", results)
    for library, lines in results.items():
        print(f"  {library}: a face in {np.mean([bool(line['boxes']) for line in lines]):.1%}")


def benchmark_300w(pythons: dict[str, Path], mode: str, directory: Path, count: int | None) -> None:
    faces = select_evenly(read_faces(directory).filter_labeled("test").faces, count)
    results = run_workers(pythons, mode, [face.image.path for face in faces])
    report_times(f"300-W, {mode}", results)
    for library, lines in results.items():
        hits = [
            any(face.box.compute_iou(Box(*box)) > MATCH_IOU for box in line["boxes"])
            for face, line in zip(faces, lines, strict=True)
        ]
        mean_count = np.mean([len(line["boxes"]) for line in lines])
        print(f"  {library}: recall {np.mean(hits):.1%}, {mean_count:.2f} faces per image")


def benchmark_wider(pythons: dict[str, Path], data: Path, wider: Path, count: int | None) -> None:
    score_boxes = runpy.run_path(str(data.parent / "score_wild.py"))["score_boxes"]
    images = select_evenly(read_wider_rows(wider), count)
    box_list = "\n".join(line for name, rows in images for line in (name, str(len(rows)), *rows))
    files = [wider / "WIDER_val/images" / name for name, _ in images]
    results = run_workers(pythons, "image", files)
    report_times("WIDER, CPU time", results, "cpu_ms")
    for library, lines in results.items():
        faces = ({**line, "box": box, "score": 1} for line in lines for box in line.pop("boxes"))
        with tempfile.TemporaryDirectory() as directory:
            (file := Path(directory, "faces.jsonl")).write_text("\n".join(map(json.dumps, faces)))
            (labels := Path(directory, "boxes.txt")).write_text(box_list)
            print(f"  {library}", json.dumps(score_boxes(file, labels, data / "wild/people.csv")))


def benchmark_video(pythons: dict[str, Path], mode: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        frames = [Path(directory, f"{index}.bmp") for index in range(FRAME_COUNT)]
        for index, file in enumerate(frames):
            Image.fromarray(create_frame(60 * np.sin(index / 20), seed=index)).save(file)
        report_times(
            f"Tracked frame, {mode}", run_workers(pythons, mode, frames + frames[::-1] + frames)
        )


def benchmark_process(pythons: dict[str, Path]) -> None:
    portrait = get_sample_data("grace_hopper.jpg", asfileobj=False)
    commands = {
        library: [pythons[library], WORKER_SCRIPT, library, "image", portrait]
        for library in pythons
    }
    commands["kp_tf"] = [Path(sys.executable).with_name("kp-tf"), "predict", portrait]
    costs = [
        {library: measure_command(command) for library, command in commands.items()}
        for _ in range(9)
    ]
    for field, unit in (("seconds", "s"), ("megabytes", "MB")):
        rounds = {
            library: [getattr(cost[library], field) for cost in costs] for library in commands
        }
        print_comparison("One image, whole process", rounds, unit)


def main(
    data: Path,
    wider: Path,
    peer_python: Path,
    yunet: Path,
    only: list[str] | None = None,
    count: int | None = None,
    dlib: bool = True,
) -> None:
    os.environ["YUNET"] = str(yunet)
    pair = {"kp_tf": Path(sys.executable), "mediapipe": peer_python}
    pythons = pair | {"yunet": pair["kp_tf"]} | ({"dlib": peer_python} if dlib else {})
    benchmarks = {
        "300w": lambda: benchmark_300w(pythons, "image", data / "300w", count),
        "largest": lambda: benchmark_300w(pair, "largest", data / "300w", count),
        "groups": lambda: benchmark_groups(pair, wider, count),
        "wider": lambda: benchmark_wider(pythons, data, wider, count),
        "video": lambda: benchmark_video(pair, "video"),
        "video_largest": lambda: benchmark_video(pair, "video_largest"),
        "process": lambda: benchmark_process(pythons),
    }
    for name in only or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    typer.run(main)
