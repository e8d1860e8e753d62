// The C library as a WebAssembly module, and the memory that calls to it need.

import { STATUS } from "./constants.js";

/** The functions of vqspeech.h, once `loadLibrary` has resolved. */
export let library = null;
let libraryPromise = null;

export class VqsError extends Error {
  name = "VqsError";

  /** `code` is a key of STATUS. */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** Return the contents of `location`: a URL, or in Node also a path. */
export async function readResource(location) {
  if (globalThis.process?.versions?.node && !/^(https?|blob|data):/.test(location)) {
    const { readFile } = await import("node:fs/promises");
    return readFile(/^file:/.test(location) ? new URL(location) : location);
  }
  const response = await fetch(location).catch((cause) => {
    throw new Error(`cannot load ${location}: ${cause.message}`, { cause });
  });
  if (!response.ok) throw new Error(`cannot load ${location}: HTTP status ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

async function instantiateLibrary() {
  // Streaming compilation would require the server to know the media type of .wasm files.
  const bytes = await readResource(new URL("vqspeech.wasm", import.meta.url).href);
  library = (await WebAssembly.instantiate(bytes)).instance.exports;
  library._initialize();
}

export function loadLibrary() {
  return (libraryPromise ??= instantiateLibrary().catch((error) => {
    libraryPromise = null;
    throw error;
  }));
}

/** Return a view of the module's memory. Any allocation may invalidate it. */
export function getView(ArrayType, address, length) {
  return new ArrayType(library.memory.buffer, address >>> 0, length);
}

export function readString(address, size = getView(Uint8Array, address).indexOf(0)) {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(getView(Uint8Array, address, size));
}

export function createError(status, context) {
  const code = Object.keys(STATUS).find((name) => STATUS[name] === status);
  const message = readString(library.vqs_strerror(status));
  return new VqsError(code, context ? `${message} (${context})` : message);
}

/** Return the result of a C function as a number, or throw if it is an error code. */
export function checkStatus(result, context) {
  if (result < 0) throw createError(Number(result), context);
  return Number(result);
}

/** The layout of a struct of vqspeech.h. `fields` maps each name to Int32Array or Float64Array. */
export class StructLayout {
  #fields = [];
  size = 0;

  constructor(fields) {
    const alignSize = (alignment) => (this.size = Math.ceil(this.size / alignment) * alignment);
    for (const [name, ArrayType] of Object.entries(fields)) {
      this.#fields.push({ name, ArrayType, offset: alignSize(ArrayType.BYTES_PER_ELEMENT) });
      this.size += ArrayType.BYTES_PER_ELEMENT;
    }
    alignSize(Math.max(...Object.values(fields).map((each) => each.BYTES_PER_ELEMENT)));
  }

  read(address) {
    const readField = ({ name, ArrayType, offset }) => [
      name,
      getView(ArrayType, address + offset, 1)[0],
    ];
    return Object.fromEntries(this.#fields.map(readField));
  }

  /** Store `values` at `address`, with 0 for those that are missing, and return `address`. */
  write(address, values) {
    for (const { name, ArrayType, offset } of this.#fields) {
      getView(ArrayType, address + offset, 1)[0] = values[name] ?? 0;
    }
    return address;
  }
}

/** Allocations and C objects that are released together. */
export class Arena {
  #releaseFunctions = [];
  isReleased = false;

  allocate(byteCount) {
    const address = byteCount < 2 ** 31 ? library.malloc(Math.max(byteCount, 1)) >>> 0 : 0;
    if (!address) throw createError(STATUS.OUT_OF_MEMORY, `${byteCount} bytes`);
    this.#releaseFunctions.push(() => library.free(address));
    return address;
  }

  /** Return the address of a copy of the typed array `array`. */
  copyArray(array) {
    const address = this.allocate(array.byteLength);
    getView(Uint8Array, address).set(
      new Uint8Array(array.buffer, array.byteOffset, array.byteLength),
    );
    return address;
  }

  createStruct(layout, values) {
    return layout.write(this.allocate(layout.size), values);
  }

  /** Return the result of `vqs_<type>_create`. `context` is added to the message of an error. */
  createObject(type, args, context, constructorName = `vqs_${type}_create`) {
    const errorAddress = this.allocate(Int32Array.BYTES_PER_ELEMENT);
    const address = library[constructorName](...args, errorAddress);
    checkStatus(getView(Int32Array, errorAddress, 1)[0], context);
    this.#releaseFunctions.push(() => library[`vqs_${type}_destroy`](address));
    return address;
  }

  release() {
    this.isReleased = true;
    while (this.#releaseFunctions.length) this.#releaseFunctions.pop()();
  }

  throwIfReleased() {
    if (this.isReleased) throw createError(STATUS.INVALID_STATE, "the object is closed");
  }
}

/** Return `compute(arena)`, for an arena that is released afterwards. */
export function useArena(compute) {
  const arena = new Arena();
  try {
    return compute(arena);
  } finally {
    arena.release();
  }
}

const unreachableOwners = new FinalizationRegistry((arena) => arena.release());

/** Return the result of `create(arena)`, which owns `arena` until it is closed or collected. */
export async function createArenaOwner(create) {
  await loadLibrary();
  const arena = new Arena();
  try {
    const owner = await create(arena);
    unreachableOwners.register(owner, arena);
    return owner;
  } catch (error) {
    arena.release();
    throw error;
  }
}

/** Return the result of `compute(arena)`, for an arena that is released when that settles. */
export async function useArenaAsync(compute) {
  await loadLibrary();
  const arena = new Arena();
  try {
    return await compute(arena);
  } finally {
    arena.release();
  }
}
