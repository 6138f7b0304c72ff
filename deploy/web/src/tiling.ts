/** Detects the faces in an image of any size, by running a pipeline on overlapping tiles. */

import { type Box, computeIou, getBoundingBox, getSideLength } from "./box";
import { type Face, type Pipeline, transformFace } from "./pipeline";

// The overlap of adjacent tiles, as a fraction of the frame's shorter side.
const OVERLAP_FRACTION = 1 / 3;
// A face closer than this fraction of its size to a tile's inner edge may be truncated.
const EDGE_MARGIN = 0.15;
// The same threshold as in `Landmarker`.
const DUPLICATE_FACE_IOU = 0.35;

export interface TiledDetection {
  /** The faces in image pixels, largest first. */
  faces: Face[];
  /** Whether a tile filled all face slots, so that faces may be missing. */
  limitReached: boolean;
}

export interface TilingOptions {
  signal?: AbortSignal;
  /** Called before each tile, with the fraction of the tiles that are done. */
  onProgress?: (fraction: number) => void;
}

/** The image scaled to `width` and `height`, and the tiles that cover it. */
interface Level {
  width: number;
  height: number;
  tiles: Box[];
}

/**
 * Searches `image` at full resolution, and at every half of that until it fits one frame.
 * Each face comes from the finest level that has it inside one tile.
 */
export async function detectTiled(
  pipeline: Pipeline,
  image: ImageBitmap,
  { signal, onProgress }: TilingOptions = {},
): Promise<TiledDetection> {
  const overlap = Math.round(OVERLAP_FRACTION * Math.min(...pipeline.frameSize));
  const levels = planLevels(image, pipeline.frameSize, overlap);
  const tileCount = levels.flatMap((level) => level.tiles).length;
  const accepted: { face: Face; box: Box }[] = [];
  let [doneCount, limitReached, coveredSide] = [0, false, 0];

  for (const level of levels) {
    const candidates: Face[] = [];
    for (const tile of level.tiles) {
      signal?.throwIfAborted();
      onProgress?.(doneCount++ / tileCount);
      const faces = await detectTile(pipeline, image, level, tile);
      // The slots hold the largest faces, and the finer levels cover those up to `coveredSide`.
      limitReached ||=
        faces.length === pipeline.maxFaces &&
        faces.every((face) => getSideLength(getBoundingBox(face.points)) > coveredSide);
      candidates.push(...faces.filter((face) => !isTruncated(face, tile, level)));
    }
    for (const candidate of candidates.toSorted((a, b) => b.score - a.score)) {
      const face = transformFace(candidate, ([x, y]) => [
        ((x + 0.5) * image.width) / level.width - 0.5,
        ((y + 0.5) * image.height) / level.height - 0.5,
      ]);
      const box = getBoundingBox(face.points);
      if (accepted.every((other) => computeIou(box, other.box) <= DUPLICATE_FACE_IOU)) {
        accepted.push({ face, box });
      }
    }
    // The size of a face that always fits inside a tile, in the pixels of the next level.
    coveredSide = overlap / (1 + 2 * EDGE_MARGIN) / 2;
  }
  signal?.throwIfAborted();
  accepted.sort((a, b) => getSideLength(b.box) - getSideLength(a.box));
  return { faces: accepted.map(({ face }) => face), limitReached };
}

/** Returns the levels from finest to coarsest. The coarsest has one tile. */
function planLevels(image: ImageBitmap, frameSize: [number, number], overlap: number): Level[] {
  const levels: Level[] = [];
  for (let factor = 1; levels.at(-1)?.tiles.length !== 1; factor *= 2) {
    const [width, height] = [Math.ceil(image.width / factor), Math.ceil(image.height / factor)];
    const tiles = splitAxis(height, frameSize[1], overlap).flatMap(([top, bottom]) =>
      splitAxis(width, frameSize[0], overlap).map(([left, right]) => ({ left, top, right, bottom })),
    );
    levels.push({ width, height, tiles });
  }
  return levels;
}

/** Returns evenly spaced [start, end] intervals that cover `length`. */
function splitAxis(length: number, tileLength: number, overlap: number): [number, number][] {
  if (length <= tileLength) return [[0, length]];
  const stepCount = Math.ceil((length - tileLength) / (tileLength - overlap));
  return Array.from({ length: stepCount + 1 }, (_, index) => {
    const start = Math.round((index * (length - tileLength)) / stepCount);
    return [start, start + tileLength];
  });
}

/** Returns the faces in `tile`, in the pixels of `level`. */
async function detectTile(pipeline: Pipeline, image: ImageBitmap, level: Level, tile: Box) {
  const { left, top, right, bottom } = tile;
  // Chromium's `createImageBitmap` crops the wrong region of an image with an EXIF rotation.
  const canvas = new OffscreenCanvas(right - left, bottom - top);
  const context = canvas.getContext("2d", { willReadFrequently: true })!;
  context.imageSmoothingQuality = "high";
  context.drawImage(image, -left, -top, level.width, level.height);
  const crop = canvas.transferToImageBitmap();
  const faces = await pipeline.detect(crop).finally(() => crop.close());
  // Inference blocks the main thread. Awaiting a message lets the page paint and handle input.
  await new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
  return faces.map((face) => transformFace(face, ([x, y]) => [x + left, y + top]));
}

/** Returns whether `face` is near an edge of `tile` that is not an edge of the image. */
function isTruncated(face: Face, tile: Box, level: Level): boolean {
  const box = getBoundingBox(face.points);
  const margin = EDGE_MARGIN * getSideLength(box);
  return (
    (tile.left > 0 && box.left - margin < tile.left) ||
    (tile.top > 0 && box.top - margin < tile.top) ||
    (tile.right < level.width && box.right + margin > tile.right) ||
    (tile.bottom < level.height && box.bottom + margin > tile.bottom)
  );
}
