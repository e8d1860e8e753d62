// Runs the calls of node_host.py on the module whose URL is the argument: one line of JSON each.

import { createInterface } from "node:readline";

const vqspeech = await import(process.argv[2]);

function decodeArray(key, value) {
  if (!value?.arrayType) return value;
  return new globalThis[value.arrayType](new Uint8Array(Buffer.from(value.data, "base64")).buffer);
}

function encodeArray(key, value) {
  if (!ArrayBuffer.isView(value)) return value;
  const data = Buffer.from(value.buffer, value.byteOffset, value.byteLength).toString("base64");
  return { arrayType: value.constructor.name, data };
}

/** Call the method `name`. Any other property is returned, after it is set to the argument. */
function accessMember(object, name, ...args) {
  if (typeof object[name] === "function") return object[name](...args);
  if (args.length) object[name] = args[0];
  return object[name];
}

for await (const line of createInterface({ input: process.stdin })) {
  const [name, args, methodCalls] = JSON.parse(line, decodeArray);
  try {
    const object = await vqspeech[name](...args);
    const result = methodCalls?.map((call) => accessMember(object, ...call)) ?? object;
    console.log(JSON.stringify({ result }, encodeArray));
  } catch (error) {
    console.log(JSON.stringify({ error: [error.code ?? error.name, error.message] }));
  }
}
