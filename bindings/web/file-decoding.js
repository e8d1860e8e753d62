// Decoding of .vqs files.

import { checkInteger, checkOptions, toBytes } from "./arguments.js";
import { BUNDLED_MODELS, STATUS } from "./constants.js";
import {
  StructLayout,
  checkStatus,
  createArenaOwner,
  createError,
  getView,
  library,
  readString,
  useArena,
} from "./library.js";
import { DECODING, loadModel } from "./models.js";
import { CHUNK_SAMPLES } from "./resampling.js";

/** 2 GiB, which is the largest array that all engines allocate. */
const MAX_ARRAY_SAMPLES = 2 ** 29;

const METADATA_ENTRY = new StructLayout({
  key: Int32Array,
  value: Int32Array,
  keySize: Int32Array,
  valueSize: Int32Array,
  start: Float64Array,
  end: Float64Array,
});

function readMetadata(decoder) {
  const [tags, chapters] = [new Map(), []];
  useArena((arena) => {
    const count = checkStatus(library.vqs_file_decoder_get_metadata(decoder, 0, 0));
    const entries = arena.allocate(count * METADATA_ENTRY.size);
    library.vqs_file_decoder_get_metadata(decoder, entries, count);
    for (let index = 0; index < count; index++) {
      const entry = METADATA_ENTRY.read(entries + index * METADATA_ENTRY.size);
      const [key, value] = [
        readString(entry.key, entry.keySize),
        readString(entry.value, entry.valueSize),
      ];
      if (!entry.key) chapters.push({ start: entry.start, end: entry.end, title: value });
      else if (!tags.has(key)) tags.set(key, value);
    }
  });
  return { tags: Object.fromEntries(tags), chapters };
}

class FileDecoder {
  #arena;
  #decoder;
  #buffer;

  constructor(arena, decoder) {
    this.#arena = arena;
    this.#decoder = decoder;
    this.#buffer = arena.allocate(4 * CHUNK_SAMPLES);
    this.sampleRate = library.vqs_file_decoder_get_sample_rate(decoder);
    this.sampleCount = Number(library.vqs_file_decoder_get_sample_count(decoder));
    this.duration = this.sampleCount / this.sampleRate;
    Object.assign(this, readMetadata(decoder));
  }

  read(start, count) {
    this.#arena.throwIfReleased();
    checkInteger("start", start, 0, this.sampleCount);
    checkInteger("count", count, 0, Infinity);
    count = Math.min(count, this.sampleCount - start);
    if (count > MAX_ARRAY_SAMPLES) {
      throw new RangeError(`${count} samples exceed one array: decode a shorter range`);
    }
    if (BigInt(start) !== library.vqs_file_decoder_get_position(this.#decoder)) {
      checkStatus(library.vqs_file_decoder_seek(this.#decoder, BigInt(start)));
    }
    const samples = new Float32Array(count);
    for (let offset = 0; offset < count; offset += CHUNK_SAMPLES) {
      const length = Math.min(count - offset, CHUNK_SAMPLES);
      checkStatus(library.vqs_file_decoder_read(this.#decoder, this.#buffer, length));
      samples.set(getView(Float32Array, this.#buffer, length), offset);
    }
    return samples;
  }

  close() {
    this.#arena.release();
  }
}

/** Return the distinct prefixes of the codebook identities in the file, as hexadecimal digits. */
function listIdentityPrefixes(data, size) {
  return useArena((arena) => {
    const partCount = checkStatus(library.vqs_file_list_codebooks(data, size, 0, 0));
    const address = arena.allocate(2 * partCount);
    library.vqs_file_list_codebooks(data, size, address, partCount);
    const prefixes = new Set(getView(Uint16Array, address, partCount));
    return [...prefixes].map((prefix) => prefix.toString(16).padStart(4, "0"));
  });
}

/** Return a copy of the derived codebook that the file embeds for `prefix`, or null. */
function readEmbeddedCodebook(data, size, prefix) {
  return useArena((arena) => {
    const address = arena.allocate(Uint32Array.BYTES_PER_ELEMENT);
    const length = checkStatus(
      library.vqs_file_find_codebook(data, size, parseInt(prefix, 16), address),
    );
    const [codebook] = getView(Uint32Array, address, 1);
    if (!length || library.vqs_delta_get_base(codebook, length) === STATUS.EXPORT_NEEDED)
      return null;
    return getView(Uint8Array, codebook, length).slice();
  });
}

/** Return the models for the file's parts. If `source` is given, the first part must be its own. */
async function loadPartModels(arena, data, size, source) {
  const prefixes = listIdentityPrefixes(data, size);
  const models = source ? [await loadModel(arena, source, DECODING)] : [];
  for (const [index, prefix] of prefixes.entries()) {
    const hasPrefix = (model) => model.identity.startsWith(prefix);
    if (models.some(hasPrefix)) continue;
    const bundled = BUNDLED_MODELS.find(hasPrefix);
    const partSource = readEmbeddedCodebook(data, size, prefix) ?? bundled?.name;
    if (!partSource || (source && index === 0)) {
      const needed = bundled?.name ?? `the model of the codebook whose identity begins ${prefix}`;
      throw createError(STATUS.WRONG_MODEL, `it needs ${needed}`);
    }
    models.push(await loadModel(arena, partSource, DECODING));
  }
  return models;
}

export async function openFile(bytes, options) {
  bytes = toBytes("bytes", bytes);
  const { model, sampleRate = 0 } = checkOptions(options, ["model", "sampleRate"]);
  return createArenaOwner(async (arena) => {
    const data = arena.copyArray(bytes);
    const models = await loadPartModels(arena, data, bytes.length, model);
    const addresses = arena.copyArray(Uint32Array.from(models, (each) => each.address));
    const args = [addresses, models.length, data, bytes.length, sampleRate];
    return new FileDecoder(arena, arena.createObject("file_decoder", args));
  });
}

export async function decode(bytes, options) {
  const names = ["start", "end", "model", "sampleRate"];
  const { start = 0, end = Infinity, ...fileOptions } = checkOptions(options, names);
  if (end <= start) throw new RangeError(`end (${end} s) must come after start (${start} s)`);
  const decoder = await openFile(bytes, fileOptions);
  try {
    const { sampleRate, duration } = decoder;
    if (start && start >= duration) {
      throw new RangeError(`start (${start} s) is past the end of the recording (${duration} s)`);
    }
    const [first, last] = [start, Math.min(end, duration)].map((time) =>
      Math.round(time * sampleRate),
    );
    return { samples: decoder.read(first, last - first), sampleRate };
  } finally {
    decoder.close();
  }
}
