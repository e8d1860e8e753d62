// Calls to vqspeech.js in a worker. A page has one worker, and thus one copy of each model.

const pendingRequests = new Map();
let worker = null;
let lastId = 0;

/** Start the worker unless it is running, so that it loads while the caller fetches its input. */
export function startWorker() {
  if (worker) return;
  worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data: { requestId, result, error } }) => {
    const { resolve, reject } = pendingRequests.get(requestId);
    pendingRequests.delete(requestId);
    if (error) reject(Object.assign(new Error(error.message), error));
    else resolve(result);
  };
  worker.onerror = (event) => {
    const error = new Error(
      `the codec's worker failed: ${event.message ?? "cannot load worker.js"}`,
    );
    for (const { reject } of pendingRequests.values()) reject(error);
    pendingRequests.clear();
    worker.terminate();
    worker = null;
  };
}

function sendRequest(operation, ...args) {
  return new Promise((resolve, reject) => {
    startWorker();
    const requestId = ++lastId;
    worker.postMessage({ requestId, operation, args });
    pendingRequests.set(requestId, { resolve, reject });
  });
}

/** Return the result of the function `name` of vqspeech.js. */
export function callInWorker(name, ...args) {
  return sendRequest("callFunction", name, args);
}

/**
 * Call the factory function `name` of vqspeech.js, and keep its result in the worker.
 * The returned proxy has that object's public fields, `call(method, ...args)` and `close()`.
 */
export async function createInWorker(name, ...args) {
  const handle = ++lastId;
  return {
    ...(await sendRequest("createObject", handle, name, args)),
    call: (method, ...methodArgs) => sendRequest("callMethod", handle, method, methodArgs),
    close: () => sendRequest("closeObject", handle),
  };
}
