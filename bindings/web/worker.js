// The worker that runs the codec for worker-client.js, so that a page stays responsive.

import { loadLibrary } from "./library.js";
import * as vqspeech from "./vqspeech.js";

// If this fails, the first request tries again and reports the error.
loadLibrary().catch(() => {});

/** The decoders and encoders that the client holds, by handle. */
const objects = new Map();

const operations = {
  callFunction: (name, args) => vqspeech[name](...args),

  /** Store the result of the factory function `name`, and return its public fields. */
  async createObject(handle, name, args) {
    const object = await vqspeech[name](...args);
    objects.set(handle, object);
    return { ...object };
  },

  callMethod: (handle, name, args) => objects.get(handle)[name](...args),

  closeObject(handle) {
    objects.get(handle)?.close();
    objects.delete(handle);
  },
};

self.onmessage = async ({ data: { requestId, operation, args } }) => {
  try {
    self.postMessage({ requestId, result: await operations[operation](...args) });
  } catch ({ name, message, code }) {
    // Structured cloning would drop the `code` of an Error.
    self.postMessage({ requestId, error: { name, message, code } });
  }
};
