// Reading audio files with the browser's decoders, and saving files.

import { PLAYBACK_RATE } from "../playback.js";

const WAV_HEADER_BYTES = 44;
/** A channel is inverted if its correlation coefficient with the first channel is below this. */
const ANTI_PHASE_CORRELATION = -0.5;
const DOWNLOAD_TIMEOUT_MS = 60000;

/** Return at most `maxSeconds` of the audio file `buffer` as mono samples at PLAYBACK_RATE. */
export async function readAudio(buffer, maxSeconds) {
  const audio = await new OfflineAudioContext(1, 1, PLAYBACK_RATE).decodeAudioData(buffer);
  const samples = new Float32Array(Math.min(audio.length, maxSeconds * PLAYBACK_RATE));
  for (let index = 0; index < audio.numberOfChannels; index++) {
    const channel = audio.getChannelData(index);
    const isInverted = index > 0 && isInAntiPhase(audio.getChannelData(0), channel, samples.length);
    const gain = (isInverted ? -1 : 1) / audio.numberOfChannels;
    for (let n = 0; n < samples.length; n++) samples[n] += gain * channel[n];
  }
  return { samples, isTruncated: samples.length < audio.length };
}

function isInAntiPhase(first, second, sampleCount) {
  let [product, firstEnergy, secondEnergy] = [0, 0, 0];
  for (let n = 0; n < sampleCount; n++) {
    product += first[n] * second[n];
    firstEnergy += first[n] ** 2;
    secondEnergy += second[n] ** 2;
  }
  return product < ANTI_PHASE_CORRELATION * Math.sqrt(firstEnergy * secondEnergy);
}

export function countWavBytes(sampleCount) {
  return WAV_HEADER_BYTES + 2 * sampleCount;
}

/** Return the bytes of a mono 16-bit WAV file. */
export function packWav(samples, sampleRate) {
  const bytes = new Uint8Array(countWavBytes(samples.length));
  const view = new DataView(bytes.buffer);
  const writeText = (offset, text) => bytes.set(new TextEncoder().encode(text), offset);
  writeText(0, "RIFF");
  view.setUint32(4, bytes.length - 8, true);
  writeText(8, "WAVEfmt ");
  view.setUint32(16, 16, true); // size of the format chunk
  view.setUint16(20, 1, true); // integer PCM
  view.setUint16(22, 1, true); // channel count
  view.setUint32(24, sampleRate, true);
  view.setUint32(28, 2 * sampleRate, true); // bytes per second
  view.setUint16(32, 2, true); // bytes per frame
  view.setUint16(34, 16, true); // bits per sample
  writeText(36, "data");
  view.setUint32(40, 2 * samples.length, true);
  samples.forEach((sample, n) => {
    const value = Math.min(Math.max(Math.round(32768 * sample), -32768), 32767);
    view.setInt16(WAV_HEADER_BYTES + 2 * n, value, true);
  });
  return bytes;
}

export function saveFile(bytes, fileName) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_TIMEOUT_MS);
}
