/** Axis-aligned bounding boxes. */

import type { Point } from "./pipeline";

export interface Box {
  left: number;
  top: number;
  right: number;
  bottom: number;
}

export function getBoundingBox(points: Point[]): Box {
  const [xs, ys] = [points.map(([x]) => x), points.map(([, y]) => y)];
  const [left, right] = [Math.min(...xs), Math.max(...xs)];
  return { left, right, top: Math.min(...ys), bottom: Math.max(...ys) };
}

/** Returns the length of the longer side. */
export function getSideLength(box: Box): number {
  return Math.max(box.right - box.left, box.bottom - box.top);
}

/** Returns the intersection over union. */
export function computeIou(a: Box, b: Box): number {
  const intersection = computeArea({
    left: Math.max(a.left, b.left),
    top: Math.max(a.top, b.top),
    right: Math.min(a.right, b.right),
    bottom: Math.min(a.bottom, b.bottom),
  });
  return intersection / (computeArea(a) + computeArea(b) - intersection);
}

function computeArea({ left, top, right, bottom }: Box): number {
  return Math.max(right - left, 0) * Math.max(bottom - top, 0);
}
