/** Tests the built page in headless Chromium. Set CHROMIUM if the browser is not on PATH. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { after, before, test } from "node:test";
import { chromium } from "playwright-core";
import { preview } from "vite";

const TIMEOUT_MS = 90_000;
const PHONE_VIEWPORT = { width: 390, height: 844 };

const fixtureDirectory = mkdtempSync(join(tmpdir(), "kp-tf-web-"));
const getFixture = (name) => join(fixtureDirectory, name);
let server, browser, context, page, expected;

before(async () => {
  execFileSync("python", ["test/write_fixtures.py", "public/pipeline.tflite", fixtureDirectory]);
  expected = JSON.parse(readFileSync(getFixture("expected.json")));
  server = await preview({ preview: { host: "127.0.0.1", port: 0 }, logLevel: "silent" });
  const onPath = process.env.PATH.split(delimiter).map((directory) => join(directory, "chromium"));
  browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? onPath.find(existsSync),
    args: [
      "--use-fake-ui-for-media-stream",
      "--use-fake-device-for-media-stream",
      `--use-file-for-fake-video-capture=${getFixture("camera.mjpeg")}`,
    ],
  });
  context = await browser.newContext();
  context.setDefaultTimeout(TIMEOUT_MS);
  await context.addInitScript(instrumentPage);
  page = await context.newPage();
  await loadPage();
});

after(async () => {
  await browser?.close();
  await server?.close();
  rmSync(fixtureDirectory, { recursive: true });
});

/** Records the "faces" events and the camera's track. `window.permission` delays the camera. */
function instrumentPage() {
  window.faceEvents = [];
  addEventListener("faces", (event) => faceEvents.push(event.detail));
  const { getUserMedia } = MediaDevices.prototype;
  MediaDevices.prototype.getUserMedia = async function (constraints) {
    window.cameraTrack = undefined;
    await window.permission?.promise;
    const stream = await getUserMedia.call(this, constraints);
    [window.cameraTrack] = stream.getTracks();
    return stream;
  };
}

async function loadPage(status = /Ready/) {
  await page.goto(server.resolvedUrls.local[0]);
  return waitForStatus(status);
}

/** Waits for a matching status or an error status, and asserts the match. */
async function waitForStatus(pattern) {
  const status = page.locator("#status", { hasText: new RegExp(`${pattern.source}|Can't`) });
  const text = await status.textContent();
  assert.match(text, pattern);
  return text;
}

/** Runs `action`, and returns the "faces" events once there are `count` of them. */
async function collectEvents(action, count = 1) {
  await page.evaluate(() => (window.faceEvents = []));
  await action();
  await page.waitForFunction((count) => faceEvents.length >= count, count, { polling: 50 });
  return page.evaluate(() => faceEvents);
}

async function detectFaces(name) {
  const [{ faces }] = await collectEvents(() => page.setInputFiles("#file", getFixture(name)));
  return faces;
}

const startCamera = () => collectEvents(() => page.click("#camera"));
const waitForCameraRelease = () =>
  page.waitForFunction(() => window.cameraTrack?.readyState === "ended");
const readCells = (tag) => page.locator(`#faces ${tag}`).allTextContents();
const readLegend = () => page.locator("#legend li:visible").evaluateAll((l) => l.map((e) => e.id));
const readPixel = (x, y) =>
  page.locator("#view").evaluate(
    (canvas, [x, y]) => {
      const scale = canvas.width / 640;
      return [...canvas.getContext("2d").getImageData(x * scale, y * scale, 1, 1).data];
    },
    [x, y],
  );

const computeMean = (values) => values.reduce((a, b) => a + b) / values.length;
const computeRange = (values) => Math.max(...values) - Math.min(...values);
const computeDistance = (a, b) =>
  computeMean(a.map(([x, y], index) => Math.hypot(x - b[index][0], y - b[index][1])));
const computeWidth = (points) => computeRange(points.map(([x]) => x));

test("a dropped image has the outputs of the same pipeline file in Python", async () => {
  const dataTransfer = await page.evaluateHandle(
    (base64) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([Uint8Array.fromBase64(base64)], "single.png"));
      return transfer;
    },
    readFileSync(getFixture("single.png"), "base64"),
  );
  const [{ faces }] = await collectEvents(() =>
    page.dispatchEvent("body", "drop", { dataTransfer }),
  );
  assert.equal(faces.length, 1);
  const { points, pupils, visibility } = expected.pipeline;
  const tolerance = 0.002 * computeWidth(points);
  assert.ok(computeDistance(faces[0].points, points) < tolerance);
  assert.equal(faces[0].pupils?.length, pupils?.length);
  assert.equal(faces[0].visibility?.length, visibility?.length);
  await waitForStatus(/^1 face, \d+ ms$/);
});

// The tolerance is a fraction of the face's width. Small faces have that of export verification.
for (const [name, faceCount, tolerance] of [
  ["close_up.png", 1, 0.01],
  ["group.png", 8, 0.02],
  ["tall.jpg", 3, 0.02],
]) {
  test(`${name} has Landmarker's faces, in source pixels`, async (t) => {
    const faces = await detectFaces(name);
    const errors = expected.landmarker[name].map(
      (points) =>
        Math.min(...faces.map((face) => computeDistance(face.points, points))) /
        computeWidth(points),
    );
    t.diagnostic(`${await waitForStatus(/face/)}; errors: ${errors.map((e) => e.toFixed(4))}`);
    assert.deepEqual([faces.length, errors.length], [faceCount, faceCount]);
    assert.ok(Math.max(...errors) < tolerance);
  });
}

