"""Measures jitter on a static face under sensor noise, and lag on a moving face, at 30 fps.

python benchmarks/tracking.py
"""

from functools import cache

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

from kp_tf import Tracker

FPS, WARMUP_FRAMES = 30, 30


@cache
def load_portrait() -> Image.Image:
    return Image.open(get_sample_data("grace_hopper.jpg")).convert("RGB")


def create_frame(shift: float, seed: int, noise: float = 4) -> np.ndarray:
    """Returns a 640x480 frame with a face 180 px wide, `shift` px right of the center."""
    matrix = (1, 0, -64 - shift, 0, 1, 0)
    image = load_portrait().transform(
        (640, 480), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC
    )
    sensor_noise = np.random.default_rng(seed).normal(0, noise, (480, 640, 3))
    return (np.asarray(image) + sensor_noise).clip(0, 255).astype(np.uint8)


def track_motion(shifts: np.ndarray, noise: float = 4) -> list[np.ndarray]:
    """Returns the unsmoothed and smoothed (frames, points, 2) keypoints."""
    frames = [create_frame(shift, seed, noise) for seed, shift in enumerate(shifts)]
    trackers = (Tracker(fps=FPS, smooth=smooth) for smooth in (False, True))
    return [
        np.array([track(frame)[0].points for frame in frames])[WARMUP_FRAMES:] for track in trackers
    ]


def main() -> None:
    for noise in (2, 4, 12):
        runs = track_motion(np.zeros(150), noise)
        spreads = [np.sqrt(points.var(axis=0).sum(axis=1).mean()) for points in runs]
        steps = [np.linalg.norm(np.diff(points, axis=0), axis=2).mean() for points in runs]
        for name, (raw, smooth) in (("spread", spreads), ("step", steps)):
            print(f"Noise {noise} {name}: {raw:.3f} px, smoothed {smooth:.3f}, {raw / smooth:.1f}x")
    for speed in (30, 120, 300):
        raw, smooth = track_motion(np.arange(-30, 20).clip(-20) * speed / FPS)
        lag = (raw - smooth)[..., 0].mean()
        print(f"At {speed} px/s: lag {lag:.2f} px, or {1000 * lag / speed:.0f} ms")


if __name__ == "__main__":
    main()
