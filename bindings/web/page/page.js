// The inputs of index.html: the microphone, the sample, and chosen or dropped files.

import { PLAYBACK_RATE, formatTime } from "../playback.js";
import "../vqs-player.js";
import { callInWorker } from "../worker-client.js";
import { readAudio } from "./audio-files.js";
import { hideComparison, preloadEncoder, showComparison } from "./comparison.js";
import { elements, formatInteger, showError, showStatus } from "./elements.js";
import { startRecording } from "./recorder.js";

/** The comparison holds both signals in memory, and encodes again at each change of a setting. */
const MAX_MINUTES = 10;
const VQS_MAGIC = [0xd6, 0x53];

/** The latest input. An earlier one that is still being read is discarded when it completes. */
let currentInput = null;
let customModelUrl = null;
let stopRecording = null;

function startInput(input) {
  currentInput = input;
  stopRecording?.();
  setRecording(null);
  showStatus("");
  hideComparison();
  elements.listening.hidden = true;
  URL.revokeObjectURL(elements.player.src);
  elements.player.removeAttribute("src");
}

async function openFiles(files) {
  const isModel = (file) => /\.vq[bm]$/i.test(file.name);
  const [model, recording] = [files.find(isModel), files.find((file) => !isModel(file))];
  if (model) {
    URL.revokeObjectURL(customModelUrl);
    customModelUrl = URL.createObjectURL(model);
    if (!elements.listening.hidden && !recording) await openFile(currentInput);
    else showStatus(`${model.name} will decode the .vqs files that need it.`);
  }
  if (recording) await openFile(recording);
}

async function openFile(file) {
  startInput(file);
  showStatus(`Reading ${file.name}…`);
  try {
    const buffer = await file.arrayBuffer();
    const header = new Uint8Array(buffer.slice(0, VQS_MAGIC.length));
    const isVqs = /\.vqs$/i.test(file.name) || VQS_MAGIC.every((byte, n) => header[n] === byte);
    const audio = isVqs ? null : await readAudio(buffer, 60 * MAX_MINUTES);
    if (file !== currentInput) return;
    showStatus(
      audio?.isTruncated ? `This page encodes only the first ${MAX_MINUTES} minutes.` : "",
    );
    if (audio) showComparison(file.name, audio.samples, `${formatInteger(file.size)} bytes`);
    else showPlayer(file);
  } catch {
    if (file !== currentInput) return;
    showError(`This browser cannot read ${file.name} as audio. Try a WAV, MP3, FLAC or .vqs file.`);
  }
}

function showPlayer(file) {
  const { player, fileName, fileSummary, listening } = elements;
  fileName.textContent = file.name;
  fileSummary.textContent = `${formatInteger(file.size)} bytes`;
  listening.hidden = false;
  player.removeAttribute("model");
  player.src = URL.createObjectURL(file);
  player.onloadedmetadata = () => {
    const bitrate = (8 * file.size) / player.duration;
    if (Number.isFinite(bitrate)) fileSummary.append(`, ${formatInteger(bitrate)} bit/s`);
  };
  const startPlayer = () =>
    player.play().catch((error) => {
      if (!["WRONG_MODEL", "EXPORT_NEEDED"].includes(error.code)) return;
      if (customModelUrl && !player.model) {
        player.model = customModelUrl;
        startPlayer();
      } else {
        showStatus(
          "Drop this file's model here: a derived .vqb, or a .vqm from “vqspeech export”.",
        );
      }
    });
  startPlayer();
}

async function openSample() {
  const input = {};
  startInput(input);
  try {
    const response = await fetch(new URL("sample.wav", import.meta.url));
    if (!response.ok) throw new Error(`HTTP status ${response.status}`);
    const file = new File([await response.blob()], "sample.wav");
    if (input === currentInput) await openFile(file);
  } catch (error) {
    showError(`Cannot load the sample: ${error.message}`);
  }
}

async function beginRecording() {
  const input = {};
  startInput(input);
  preloadEncoder();
  showStatus("Waiting for the microphone…");
  try {
    const stop = await startRecording((seconds, peakDb) => {
      elements.recordedTime.textContent = formatTime(seconds);
      elements.level.value = peakDb;
      if (seconds >= 60 * MAX_MINUTES) finishRecording();
    });
    if (input !== currentInput) return stop();
    showStatus("");
    setRecording(stop);
  } catch (error) {
    if (input === currentInput) showError(error.message);
  }
}

async function finishRecording() {
  const [input, recording] = [currentInput, stopRecording()];
  setRecording(null);
  try {
    if (!recording.samples.length) throw new Error("the microphone gave no samples");
    const samples = await callInWorker(
      "resample",
      recording.samples,
      recording.sampleRate,
      PLAYBACK_RATE,
    );
    if (input === currentInput) showComparison("recording", samples, "microphone");
  } catch (error) {
    showError(`Cannot encode the recording: ${error.message}`);
  }
}

/** Show the state of the recorder. `stop` is the function that ends a recording, or null. */
function setRecording(stop) {
  stopRecording = stop;
  elements.record.classList.toggle("active", Boolean(stop));
  elements.record.querySelector("span").textContent = stop ? "Stop" : "Record";
  elements.recordedTime.textContent = formatTime(0);
  elements.recording.hidden = !stop;
  elements.hint.hidden = Boolean(stop);
}

elements.record.onclick = () => (stopRecording ? finishRecording() : beginRecording());
elements.sample.onclick = openSample;
elements.choose.onclick = () => elements.file.click();
elements.file.onchange = () => {
  openFiles([...elements.file.files]);
  // Otherwise, choosing the same file again would not be a change.
  elements.file.value = "";
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  openFiles([...event.dataTransfer.files]);
};

for (const button of elements.input.querySelectorAll("button")) button.disabled = false;
document.body.classList.add("started");
showStatus("");
