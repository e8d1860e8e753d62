// Posts the microphone's samples to recorder.js.

const CHUNK_SAMPLES = 2048;

class RecorderProcessor extends AudioWorkletProcessor {
  #chunk = new Float32Array(CHUNK_SAMPLES);
  #sampleCount = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#chunk[this.#sampleCount++] = sample;
      if (this.#sampleCount === CHUNK_SAMPLES) {
        this.port.postMessage(this.#chunk);
        this.#sampleCount = 0;
      }
    }
    return true;
  }
}

registerProcessor("recorder", RecorderProcessor);
