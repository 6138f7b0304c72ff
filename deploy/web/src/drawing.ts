/** Draws an image with its keypoints. The legend in index.html describes the markers. */

import { getBoundingBox, getSideLength } from "./box";
import { type Face, type ImageSource, type Point, getSize } from "./pipeline";

const MAX_CANVAS_SIDE = 1600;
// A point with a lower visibility is occluded.
export const MIN_VISIBILITY = 0.5;

/** Draws each point from red (confidence 0) to green (1), and as a ring if it is occluded. */
export function drawFaces(canvas: HTMLCanvasElement, source: ImageSource, faces: Face[]): void {
  const [width, height] = getSize(source);
  const scale = MAX_CANVAS_SIDE / Math.max(width, height);
  [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
  const context = canvas.getContext("2d")!;
  context.scale(scale, scale);
  context.drawImage(source, 0, 0);
  faces.forEach(({ points, confidence, pupils, visibility }, faceIndex) => {
    const box = getBoundingBox(points);
    const radius = Math.max(getSideLength(box) / 90, 2.5 / scale);
    const drawMarker = ([x, y]: Point, color: string, isRing = false) => {
      context.fillStyle = context.strokeStyle = color;
      context.lineWidth = radius / 2;
      context.beginPath();
      context.arc(x + 0.5, y + 0.5, isRing ? 1.4 * radius : radius, 0, 2 * Math.PI);
      context[isRing ? "stroke" : "fill"]();
    };
    points.forEach((point, index) => {
      const isOccluded = visibility && visibility[index] < MIN_VISIBILITY;
      drawMarker(point, `hsl(${120 * confidence[index]} 100% 50%)`, isOccluded);
    });
    pupils?.forEach((pupil) => drawMarker(pupil, "deepskyblue"));
    if (faces.length > 1) drawLabel(context, `${faceIndex + 1}`, [box.left, box.top], 44 / scale);
  });
}

export function clearCanvas(canvas: HTMLCanvasElement): void {
  canvas.getContext("2d")!.reset();
}

/** Draws outlined text above a point, with a font `size` in image pixels. */
function drawLabel(context: CanvasRenderingContext2D, text: string, [x, y]: Point, size: number) {
  context.font = `bold ${size}px system-ui, sans-serif`;
  [context.fillStyle, context.strokeStyle, context.lineWidth] = ["white", "black", size / 6];
  const baseline = Math.max(y - size / 4, size);
  context.strokeText(text, Math.max(x, 0), baseline);
  context.fillText(text, Math.max(x, 0), baseline);
}
