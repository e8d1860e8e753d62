// Validation of arguments. WebAssembly would silently convert a value of any type to a number.

import { MAX_BITRATE, MIN_BITRATE } from "./constants.js";

const MAX_INT32 = 2 ** 31 - 1;

function describeValue(value) {
  if (typeof value === "string") return JSON.stringify(value);
  return value instanceof Object ? (value.constructor?.name ?? "an object") : String(value);
}

export function checkNumber(name, value, min, max = Infinity, kind = "a number") {
  const range = max >= MAX_INT32 ? `of at least ${min}` : `from ${min} to ${max}`;
  const message = `${name} must be ${kind} ${range}, not ${describeValue(value)}`;
  if (typeof value !== "number") throw new TypeError(message);
  if (!(value >= min && value <= max) || (kind === "an integer" && !Number.isInteger(value))) {
    throw new RangeError(message);
  }
}

export function checkInteger(name, value, min, max = MAX_INT32) {
  checkNumber(name, value, min, max, "an integer");
}

function checkBoolean(name, value) {
  if (typeof value !== "boolean") {
    throw new TypeError(`${name} must be true or false, not ${describeValue(value)}`);
  }
}

/** Return the ArrayBuffer, or the view of one, `value` as a Uint8Array without copying it. */
export function toBytes(name, value) {
  if (ArrayBuffer.isView(value))
    return new Uint8Array(value.buffer, value.byteOffset, value.byteLength);
  if (value?.[Symbol.toStringTag] === "ArrayBuffer") return new Uint8Array(value);
  throw new TypeError(
    `${name} must be a Uint8Array or an ArrayBuffer, not ${describeValue(value)}`,
  );
}

/** Return mono `samples` as a Float32Array with a full scale of 1. */
export function toSamples(samples) {
  const converted = convertSamples(samples);
  for (let index = 0; index < converted.length; index++) {
    if (!Number.isFinite(converted[index])) {
      throw new RangeError(`samples[${index}] must be finite, not ${converted[index]}`);
    }
  }
  return converted;
}

function convertSamples(samples) {
  const type = samples?.[Symbol.toStringTag];
  if (type === "Float32Array") return samples;
  if (type === "Int16Array") return new Float32Array(samples).map((sample) => sample / 32768);
  const isNumberArray = Array.isArray(samples) && samples.every((each) => typeof each === "number");
  if (type === "Float64Array" || isNumberArray) return new Float32Array(samples);
  throw new TypeError(
    "samples must be one channel, as a Float32Array, a Float64Array, an Int16Array or an array " +
      `of numbers, not ${describeValue(samples)}`,
  );
}

export function checkSampleRate(name, value) {
  checkInteger(name, value, 4000, 768000);
}

const OPTION_CHECKS = {
  bitErrorRate: (name, value) => checkNumber(name, value, 0, 0.05),
  bitrate: (name, value) => checkInteger(name, value, MIN_BITRATE, MAX_BITRATE),
  denoise: checkBoolean,
  end: (name, value) => checkNumber(name, value, 0),
  frameMs: (name, value) => checkInteger(name, value, 1),
  loss: (name, value) => checkNumber(name, value, 0, 0.7),
  maxBytes: (name, value) => checkInteger(name, value, 1),
  maxPackets: (name, value) => checkInteger(name, value, 1),
  model: (name, value) => typeof value === "string" || value instanceof URL || toBytes(name, value),
  packetBytes: (name, value) => checkInteger(name, value, 1, 65535),
  packetMs: (name, value) => checkInteger(name, value, 1),
  quality: (name, value) => checkNumber(name, value, 1, 10),
  sampleRate: (name, value) => checkInteger(name, value, 4000, 192000),
  segmentMs: (name, value) => checkInteger(name, value, 1),
  skipDamaged: checkBoolean,
  start: (name, value) => checkNumber(name, value, 0),
  tag: (name, value) => checkInteger(name, value, 0, 65535),
  variableSize: checkBoolean,
};

/** Return the `options` that are not null or undefined, or throw if one is not among `names`. */
export function checkOptions(options, names) {
  if (typeof (options ??= {}) !== "object") {
    throw new TypeError(`options must be an object, not ${describeValue(options)}`);
  }
  const entries = Object.entries(options).filter(
    ([, value]) => value !== undefined && value !== null,
  );
  for (const [name, value] of entries) {
    if (!names.includes(name)) {
      throw new TypeError(`${name} is not an option here: the options are ${names.join(", ")}`);
    }
    OPTION_CHECKS[name](name, value);
  }
  return Object.fromEntries(entries);
}

/** Return the numeric `options` as the context of an error message. */
export function describeOptions(options) {
  const entries = Object.entries(options).filter(([, value]) => typeof value === "number");
  return entries.map(([name, value]) => `${name}: ${value}`).join(", ");
}
