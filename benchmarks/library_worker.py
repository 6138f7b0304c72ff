"""Times one library for inference.py, in that library's environment. Prints a JSON line per file.

    python benchmarks/library_worker.py kp_tf|mediapipe|dlib|yunet MODE [FILE...]

MODE is image, largest, video or video_largest. Both "largest" modes ask for one face.
Without files, it reads paths from standard input. YUNET is the path of YuNet's ONNX file.
"""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np
from PIL import Image

# The timed prediction function, and an untimed function that converts its result to point arrays.
Runner = tuple[Callable, Callable]

YUNET_SCALE, YUNET_SCORE = 0.5, 0.75


def load_kp_tf(mode: str) -> Runner:
    import cv2

    from kp_tf import Landmarker, Tracker

    cv2.setNumThreads(1)
    landmarker = Landmarker(max_faces=1 if "largest" in mode else None)
    run_model = Tracker(landmarker) if "video" in mode else landmarker
    return run_model, lambda faces, _: [face.points for face in faces]


def load_mediapipe(mode: str) -> Runner:
    from mediapipe import solutions

    # With a limit of one face, it skips detection while tracking, which is its fastest setting.
    mesh = solutions.face_mesh.FaceMesh("video" not in mode, 100 if mode == "image" else 1)
    return mesh.process, lambda result, size: [
        np.multiply([(point.x, point.y) for point in face.landmark], size)
        for face in result.multi_face_landmarks or ()
    ]


def load_dlib(mode: str) -> Runner:
    import dlib
    import face_recognition_models

    detect = dlib.get_frontal_face_detector()
    predict = dlib.shape_predictor(face_recognition_models.pose_predictor_model_location())
    return lambda image: [predict(image, box) for box in detect(image)], lambda shapes, _: [
        np.array([(point.x, point.y) for point in shape.parts()]) for shape in shapes
    ]


def load_yunet(mode: str) -> Runner:
    import cv2

    cv2.setNumThreads(1)
    detector = cv2.FaceDetectorYN.create(os.environ["YUNET"], "", (320, 320), YUNET_SCORE)

    def run_model(image: np.ndarray) -> np.ndarray:
        small = cv2.resize(image, None, fx=YUNET_SCALE, fy=YUNET_SCALE)
        detector.setInputSize(small.shape[1::-1])
        _, rows = detector.detect(cv2.cvtColor(small, cv2.COLOR_RGB2BGR))
        return np.empty((0, 4)) if rows is None else rows[:, :4] / YUNET_SCALE

    return run_model, lambda boxes, _: boxes.reshape(-1, 2, 2).cumsum(axis=1)


def main(library: str, mode: str, *files: str) -> None:
    loaders = {
        "kp_tf": load_kp_tf,
        "mediapipe": load_mediapipe,
        "dlib": load_dlib,
        "yunet": load_yunet,
    }
    run_model, extract_points = loaders[library](mode)
    for file in files or map(str.strip, sys.stdin):
        image = np.asarray(Image.open(file).convert("RGB"))
        start, cpu_start = time.perf_counter(), time.process_time()
        result = run_model(image)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        boxes = [
            [*face.min(axis=0).tolist(), *np.ptp(face, axis=0).tolist()]
            for face in extract_points(result, image.shape[1::-1])
        ]
        line = {"file": file, "ms": 1000 * seconds, "cpu_ms": 1000 * cpu_seconds, "boxes": boxes}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
