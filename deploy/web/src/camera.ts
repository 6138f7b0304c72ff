/** Opens the camera, and tracks the faces in its frames. */

import type { Face, Pipeline } from "./pipeline";

// The intervals between detector runs during tracking, and between frame rate updates.
const DETECTION_INTERVAL_MS = 300;
const RATE_INTERVAL_MS = 1000;
// Messages by the name of the error from `getUserMedia`.
const CAMERA_ERRORS: Record<string, string> = {
  NotAllowedError: "Permission was denied. Allow it in the browser's site settings.",
  NotFoundError: "No camera is connected.",
  NotReadableError: "Another application may be using it.",
};

export interface TrackedFrame {
  faces: Face[];
  /** Whether the detector ran on this frame. */
  detected: boolean;
  /** The frame rate and the time per frame, as text. It is empty during the first second. */
  timing: string;
}

/** Plays the camera until `signal` aborts. Calls `onEnded` if the stream ends before that. */
export async function openCamera(signal: AbortSignal, onEnded: () => void) {
  if (!navigator.mediaDevices) throw new Error("The camera needs HTTPS or localhost.");
  const stream = await navigator.mediaDevices
    .getUserMedia({ video: { facingMode: "user" } })
    .catch((cause: Error) => {
      throw new Error(CAMERA_ERRORS[cause.name] ?? cause.message, { cause });
    });
  const [track] = stream.getVideoTracks();
  if (signal.aborted) track.stop();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => track.stop());
  track.addEventListener("ended", onEnded, { signal });

  const video = Object.assign(document.createElement("video"), { muted: true, playsInline: true });
  video.srcObject = stream;
  await video.play();
  return video;
}

/** Yields the faces of each new frame of `video`. Throws when `signal` aborts. */
export async function* trackFaces(
  pipeline: Pipeline,
  video: HTMLVideoElement,
  signal: AbortSignal,
): AsyncGenerator<TrackedFrame> {
  let faces: Face[] = [];
  let [lastDetectionTime, timing] = [0, ""];
  let rate = { since: performance.now(), frames: 0, totalMs: 0 };
  while (true) {
    signal.throwIfAborted();
    const start = performance.now();
    const detected = !faces.length || start - lastDetectionTime > DETECTION_INTERVAL_MS;
    if (detected) {
      await pipeline.detect(video);
      lastDetectionTime = performance.now();
    }
    // Runs after `detect` too: its points differ slightly from those of `track`, causing jitter.
    faces = await pipeline.track(video);
    signal.throwIfAborted();
    const end = performance.now();
    rate.frames += 1;
    rate.totalMs += end - start;
    if (end - rate.since > RATE_INTERVAL_MS) {
      const fps = (1000 * rate.frames) / (end - rate.since);
      timing = `, ${fps.toFixed(0)} fps, ${(rate.totalMs / rate.frames).toFixed(1)} ms per frame`;
      rate = { since: end, frames: 0, totalMs: 0 };
    }
    yield { faces, detected, timing };
    await new Promise((resolve) => video.requestVideoFrameCallback(resolve));
  }
}
