/** Runs a file from `kp-tf export --format pipeline`. This module is self-contained. */

import { type CompiledModel, loadAndCompile, Tensor } from "@litertjs/core";

export type ImageSource = ImageBitmap | HTMLVideoElement;

/** x and y in image pixels. Integer coordinates are pixel centers. */
export type Point = [number, number];

export interface Face {
  points: Point[];
  confidence: number[];
  score: number;
  /** The subject's right pupil, then the left one, if the model predicts them. */
  pupils?: Point[];
  /** The probability that each point is not occluded, if the model predicts it. */
  visibility?: number[];
}

/** A signature's flattened outputs by name, with one row per face slot. An empty slot scores 0. */
type FaceSlots = Record<string, Float32Array<ArrayBuffer>>;

export function getSize(source: ImageSource): [number, number] {
  return source instanceof ImageBitmap
    ? [source.width, source.height]
    : [source.videoWidth, source.videoHeight];
}

/** Returns `face` with `transform` applied to its points and pupils. */
export function transformFace(face: Face, transform: (point: Point) => Point): Face {
  return { ...face, points: face.points.map(transform), pupils: face.pupils?.map(transform) };
}

export class Pipeline {
  /** The width and height of the file's input. Other images are scaled to fit it. */
  readonly frameSize: [number, number];
  /** The number of face slots. A call returns at most this many faces. */
  readonly maxFaces: number;
  private readonly frame: OffscreenCanvasRenderingContext2D;
  private readonly shapes: Record<string, number[]>;
  private slots?: FaceSlots;

  /** Call LiteRT's `loadLiteRt` once before this. */
  static async load(file: string | Uint8Array): Promise<Pipeline> {
    return new Pipeline(await loadAndCompile(file, { accelerator: "wasm" }));
  }

  private constructor(private readonly model: CompiledModel) {
    const inputs = model.signatures.track?.getInputDetails();
    if (!inputs) throw new Error("this file is not from kp-tf export --format pipeline");
    this.shapes = Object.fromEntries(inputs.map(({ name, shape }) => [name, [...shape]]));
    const [, height, width] = this.shapes.image;
    this.frameSize = [width, height];
    this.maxFaces = this.shapes.points[0];
    this.frame = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true })!;
    this.frame.imageSmoothingQuality = "high";
  }

  /** Detects the faces in an image, largest first. */
  detect(source: ImageSource): Promise<Face[]> {
    return this.run("detect", source, {});
  }

  /** Tracks the faces of the previous call into the next frame. */
  track(source: ImageSource): Promise<Face[]> {
    const points =
      this.slots?.points ?? new Float32Array(this.shapes.points.reduce((a, b) => a * b));
    return this.run("track", source, { points: new Tensor(points, this.shapes.points) });
  }

  private async run(signature: string, source: ImageSource, inputs: Record<string, Tensor>) {
    const [width, height] = getSize(source);
    const scale = Math.min(this.frame.canvas.width / width, this.frame.canvas.height / height);
    const pixels = this.letterbox(source, width * scale, height * scale);
    const image = new Tensor(pixels, this.shapes.image);
    const outputs = await this.model.signatures[signature].run({ image, ...inputs });
    this.slots = Object.fromEntries(
      Object.entries(outputs).map(([name, tensor]) => [name, tensor.toTypedArray()]),
    ) as FaceSlots;
    for (const tensor of [image, ...Object.values(inputs), ...Object.values(outputs)])
      tensor.delete();
    return decodeFaces(this.slots, scale);
  }

  /** Returns the RGB bytes of a black frame, with the image in its top left at this size. */
  private letterbox(source: ImageSource, width: number, height: number): Uint8Array<ArrayBuffer> {
    const bounds = [0, 0, this.frame.canvas.width, this.frame.canvas.height] as const;
    this.frame.fillRect(...bounds);
    this.frame.drawImage(source, 0, 0, width, height);
    const rgba = this.frame.getImageData(...bounds).data;
    const rgb = new Uint8Array((rgba.length / 4) * 3);
    for (let from = 0, to = 0; to < rgb.length; from += 4, to += 3) {
      rgb[to] = rgba[from];
      rgb[to + 1] = rgba[from + 1];
      rgb[to + 2] = rgba[from + 2];
    }
    return rgb;
  }
}

/** Returns the faces of the occupied slots, undoing the input's `scale`. */
function decodeFaces(slots: FaceSlots, scale: number): Face[] {
  const toImage = (value: number) => (value + 0.5) / scale - 0.5;
  const faces = Array.from(slots.score, (score, slot): Face => {
    const readRow = (values: Float32Array) => {
      const length = values.length / slots.score.length;
      return Array.from(values.subarray(slot * length, (slot + 1) * length));
    };
    const readPoints = (values: Float32Array) => {
      const row = readRow(values).map(toImage);
      return Array.from({ length: row.length / 2 }, (_, i): Point => [row[2 * i], row[2 * i + 1]]);
    };
    return {
      points: readPoints(slots.points),
      confidence: readRow(slots.confidence),
      score,
      pupils: slots.pupils && readPoints(slots.pupils),
      visibility: slots.visibility && readRow(slots.visibility),
    };
  });
  return faces.filter((face) => face.score > 0);
}
