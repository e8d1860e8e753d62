// vqspeech for browsers and Node. vqspeech.d.ts documents these names.

export { createFileEncoder, createPacketEncoder, encode, encodePackets } from "./encoding.js";
export { decode, openFile } from "./file-decoding.js";
export { createFrameDecoder, createFrameEncoder } from "./frames.js";
export { VqsError } from "./library.js";
export { createPacketDecoder, decodePackets } from "./packet-decoding.js";
export { resample } from "./resampling.js";

// Workers and Node have no elements.
if (globalThis.customElements) import("./vqs-player.js");
