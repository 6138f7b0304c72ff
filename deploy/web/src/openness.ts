/** Computes each eye's openness, as `Face.right_eye_openness` and `left_eye_openness` do. */

import { strFromU8, unzipSync } from "fflate";
import type { Point } from "./pipeline";

const METADATA_MEMBER = "kp_tf_pipeline.json";
// The number of points around an eye in each layout. A contour starts at an eye corner.
const CONTOUR_LENGTHS: Record<string, number> = { ibug: 6, wflw: 8, imm: 8 };

/** The point indices around the subject's eyes. An eye is absent if the layout lacks it. */
export type EyeContours = Partial<Record<"right" | "left", number[]>>;

/** Finds the eyes by the point names in the ZIP archive at the end of a pipeline file. */
export function readEyeContours(file: Uint8Array): EyeContours {
  const names: string[] = JSON.parse(strFromU8(unzipSync(file)[METADATA_MEMBER])).points;
  const contours: EyeContours = {};
  for (const side of ["right", "left"] as const) {
    for (const [layout, length] of Object.entries(CONTOUR_LENGTHS)) {
      const contour = names
        .filter((name) => new RegExp(`^${layout}\\d+_${side}_eye$`).test(name))
        .sort(new Intl.Collator("en", { numeric: true }).compare);
      if (contour.length === length) contours[side] = contour.map((name) => names.indexOf(name));
    }
  }
  return contours;
}

/** Returns the mean gap between the eyelids, divided by the distance between the corners. */
export function computeOpenness(points: Point[], contour: number[]): number {
  const measureDistance = (a: number, b: number) => {
    const [[ax, ay], [bx, by]] = [points[contour[a]], points[contour[b]]];
    return Math.hypot(ax - bx, ay - by);
  };
  const oppositeCorner = contour.length / 2;
  let totalGap = 0;
  for (let index = 1; index < oppositeCorner; index++) {
    totalGap += measureDistance(index, contour.length - index);
  }
  const width = measureDistance(0, oppositeCorner);
  return width && totalGap / (oppositeCorner - 1) / width;
}
