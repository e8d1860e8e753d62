// Loading of models: the bundled ones from beside this file, and a user's own.

import { toBytes } from "./arguments.js";
import { BUNDLED_MODELS, STATUS } from "./constants.js";
import {
  Arena,
  StructLayout,
  checkStatus,
  createError,
  getView,
  library,
  readResource,
  readString,
  useArena,
} from "./library.js";

/** The capabilities of vqspeech.h. */
export const DECODING = 1;
export const ENCODING = 2;

const IDENTITY_BYTES = 16;
const CODEBOOK_MAGIC = [0x89, 0x56, 0x51, 0x42];
/** The fields of VqsModelInfo that follow its identity. */
const MODEL_UNITS = new StructLayout({ sampleRate: Int32Array, blockSamples: Int32Array });

/** Promises of the bytes of each location, and of the models that have been made from them. */
const downloads = new Map();
const cachedModels = new Map();

function downloadModel(location) {
  if (!downloads.has(location)) {
    downloads.set(location, readResource(location));
    downloads.get(location).catch(() => downloads.delete(location));
  }
  return downloads.get(location);
}

function getBundledLocation(name) {
  return String(new URL(`${name}.vqm`, import.meta.url));
}

/** Return the address of the model that the .vqb file `delta` makes of its bundled base. */
async function createDerivedModel(arena, delta, capabilities, context) {
  const prefix = useArena((scratch) =>
    checkStatus(library.vqs_delta_get_base(scratch.copyArray(delta), delta.length), context),
  );
  const name = library.vqs_get_bundled_model_name(prefix);
  if (!name) throw createError(STATUS.WRONG_BASE, "this release does not bundle its base");
  const base = await downloadModel(getBundledLocation(readString(name)));
  return useArena((scratch) => {
    const args = [base, delta].flatMap((bytes) => [scratch.copyArray(bytes), bytes.length]);
    return arena.createObject(
      "model",
      [...args, capabilities],
      context,
      "vqs_model_create_derived",
    );
  });
}

/** `bytes` is a .vqm file, or a .vqb file that is derived from a bundled codebook. */
async function createModel(arena, bytes, capabilities, context) {
  const address = CODEBOOK_MAGIC.every((byte, index) => bytes[index] === byte)
    ? await createDerivedModel(arena, bytes, capabilities, context)
    : useArena((scratch) =>
        arena.createObject(
          "model",
          [scratch.copyArray(bytes), bytes.length, capabilities],
          context,
        ),
      );
  const infoAddress = library.vqs_model_get_info(address);
  const identityBytes = [...getView(Uint8Array, infoAddress, IDENTITY_BYTES)];
  const identity = identityBytes.map((byte) => byte.toString(16).padStart(2, "0")).join("");
  return { address, identity, ...MODEL_UNITS.read(infoAddress + IDENTITY_BYTES) };
}

/**
 * Return `{ address, identity, sampleRate, blockSamples }` for the `model` option `source`.
 * A model from bytes is released with `arena`. A bundled one, or one from a URL, stays loaded.
 */
export async function loadModel(arena, source, capability) {
  if (typeof source !== "string" && !(source instanceof URL)) {
    return createModel(arena, toBytes("model", source), capability);
  }
  const isBundled = BUNDLED_MODELS.some(({ name }) => name === source);
  const location = isBundled ? getBundledLocation(source) : String(source);
  const bytes = await downloadModel(location);
  if (!(cachedModels.get(location)?.capabilities & capability)) {
    // A model that encodes has the decoder's tables anyway, so it serves later decoders too.
    const capabilities = capability | DECODING;
    const promise = createModel(new Arena(), bytes, capabilities, location);
    cachedModels.set(location, { capabilities, promise });
    promise.catch(() => [downloads, cachedModels].forEach((cache) => cache.delete(location)));
  }
  return cachedModels.get(location).promise;
}

/** Return the address of a VqsModelInfo for a loaded model or an entry of BUNDLED_MODELS. */
export function createModelInfo(arena, model) {
  const address = arena.allocate(IDENTITY_BYTES + MODEL_UNITS.size);
  getView(Uint8Array, address).set(
    model.identity.match(/../g).map((digits) => parseInt(digits, 16)),
  );
  MODEL_UNITS.write(address + IDENTITY_BYTES, model);
  return address;
}
