// Encoding and decoding of bare frames.

import {
  checkInteger,
  checkOptions,
  checkSampleRate,
  describeOptions,
  toBytes,
  toSamples,
} from "./arguments.js";
import {
  DEFAULT_BITRATE,
  DEFAULT_MODEL_NAMES,
  MAX_FRAME_BITRATE,
  MAX_FRAME_BYTES,
} from "./constants.js";
import {
  StructLayout,
  checkStatus,
  createArenaOwner,
  getView,
  library,
  useArena,
} from "./library.js";
import { DECODING, ENCODING, loadModel } from "./models.js";

const OPTION_NAMES = ["bitrate", "frameMs", "variableSize", "bitErrorRate", "model"];
const FRAME_OPTIONS = new StructLayout({
  sampleRate: Int32Array,
  bitrate: Int32Array,
  frameMs: Int32Array,
  variableSize: Int32Array,
  keepNoise: Int32Array,
  bitErrorRate: Float64Array,
});

class FrameEncoder {
  #arena;
  #encoder;
  #input;
  #output;
  #bitrate;

  constructor(arena, model, options) {
    const struct = arena.createStruct(FRAME_OPTIONS, {
      ...options,
      keepNoise: options.denoise === false,
    });
    this.#arena = arena;
    this.#encoder = arena.createObject(
      "frame_encoder",
      [model.address, struct],
      describeOptions(options),
    );
    this.#bitrate = options.bitrate ?? DEFAULT_BITRATE;
    this.frameSamples = library.vqs_frame_encoder_get_frame_samples(this.#encoder);
    this.delaySamples = library.vqs_frame_encoder_get_delay_samples(this.#encoder);
    this.maxOutputBytes = library.vqs_frame_encoder_get_frame_bytes(this.#encoder);
    this.#input = arena.allocate(4 * this.frameSamples);
    this.#output = arena.allocate(MAX_FRAME_BYTES);
  }

  get bitrate() {
    return this.#bitrate;
  }

  set bitrate(bitrate) {
    this.#arena.throwIfReleased();
    checkInteger("bitrate", bitrate, 1);
    checkStatus(
      library.vqs_frame_encoder_set_bitrate(this.#encoder, bitrate),
      `bitrate: ${bitrate}`,
    );
    this.#bitrate = bitrate;
    this.maxOutputBytes = library.vqs_frame_encoder_get_frame_bytes(this.#encoder);
  }

  encodeFrame(samples) {
    this.#arena.throwIfReleased();
    samples = toSamples(samples);
    if (samples.length !== this.frameSamples) {
      throw new RangeError(`a frame has ${this.frameSamples} samples, not ${samples.length}`);
    }
    getView(Float32Array, this.#input, samples.length).set(samples);
    const args = [this.#input, samples.length, this.#output, MAX_FRAME_BYTES];
    return this.#copyFrame(library.vqs_frame_encoder_encode_frame(this.#encoder, ...args));
  }

  push(samples) {
    this.#arena.throwIfReleased();
    samples = toSamples(samples);
    const frames = [];
    for (let start = 0; start < samples.length;) {
      const chunk = samples.subarray(start, start + this.frameSamples);
      getView(Float32Array, this.#input, chunk.length).set(chunk);
      start += checkStatus(
        library.vqs_frame_encoder_write(this.#encoder, this.#input, chunk.length),
      );
      frames.push(...this.#readFrames());
    }
    return frames;
  }

  flush() {
    this.#arena.throwIfReleased();
    checkStatus(library.vqs_frame_encoder_flush(this.#encoder));
    const frames = [...this.#readFrames()];
    this.close();
    return frames;
  }

  close() {
    this.#arena.release();
  }

  *#readFrames() {
    let result;
    while (
      (result = library.vqs_frame_encoder_read(this.#encoder, this.#output, MAX_FRAME_BYTES))
    ) {
      yield this.#copyFrame(result);
    }
  }

  #copyFrame(result) {
    return getView(Uint8Array, this.#output, checkStatus(result)).slice();
  }
}

export async function createFrameEncoder(sampleRate, options) {
  options = checkOptions(options, [...OPTION_NAMES, "denoise"]);
  checkSampleRate("sampleRate", sampleRate);
  return createArenaOwner(async (arena) => {
    const model = await loadModel(arena, options.model ?? DEFAULT_MODEL_NAMES.frames, ENCODING);
    return new FrameEncoder(arena, model, { ...options, sampleRate });
  });
}

class FrameDecoder {
  #arena;
  #decoder;
  #buffer;
  #capacity;

  constructor(arena, model, options) {
    this.#arena = arena;
    const [context, struct] = [
      describeOptions(options),
      arena.createStruct(FRAME_OPTIONS, options),
    ];
    // The highest bit rate is valid for every frame duration, and `configure` then replaces it.
    const args = [model.address, MAX_FRAME_BITRATE, options.frameMs ?? 0];
    this.#decoder = arena.createObject("frame_decoder", args, context);
    checkStatus(library.vqs_frame_decoder_configure(this.#decoder, struct), context);
    this.#capacity = library.vqs_frame_decoder_get_max_samples(this.#decoder);
    this.#buffer = arena.allocate(4 * this.#capacity);
    this.sampleRate = options.sampleRate ?? model.sampleRate;
    this.frameBytes = library.vqs_frame_decoder_get_frame_bytes(this.#decoder);
    this.frameSamples = library.vqs_frame_decoder_get_frame_samples(this.#decoder);
    this.delaySamples = library.vqs_frame_decoder_get_delay_samples(this.#decoder);
  }

  decodeFrame(frame) {
    return this.#decodeWith(library.vqs_frame_decoder_decode_frame, frame);
  }

  push(frame) {
    return this.#decodeWith(library.vqs_frame_decoder_decode, frame);
  }

  flush() {
    this.#arena.throwIfReleased();
    const count = checkStatus(
      library.vqs_frame_decoder_flush(this.#decoder, this.#buffer, this.#capacity),
    );
    const samples = getView(Float32Array, this.#buffer, count).slice();
    this.close();
    return samples;
  }

  close() {
    this.#arena.release();
  }

  #decodeWith(libraryFunction, frame) {
    this.#arena.throwIfReleased();
    frame = toBytes("frame", frame ?? new Uint8Array());
    const result = useArena((arena) =>
      libraryFunction(
        this.#decoder,
        arena.copyArray(frame),
        frame.length,
        this.#buffer,
        this.#capacity,
      ),
    );
    const count = checkStatus(result, `a frame has ${this.frameBytes} bytes, not ${frame.length}`);
    return getView(Float32Array, this.#buffer, count).slice();
  }
}

export async function createFrameDecoder(options) {
  options = checkOptions(options, [...OPTION_NAMES, "sampleRate"]);
  return createArenaOwner(async (arena) => {
    const model = await loadModel(arena, options.model ?? DEFAULT_MODEL_NAMES.frames, DECODING);
    return new FrameDecoder(arena, model, options);
  });
}
