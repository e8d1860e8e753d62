// Decoding of packets.

import { checkOptions, toBytes } from "./arguments.js";
import { BUNDLED_MODELS, DEFAULT_MODEL_NAMES, STATUS } from "./constants.js";
import {
  checkStatus,
  createArenaOwner,
  createError,
  getView,
  library,
  useArena,
  useArenaAsync,
} from "./library.js";
import { DECODING, createModelInfo, loadModel } from "./models.js";
import { CHUNK_SAMPLES, concatenateArrays } from "./resampling.js";

const ANY_TAG = -1;
const PACKET_INFO_BYTES = 5 * Int32Array.BYTES_PER_ELEMENT;

function readAllSamples(decoder) {
  return useArena((arena) => {
    const [buffer, chunks] = [arena.allocate(4 * CHUNK_SAMPLES), []];
    do {
      const count = checkStatus(library.vqs_packet_decoder_read(decoder, buffer, CHUNK_SAMPLES));
      chunks.push(getView(Float32Array, buffer, count).slice());
    } while (chunks.at(-1).length === CHUNK_SAMPLES);
    return concatenateArrays(Float32Array, chunks);
  });
}

/** Return the one of `models` that accepts the most packets, and whether it accepts each. */
function selectModel(arena, models, addresses, sizes) {
  const packetInfo = arena.allocate(PACKET_INFO_BYTES);
  const results = models.map((model) => {
    const info = createModelInfo(arena, model);
    const isValid = (address, index) =>
      library.vqs_packet_parse(info, address, sizes[index], packetInfo) >= 0;
    const validity = Array.from(addresses, isValid);
    return { model, validity, validCount: validity.filter(Boolean).length };
  });
  return results.reduce((best, each) => (each.validCount > best.validCount ? each : best));
}

/** Return the error for a `packet` that `model` rejects. It names a matching bundled model. */
function createPacketError(packet, model) {
  const others = BUNDLED_MODELS.filter(({ identity }) => identity !== model.identity);
  const { model: match, validCount } = useArena((arena) =>
    selectModel(arena, others, [arena.copyArray(packet)], [packet.length]),
  );
  return createError(STATUS.INVALID_PACKET, validCount ? `it needs the model ${match.name}` : "");
}

export async function decodePackets(packets, options) {
  if (ArrayBuffer.isView(packets) || !packets?.[Symbol.iterator]) {
    throw new TypeError("packets must be an array of Uint8Array, with one for each packet");
  }
  packets = Array.from(packets, (packet) => toBytes("a packet", packet));
  const names = ["model", "tag", "skipDamaged"];
  const { model: source, tag = ANY_TAG, skipDamaged } = checkOptions(options, names);
  return useArenaAsync(async (arena) => {
    if (!packets.length) throw createError(STATUS.TOO_FEW_PACKETS);
    const addresses = Uint32Array.from(packets, (packet) => arena.copyArray(packet));
    const sizes = Int32Array.from(packets, (packet) => packet.length);
    const candidates = source ? [await loadModel(arena, source, DECODING)] : BUNDLED_MODELS;
    const { model: match, validity, validCount } = selectModel(arena, candidates, addresses, sizes);
    if (!validCount || (validCount < packets.length && !skipDamaged)) {
      throw createError(STATUS.INVALID_PACKET, `packets[${validity.indexOf(false)}]`);
    }
    const model = source ? match : await loadModel(arena, match.name, DECODING);
    const decoder = arena.createObject("packet_decoder", [model.address]);
    const message = [arena.copyArray(addresses), arena.copyArray(sizes), packets.length];
    const size = checkStatus(library.vqs_packet_decoder_get_workspace_size(...message.slice(1)));
    const args = [...message, tag, arena.allocate(size), size];
    const status = Number(library.vqs_packet_decoder_load_message(decoder, ...args));
    const isTagAbsent = status === STATUS.INVALID_PACKET && tag !== ANY_TAG;
    checkStatus(status, isTagAbsent ? `no valid packet has the tag ${tag}` : "");
    return { samples: readAllSamples(decoder), sampleRate: model.sampleRate };
  });
}

class PacketDecoder {
  #arena;
  #model;
  #decoder;
  ended = false;

  constructor(arena, model) {
    this.#arena = arena;
    this.#model = model;
    this.#decoder = arena.createObject("packet_decoder", [model.address]);
    this.sampleRate = model.sampleRate;
  }

  push(packet) {
    this.#arena.throwIfReleased();
    packet = toBytes("packet", packet);
    const status = useArena((arena) =>
      library.vqs_packet_decoder_push(this.#decoder, arena.copyArray(packet), packet.length),
    );
    if (status === STATUS.INVALID_PACKET) throw createPacketError(packet, this.#model);
    checkStatus(status);
    return this.#readSamples();
  }

  flush() {
    this.#arena.throwIfReleased();
    checkStatus(library.vqs_packet_decoder_flush(this.#decoder));
    const samples = this.#readSamples();
    this.close();
    return samples;
  }

  close() {
    this.#arena.release();
  }

  #readSamples() {
    const samples = readAllSamples(this.#decoder);
    this.ended = Boolean(library.vqs_packet_decoder_has_ended(this.#decoder));
    return samples;
  }
}

export async function createPacketDecoder(options) {
  const { model = DEFAULT_MODEL_NAMES.wideband } = checkOptions(options, ["model"]);
  return createArenaOwner(
    async (arena) => new PacketDecoder(arena, await loadModel(arena, model, DECODING)),
  );
}
