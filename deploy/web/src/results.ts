/** Displays the legend and the table of faces, with the outputs that the model has. */

import { MIN_VISIBILITY } from "./drawing";
import { type EyeContours, computeOpenness } from "./openness";
import type { Face } from "./pipeline";

export const getElement = <T = HTMLElement>(id: string) => document.getElementById(id) as T;

export function showResults(faces: Face[], eyes: EyeContours): void {
  getElement("results").hidden = !faces.length;
  if (!faces.length) return;
  getElement("legend-pupils").hidden = !faces[0].pupils;
  getElement("legend-visibility").hidden = !faces[0].visibility;
  getElement("legend-openness").hidden = !eyes.right && !eyes.left;
  const rows = faces.map((face, index) => describeFace(face, index, eyes));
  getElement("faces").replaceChildren(
    createRow("th", Object.keys(rows[0])),
    ...rows.map((row) => createRow("td", Object.values(row))),
  );
}

/** Returns a face's cells by column heading. */
function describeFace(face: Face, index: number, eyes: EyeContours): Record<string, string> {
  const cells: Record<string, string> = { Face: `${index + 1}`, Score: face.score.toFixed(2) };
  if (eyes.right) cells["Right eye"] = computeOpenness(face.points, eyes.right).toFixed(2);
  if (eyes.left) cells["Left eye"] = computeOpenness(face.points, eyes.left).toFixed(2);
  if (face.visibility) {
    cells["Occluded points"] = `${face.visibility.filter((p) => p < MIN_VISIBILITY).length}`;
  }
  return cells;
}

function createRow(tag: "th" | "td", cells: string[]): HTMLTableRowElement {
  const row = document.createElement("tr");
  for (const textContent of cells) {
    row.append(Object.assign(document.createElement(tag), { textContent }));
  }
  return row;
}
