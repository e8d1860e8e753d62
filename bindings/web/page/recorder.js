// Lossless recording from the microphone. MediaRecorder would compress it with another codec.

import { concatenateArrays } from "../resampling.js";

const ERROR_MESSAGES = {
  NotAllowedError: "The browser denied access to the microphone. Allow it, or choose a file.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

async function openMicrophone() {
  if (!navigator.mediaDevices) {
    throw new Error("Recording needs a page that is served over HTTPS or from localhost.");
  }
  try {
    // The codec has its own denoiser, and the original should sound as it was spoken.
    const audio = { channelCount: 1, echoCancellation: false, noiseSuppression: false };
    return await navigator.mediaDevices.getUserMedia({ audio });
  } catch (error) {
    throw new Error(ERROR_MESSAGES[error.name] ?? `The microphone failed: ${error.message}`);
  }
}

/**
 * Start to record, and return a function that stops and returns `{ samples, sampleRate }`.
 * `onProgress(seconds, peakDb)` is called for each chunk, with the duration so far.
 */
export async function startRecording(onProgress) {
  const stream = await openMicrophone();
  // Some browsers connect a microphone only to a context that has the device's own rate.
  const context = new AudioContext();
  const chunks = [];
  const closeMicrophone = () => {
    for (const track of stream.getTracks()) track.stop();
    context.close();
  };
  try {
    await context.audioWorklet.addModule(new URL("recorder-worklet.js", import.meta.url));
    const options = { channelCount: 1, channelCountMode: "explicit" };
    const recorder = new AudioWorkletNode(context, "recorder", options);
    recorder.port.onmessage = ({ data: chunk }) => {
      const seconds = (chunks.push(chunk) * chunk.length) / context.sampleRate;
      const peak = chunk.reduce((maximum, sample) => Math.max(maximum, Math.abs(sample)), 1e-6);
      onProgress(seconds, 20 * Math.log10(peak));
    };
    context.createMediaStreamSource(stream).connect(recorder).connect(context.destination);
    context.resume();
    return () => {
      recorder.port.onmessage = null;
      closeMicrophone();
      return { samples: concatenateArrays(Float32Array, chunks), sampleRate: context.sampleRate };
    };
  } catch (error) {
    closeMicrophone();
    throw error;
  }
}
