/** The demo page: displays the faces in an image file or a camera stream. */

import { loadLiteRt } from "@litertjs/core";
import { type TrackedFrame, openCamera, trackFaces } from "./camera";
import { clearCanvas, drawFaces } from "./drawing";
import { type EyeContours, readEyeContours } from "./openness";
import { type ImageSource, Pipeline } from "./pipeline";
import { getElement, showResults } from "./results";
import { detectTiled } from "./tiling";

const DEFAULT_MODEL = "pipeline.tflite";
const [START_CAMERA, STOP_CAMERA] = ["Start the camera", "Stop the camera"];
const RELOAD_ADVICE = "Check the connection, and reload the page.";

const chooseButton = getElement<HTMLButtonElement>("choose");
const cameraButton = getElement<HTMLButtonElement>("camera");
const fileInput = getElement<HTMLInputElement>("file");
const status = getElement<HTMLOutputElement>("status");
const canvas = getElement<HTMLCanvasElement>("view");

let model: { pipeline: Pipeline; eyes: EyeContours };
// Only the latest task may update the page. Starting one aborts the previous one.
let currentTask = new AbortController();
let isCameraActive = false;

/** Replaces the current task. If `task` fails, clears the view and displays the error. */
function startTask(action: string, task: (signal: AbortSignal) => Promise<void>): void {
  stopTask("");
  const { signal } = (currentTask = new AbortController());
  task(signal).catch((error: Error) => {
    if (signal.aborted) return;
    console.error(error);
    stopTask(`Can't ${action}. ${error.message}`);
    clearView();
  });
}

function stopTask(message: string): void {
  currentTask.abort();
  setCameraActive(false);
  status.value = message;
}

function setCameraActive(isActive: boolean): void {
  isCameraActive = isActive;
  cameraButton.textContent = isActive ? STOP_CAMERA : START_CAMERA;
}

/** Returns a rejection handler that replaces a library's error text with `message`. */
function rethrowAs(message: string): (cause: unknown) => never {
  return (cause) => {
    throw new Error(message, { cause });
  };
}

function clearView(): void {
  clearCanvas(canvas);
  showResults([], {});
}

/** Draws the faces, and dispatches them in a "faces" event. */
function showFaces(source: ImageSource, frame: TrackedFrame, limitReached: boolean): void {
  const { faces, detected, timing } = frame;
  drawFaces(canvas, source, faces);
  showResults(faces, model.eyes);
  const limit = limitReached
    ? `. Reached the model's limit of ${model.pipeline.maxFaces} per frame, so faces may be ` +
      "missing. Export it with a larger --max-faces."
    : "";
  status.value = `${faces.length} ${faces.length === 1 ? "face" : "faces"}${timing}${limit}`;
  dispatchEvent(new CustomEvent("faces", { detail: { faces, detected } }));
}

async function loadModel(file: Blob | Response): Promise<typeof model> {
  const bytes = new Uint8Array(await file.arrayBuffer());
  return { pipeline: await Pipeline.load(bytes), eyes: readEyeContours(bytes) };
}

async function openModel(file: File, signal: AbortSignal): Promise<void> {
  status.value = `Loading ${file.name}…`;
  // An image that is chosen meanwhile does not cancel the change of model.
  model = await loadModel(file).catch(
    rethrowAs("This file is not from kp-tf export --format pipeline."),
  );
  signal.throwIfAborted();
  clearView();
  status.value = `Using ${file.name}`;
}

async function openImage(file: File, signal: AbortSignal): Promise<void> {
  status.value = `Opening ${file.name}…`;
  const image = await createImageBitmap(file).catch(
    rethrowAs("The browser can't decode it. Use a JPEG, PNG, WebP, AVIF, GIF or BMP image."),
  );
  try {
    signal.throwIfAborted();
    drawFaces(canvas, image, []);
    showResults([], {});
    const start = performance.now();
    const { faces, limitReached } = await detectTiled(model.pipeline, image, {
      signal,
      onProgress: (fraction) => (status.value = `Detecting… ${Math.round(100 * fraction)}%`),
    });
    const timing = `, ${(performance.now() - start).toFixed(0)} ms`;
    showFaces(image, { faces, detected: true, timing }, limitReached);
  } finally {
    image.close();
  }
}

async function runCamera(signal: AbortSignal): Promise<void> {
  setCameraActive(true);
  status.value = "Waiting for the camera…";
  const video = await openCamera(signal, () => stopTask("The camera stream ended"));
  for await (const frame of trackFaces(model.pipeline, video, signal)) {
    showFaces(video, frame, frame.faces.length === model.pipeline.maxFaces);
  }
}

function openFile(file: File | undefined): void {
  if (!file) return;
  const open = file.name.toLowerCase().endsWith(".tflite") ? openModel : openImage;
  startTask(`open ${file.name}`, (signal) => open(file, signal));
}

async function initialize(): Promise<void> {
  status.value = "Loading the model…";
  await loadLiteRt("wasm/").catch(
    rethrowAs(`The WebAssembly runtime in wasm/ is missing or blocked. ${RELOAD_ADVICE}`),
  );
  model = await fetch(DEFAULT_MODEL)
    .then(loadModel)
    .catch(rethrowAs(`The file ${DEFAULT_MODEL} is missing or corrupt. ${RELOAD_ADVICE}`));
  chooseButton.onclick = () => fileInput.click();
  fileInput.onchange = () => {
    openFile(fileInput.files?.[0]);
    fileInput.value = "";
  };
  cameraButton.onclick = () =>
    isCameraActive ? stopTask("The camera is off") : startTask("use the camera", runCamera);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    event.preventDefault();
    openFile(event.dataTransfer?.files[0]);
  };
  chooseButton.disabled = cameraButton.disabled = false;
  status.value = "Ready";
}

startTask("load the model", initialize);
