// Encoding as files and packets.

import { checkOptions, checkSampleRate, describeOptions, toSamples } from "./arguments.js";
import { BUNDLED_MODELS, DEFAULT_MODEL_NAMES, DEFAULT_PACKET_BYTES } from "./constants.js";
import {
  StructLayout,
  checkStatus,
  createArenaOwner,
  getView,
  library,
  useArena,
  useArenaAsync,
} from "./library.js";
import { ENCODING, loadModel } from "./models.js";
import { concatenateArrays, resample, resampleChunks } from "./resampling.js";

const COMMON_OPTION_NAMES = ["bitrate", "quality", "denoise", "model"];
const PACKET_OPTION_NAMES = [...COMMON_OPTION_NAMES, "packetBytes", "packetMs", "loss", "tag"];
const TAG_COUNT = 2 ** 16;

const ENCODER_OPTIONS = new StructLayout({
  bitrate: Int32Array,
  keepNoise: Int32Array,
  quality: Float64Array,
  removeNoise: Int32Array,
});
const PACKET_OPTIONS = new StructLayout({
  packetBytes: Int32Array,
  packetMs: Int32Array,
  maxPackets: Int32Array,
  tag: Int32Array,
  isTagUnique: Int32Array,
  loss: Float64Array,
});

let lastTag = Math.floor(Math.random() * TAG_COUNT);

function selectDefaultModel(sampleRate) {
  const narrowband = BUNDLED_MODELS.find(({ name }) => name === DEFAULT_MODEL_NAMES.narrowband);
  return sampleRate <= narrowband.sampleRate ? narrowband.name : DEFAULT_MODEL_NAMES.wideband;
}

/** Return a VqsEncoder for input at `sampleRate`, and the rate that it must be resampled to. */
async function createEncoder(arena, sampleRate, options) {
  checkSampleRate("sampleRate", sampleRate);
  const model = await loadModel(arena, options.model ?? selectDefaultModel(sampleRate), ENCODING);
  const struct = arena.createStruct(ENCODER_OPTIONS, {
    ...options,
    keepNoise: options.denoise === false,
    removeNoise: options.denoise === true,
  });
  const encoder = arena.createObject("encoder", [model.address, struct], describeOptions(options));
  return { encoder, modelRate: model.sampleRate };
}

/** Return the address of a VqsPacketOptions. Without `options.tag`, it has the next unique tag. */
function createPacketOptions(arena, options) {
  const isTagUnique = options.tag === undefined;
  const tag = isTagUnique ? (lastTag = (lastTag + 1) % TAG_COUNT) : options.tag;
  return arena.createStruct(PACKET_OPTIONS, { ...options, tag, isTagUnique });
}

class StreamEncoder {
  #arena;
  #encoder;
  #resampler;
  #output;

  constructor(arena, encoder, resampler, maxOutputBytes) {
    this.#arena = arena;
    this.#encoder = encoder;
    this.#resampler = resampler;
    this.#output = arena.allocate(maxOutputBytes);
    this.maxOutputBytes = maxOutputBytes;
  }

  push(samples) {
    return this.#encodeSamples(toSamples(samples), false);
  }

  flush() {
    const outputs = this.#encodeSamples(new Float32Array(), true);
    checkStatus(library.vqs_encoder_flush(this.#encoder));
    this.#readOutputs(outputs);
    this.close();
    return outputs;
  }

  close() {
    this.#arena.release();
  }

  #encodeSamples(samples, isLast) {
    this.#arena.throwIfReleased();
    const outputs = [];
    for (const chunk of resampleChunks(this.#resampler, samples, isLast)) {
      useArena((arena) => {
        const address = arena.copyArray(chunk);
        for (let index = 0; index < chunk.length;) {
          index += checkStatus(
            library.vqs_encoder_write(this.#encoder, address + 4 * index, chunk.length - index),
          );
          this.#readOutputs(outputs);
        }
      });
    }
    return outputs;
  }

  #readOutputs(outputs) {
    let size;
    while (
      (size = checkStatus(
        library.vqs_encoder_read(this.#encoder, this.#output, this.maxOutputBytes),
      ))
    ) {
      outputs.push(getView(Uint8Array, this.#output, size).slice());
    }
  }
}

/** `startStream(encoder, arena)` calls one of the library's vqs_encoder_start functions. */
function createStreamEncoder(sampleRate, options, startStream) {
  return createArenaOwner(async (arena) => {
    const { encoder, modelRate } = await createEncoder(arena, sampleRate, options);
    const maxOutputBytes = checkStatus(startStream(encoder, arena), describeOptions(options));
    const resampler = arena.createObject("resampler", [sampleRate, modelRate]);
    return new StreamEncoder(arena, encoder, resampler, maxOutputBytes);
  });
}

export async function createFileEncoder(sampleRate, options) {
  options = checkOptions(options, [...COMMON_OPTION_NAMES, "segmentMs"]);
  return createStreamEncoder(sampleRate, options, (encoder) =>
    library.vqs_encoder_start_file(encoder, options.segmentMs ?? 0),
  );
}

export async function createPacketEncoder(sampleRate, options) {
  options = checkOptions(options, PACKET_OPTION_NAMES);
  return createStreamEncoder(sampleRate, options, (encoder, arena) =>
    library.vqs_encoder_start_packets(encoder, createPacketOptions(arena, options)),
  );
}

export async function encode(samples, sampleRate, options) {
  samples = toSamples(samples);
  options = checkOptions(options, [...COMMON_OPTION_NAMES, "maxBytes"]);
  const { maxBytes } = options;
  if (!maxBytes) {
    // A stream gives the same file, and the module's memory, which never shrinks, stays small.
    const stream = await createFileEncoder(sampleRate, options);
    try {
      return concatenateArrays(Uint8Array, [...stream.push(samples), ...stream.flush()]);
    } finally {
      stream.close();
    }
  }
  return useArenaAsync(async (arena) => {
    const { encoder, modelRate } = await createEncoder(arena, sampleRate, options);
    const input = await resample(samples, sampleRate, modelRate);
    const context = `${describeOptions(options)}, for ${(input.length / modelRate).toFixed(1)} s`;
    const capacity = checkStatus(
      library.vqs_encoder_get_file_capacity(encoder, input.length, maxBytes),
      context,
    );
    const output = arena.allocate(capacity);
    const args = [arena.copyArray(input), input.length, maxBytes, output, capacity];
    const size = checkStatus(library.vqs_encoder_encode_file(encoder, ...args), context);
    return getView(Uint8Array, output, size).slice();
  });
}

export async function encodePackets(samples, sampleRate, options) {
  samples = toSamples(samples);
  options = checkOptions(options, [...PACKET_OPTION_NAMES, "maxPackets"]);
  return useArenaAsync(async (arena) => {
    const { encoder, modelRate } = await createEncoder(arena, sampleRate, options);
    const input = await resample(samples, sampleRate, modelRate);
    const context = describeOptions(options);
    const struct = createPacketOptions(arena, options);
    const capacity = checkStatus(
      library.vqs_encoder_count_packets(encoder, input.length, struct),
      context,
    );
    const rowBytes = options.packetBytes ?? DEFAULT_PACKET_BYTES;
    const [rows, sizes] = [arena.allocate(capacity * rowBytes), arena.allocate(4 * capacity)];
    const args = [arena.copyArray(input), input.length, struct, rows, sizes, capacity];
    const count = checkStatus(library.vqs_encoder_encode_message(encoder, ...args), context);
    return Array.from(getView(Int32Array, sizes, count), (size, row) =>
      getView(Uint8Array, rows + row * rowBytes, size).slice(),
    );
  });
}
