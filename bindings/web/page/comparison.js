// The section that encodes a recording at the chosen bit rate, and shows and saves the result.

import { DEFAULT_PACKET_BYTES, KEEP_NOISE_BITRATE } from "../constants.js";
import { PLAYBACK_RATE } from "../playback.js";
import { concatenateArrays } from "../resampling.js";
import { callInWorker, createInWorker } from "../worker-client.js";
import { countWavBytes, packWav, saveFile } from "./audio-files.js";
import { elements, formatInteger, showError } from "./elements.js";
import { drawSpectrogram } from "./spectrogram.js";
import { pausePlayback, setDecodedSamples, setOriginalSamples } from "./transport.js";

/** The codec's default packet size, which fits in a LoRa frame with a mesh protocol's headers. */
const LORA_PACKET_BYTES = DEFAULT_PACKET_BYTES;
const MAX_DRAWN_PACKETS = 300;
const WAV_RATE = 16000;
/** The work between two updates of the progress bar, or two chances to cancel. */
const CHUNK_SAMPLES = 4 * PLAYBACK_RATE;

let source = null;
let result = null;
let hasChosenDenoising = false;
let abortController = new AbortController();

/** Show the recording `name`, whose `samples` are at PLAYBACK_RATE, and encode it. */
export function showComparison(name, samples, description) {
  const seconds = samples.length / PLAYBACK_RATE;
  const peakDb = drawSpectrogram(elements.original.querySelector("canvas"), samples);
  source = { name, samples, seconds, peakDb };
  elements.decoded.querySelector("canvas").width = 0;
  elements.sourceName.textContent = name;
  elements.sourceSummary.textContent = `${seconds.toFixed(1)} s`;
  elements.original.querySelector("small").textContent = description;
  for (const figure of elements.result.querySelectorAll("b")) figure.textContent = "–";
  elements.actualBitrate.textContent = "";
  elements.packets.replaceChildren();
  elements.comparison.hidden = false;
  setOriginalSamples(samples);
  updateResult();
}

/** Download and prepare the model now. If that fails, the next encoding reports the error. */
export function preloadEncoder() {
  createInWorker("createFileEncoder", PLAYBACK_RATE).then(
    (encoder) => encoder.close(),
    () => {},
  );
}

export function hideComparison() {
  abortController.abort();
  pausePlayback();
  elements.comparison.hidden = true;
}

async function updateResult() {
  abortController.abort();
  const { signal } = (abortController = new AbortController());
  const bitrate = Number(elements.bitrates.querySelector(":checked").value);
  // Until it is clicked, the checkbox shows the encoder's default for the bit rate.
  if (!hasChosenDenoising) elements.denoise.checked = bitrate < KEEP_NOISE_BITRATE;
  setResult(null);
  showProgress("Loading the codec…");
  try {
    const bytes = await encodeSource({ bitrate, denoise: elements.denoise.checked }, signal);
    const samples = await decodeBytes(bytes, signal);
    signal.throwIfAborted();
    drawSpectrogram(elements.decoded.querySelector("canvas"), samples, source.peakDb);
    setDecodedSamples(samples);
    setResult({ bytes, bitrate });
    renderFigures();
    elements.error.textContent = "";
  } catch (error) {
    if (signal.aborted) return;
    showError(`Cannot encode ${source.name}: ${error.message}`);
  }
  elements.progress.hidden = true;
}

async function encodeSource(options, signal) {
  const { samples } = source;
  const encoder = await createInWorker("createFileEncoder", PLAYBACK_RATE, options);
  try {
    const records = [];
    for (let start = 0; start < samples.length; start += CHUNK_SAMPLES) {
      signal.throwIfAborted();
      showProgress("Encoding…", start / samples.length / 2);
      records.push(...(await encoder.call("push", samples.slice(start, start + CHUNK_SAMPLES))));
    }
    records.push(...(await encoder.call("flush")));
    return new Uint8Array(await new Blob(records).arrayBuffer());
  } finally {
    encoder.close();
  }
}

async function decodeBytes(bytes, signal) {
  const decoder = await createInWorker("openFile", bytes, { sampleRate: PLAYBACK_RATE });
  try {
    const chunks = [];
    for (let start = 0; start < decoder.sampleCount; start += CHUNK_SAMPLES) {
      signal.throwIfAborted();
      showProgress("Decoding…", (1 + start / decoder.sampleCount) / 2);
      chunks.push(await decoder.call("read", start, CHUNK_SAMPLES));
    }
    return concatenateArrays(Float32Array, chunks);
  } finally {
    decoder.close();
  }
}

/** Show `text` over the decoded track. Without `fraction`, the bar is indeterminate. */
function showProgress(text, fraction) {
  const [label, bar] = elements.progress.children;
  label.textContent = text;
  if (fraction === undefined) bar.removeAttribute("value");
  else bar.value = fraction;
  elements.progress.hidden = false;
}

function setResult(value) {
  result = value;
  elements.result.setAttribute("aria-busy", !result);
  elements.saveVqs.disabled = elements.saveWav.disabled = !result;
}

function renderFigures() {
  const byteCount = result.bytes.length;
  const packetCount = Math.ceil(byteCount / LORA_PACKET_BYTES);
  elements.decoded.querySelector("small").textContent = `${formatInteger(byteCount)} bytes`;
  elements.byteCount.textContent = formatInteger(byteCount);
  const bitrate = (8 * byteCount) / source.seconds;
  const ratio = countWavBytes(source.seconds * WAV_RATE) / byteCount;
  elements.actualBitrate.textContent = `${formatInteger(bitrate)} bit/s, headers included`;
  elements.packetCount.textContent = formatInteger(packetCount);
  elements.packetUnit.textContent = packetCount === 1 ? "LoRa packet" : "LoRa packets";
  elements.ratio.textContent = `${formatInteger(ratio)}×`;

  const boxes = Array.from({ length: packetCount <= MAX_DRAWN_PACKETS ? packetCount : 0 }, () =>
    document.createElement("i"),
  );
  const lastFraction = byteCount / LORA_PACKET_BYTES - (packetCount - 1);
  boxes.at(-1)?.style.setProperty("--fill", `${100 * lastFraction}%`);
  elements.packets.style.setProperty("--packet-width", packetCount <= 40 ? "56px" : "12px");
  elements.packets.replaceChildren(...boxes);
}

function getOutputName(extension) {
  return `${source.name.replace(/\.[^.]*$/, "")}-${result.bitrate}.${extension}`;
}

elements.bitrates.onchange = updateResult;
elements.denoise.onchange = () => {
  hasChosenDenoising = true;
  updateResult();
};
elements.saveVqs.onclick = () => saveFile(result.bytes, getOutputName("vqs"));
elements.saveWav.onclick = async () => {
  const fileName = getOutputName("wav");
  const { samples, sampleRate } = await callInWorker("decode", result.bytes);
  saveFile(packWav(samples, sampleRate), fileName);
};
