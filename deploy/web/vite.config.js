import { cpSync } from "node:fs";

// LiteRT.js fetches its WebAssembly when the page runs, so the page serves a copy.
const here = (path) => new URL(path, import.meta.url);
cpSync(here("node_modules/@litertjs/core/wasm"), here("public/wasm"), { recursive: true });

export default { base: "./" };