test("the status states the face limit when all slots are full", async () => {
  assert.equal((await detectFaces("crowd.png")).length, expected.maxFaces);
  await waitForStatus(new RegExp(`limit of ${expected.maxFaces} per frame.*--max-faces`));
});

test("tracks a moving face in the camera stream, until the camera is stopped", async (t) => {
  const { step, range } = expected.camera;
  await startCamera();
  // A slow CPU skips frames, so this waits until both ends of the motion have been seen.
  await page.waitForFunction(
    (minRange) => {
      const getCenterX = ({ points }) => points.reduce((sum, [x]) => sum + x, 0) / points.length;
      const xs = faceEvents.flatMap(({ faces }) => faces.map(getCenterX));
      const isTracked = faceEvents.some(({ detected }) => !detected);
      return isTracked && Math.max(...xs) - Math.min(...xs) > minRange;
    },
    range - 3 * step,
    { polling: 100 },
  );
  t.diagnostic(await waitForStatus(/1 face, \d+ fps/));
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });
  await page.getByRole("button", { name: "Stop the camera" }).click();
  await waitForCameraRelease();
  assert.equal(await page.textContent("#status"), "The camera is off");
  assert.equal(await page.textContent("#camera"), "Start the camera");

  const events = await page.evaluate(() => faceEvents);
  assert.ok(events.every(({ faces }) => faces.length === 1));
  const [xRange, yRange] = [0, 1].map((axis) =>
    computeRange(events.map(({ faces }) => computeMean(faces[0].points.map((xy) => xy[axis])))),
  );
  assert.ok(Math.abs(xRange - range) < 3 * step, `x range: ${xRange} px`);
  assert.ok(yRange < step, `y range: ${yRange} px`);
});

test("a stream that ends updates the status and the button", async () => {
  await startCamera();
  // The browser dispatches this event when a device is unplugged, but not after `stop`.
  await page.evaluate(() => {
    cameraTrack.stop();
    cameraTrack.dispatchEvent(new Event("ended"));
  });
  await waitForStatus(/^The camera stream ended$/);
  assert.equal(await page.textContent("#camera"), "Start the camera");
});

test("an image that is chosen during the camera request stays", async () => {
  await page.evaluate(() => void (window.permission = Promise.withResolvers()));
  await page.click("#camera");
  await waitForStatus(/Waiting for the camera/);
  await detectFaces("single.png");
  await page.evaluate(() => permission.resolve());
  await waitForCameraRelease();
  assert.equal(await page.evaluate(() => faceEvents.length), 1);
  await waitForStatus(/^1 face, \d+ ms$/);
  assert.equal(await page.textContent("#camera"), "Start the camera");
});

test("a denied camera and a missing camera API are explained", async () => {
  await page.evaluate(() => void (window.permission = Promise.withResolvers()));
  await page.click("#camera");
  await page.evaluate(() => permission.reject(new DOMException("", "NotAllowedError")));
  await waitForStatus(/Permission was denied/);
  await page.evaluate(() => delete Navigator.prototype.mediaDevices);
  await page.click("#camera");
  await waitForStatus(/The camera needs HTTPS or localhost/);
  assert.ok(await page.getByRole("button", { name: "Start the camera" }).isEnabled());
});

test("an undecodable file lists the formats, clears the view and fits a phone", async () => {
  await page.setViewportSize(PHONE_VIEWPORT);
  await detectFaces("single.png");
  const name = `<b>${"W".repeat(38)}.heic`;
  await page.setInputFiles("#file", { name, mimeType: "image/heic", buffer: Buffer.of(1) });
  assert.ok((await waitForStatus(/JPEG, PNG, WebP/)).includes(name));
  assert.deepEqual(await readPixel(320, 240), [0, 0, 0, 0]);
  assert.ok(await page.isHidden("#results"));
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
});

test("a model that is not a pipeline is rejected, and the previous one stays", async () => {
  await page.setInputFiles("#file", "../../kp_tf/bundled/mobile.tflite");
  await waitForStatus(/is not from kp-tf export --format pipeline/);
  assert.equal((await detectFaces("single.png")).length, 1);
});

test("pupils, visibility and each eye's openness are displayed with a legend", async () => {
  await page.setInputFiles("#file", getFixture("wink.tflite"));
  await waitForStatus(/Using wink/);
  await detectFaces("single.png");
  const [right, left] = expected.wink.openness.map((value) => value.toFixed(2));
  assert.notEqual(right, left);
  assert.deepEqual(await readCells("td"), ["1", "1.00", right, left, "5"]);
  assert.deepEqual(
    await readLegend(),
    ["confidence", "visibility", "pupils", "openness"].map((name) => `legend-${name}`),
  );
  for (const [x, y] of expected.wink.pupils) {
    assert.deepEqual(await readPixel(x + 0.5, y + 0.5), [0, 191, 255, 255]);
  }
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
});

test("outputs that the model lacks are not displayed", async () => {
  await page.setInputFiles("#file", getFixture("points_only.tflite"));
  await waitForStatus(/Using points_only/);
  await detectFaces("single.png");
  assert.deepEqual(await readCells("th"), ["Face", "Score"]);
  assert.deepEqual(await readLegend(), ["legend-confidence"]);
});

for (const [url, message] of [
  ["**/*.wasm", /^Can't load the model\. The WebAssembly runtime .* reload the page\.$/],
  ["**/pipeline.tflite", /^Can't load the model\. The file pipeline\.tflite is missing/],
]) {
  test(`a failed request for ${url} has a plain message`, async () => {
    await using _ = await page.route(url, (route) => route.fulfill({ status: 404 }));
    await loadPage(message);
  });
}
