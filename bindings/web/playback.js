// Gapless Web Audio playback of samples that are requested shortly before they are due.

/** The rate of all played samples. A browser would resample each chunk separately, with clicks. */
export const PLAYBACK_RATE = 48000;

const CHUNK_SAMPLES = PLAYBACK_RATE / 2;
const MAX_QUEUED_CHUNKS = 8;
const START_DELAY_SECONDS = 0.03;
const FADE_TIME_CONSTANT_SECONDS = 0.004;
const FADE_SECONDS = 10 * FADE_TIME_CONSTANT_SECONDS;
const IDLE_TIMEOUT_MS = 5000;

let context = null;
let activeQueueCount = 0;
let idleTimer;

/** Start the page's audio output. Browsers allow that only in response to the user's input. */
export function resumeAudioOutput() {
  context ??= new AudioContext({ sampleRate: PLAYBACK_RATE });
  // On iOS, the silent switch mutes Web Audio unless the session has this type.
  if (navigator.audioSession?.type === "auto") navigator.audioSession.type = "playback";
  restartIdleTimer();
  return context.resume();
}

/** Release the audio device once nothing has played for IDLE_TIMEOUT_MS. */
function restartIdleTimer() {
  clearTimeout(idleTimer);
  idleTimer = setTimeout(() => activeQueueCount || context.suspend(), IDLE_TIMEOUT_MS);
}

/** The chunks that are scheduled between one start of playback and the next pause or seek. */
class ChunkQueue {
  #chunks = [];
  #gain = new GainNode(context, { gain: 0 });
  #endFrame = 0;
  isStopped = false;

  /** `position` is the index in the recording of the first sample to play. */
  constructor(position) {
    this.endPosition = position;
    this.#gain.connect(context.destination);
    activeQueueCount++;
  }

  /** The index in the recording of the sample that is playing. */
  get position() {
    const frame = Math.floor(context.currentTime * PLAYBACK_RATE);
    const chunk = this.#chunks.find((each) => each.endFrame > frame);
    return chunk ? chunk.position + Math.max(frame - chunk.startFrame, 0) : this.endPosition;
  }

  append(samples) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: PLAYBACK_RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    const earliestFrame = Math.ceil((context.currentTime + START_DELAY_SECONDS) * PLAYBACK_RATE);
    const startFrame = Math.max(this.#endFrame, earliestFrame);
    source.connect(this.#gain);
    source.start(startFrame / PLAYBACK_RATE);
    if (!this.#endFrame) {
      this.#gain.gain.setTargetAtTime(1, startFrame / PLAYBACK_RATE, FADE_TIME_CONSTANT_SECONDS);
    }
    this.#endFrame = startFrame + samples.length;
    const ended = new Promise((resolve) => (source.onended = resolve));
    const position = this.endPosition;
    this.#chunks.push({ source, ended, position, startFrame, endFrame: this.#endFrame });
    this.endPosition += samples.length;
  }

  /** Wait for chunks to end. A timer would not do, since background tabs delay timers. */
  async waitUntilLength(maxChunkCount) {
    while (this.#chunks.length > maxChunkCount) {
      await this.#chunks[0].ended;
      this.#chunks.shift();
    }
  }

  stop() {
    this.isStopped = true;
    this.#gain.gain.cancelScheduledValues(context.currentTime);
    this.#gain.gain.setTargetAtTime(0, context.currentTime, FADE_TIME_CONSTANT_SECONDS);
    for (const { source } of this.#chunks) source.stop(context.currentTime + FADE_SECONDS);
    activeQueueCount--;
    restartIdleTimer();
  }
}

/** Plays one recording, and dispatches the events play, pause, ended and error. */
export class Playback extends EventTarget {
  #sampleCount;
  #readSamples;
  #queue = null;
  #pausedPosition = 0;

  /** `readSamples(start, count)` gives a Float32Array at PLAYBACK_RATE, or a promise of one. */
  constructor(sampleCount, readSamples) {
    super();
    this.#sampleCount = sampleCount;
    this.#readSamples = readSamples;
  }

  get duration() {
    return this.#sampleCount / PLAYBACK_RATE;
  }

  get paused() {
    return !this.#queue;
  }

  get currentTime() {
    return (this.#queue?.position ?? this.#pausedPosition) / PLAYBACK_RATE;
  }

  set currentTime(seconds) {
    const position = Math.min(Math.max(Math.round(seconds * PLAYBACK_RATE), 0), this.#sampleCount);
    this.#pausedPosition = position;
    if (this.#queue) {
      this.#queue.stop();
      this.#playFrom(position);
    }
  }

  play() {
    if (this.#queue) return;
    this.#playFrom(this.#pausedPosition < this.#sampleCount ? this.#pausedPosition : 0);
    this.dispatchEvent(new Event("play"));
  }

  pause() {
    if (!this.#queue) return;
    this.#pausedPosition = this.#queue.position;
    this.#queue.stop();
    this.#queue = null;
    this.dispatchEvent(new Event("pause"));
  }

  async #playFrom(position) {
    const resumed = resumeAudioOutput();
    const queue = (this.#queue = new ChunkQueue(position));
    let finalEvent = new Event("ended");
    try {
      await resumed;
      await this.#fillQueue(queue);
    } catch (error) {
      finalEvent = new ErrorEvent("error", { error, message: error.message });
    }
    if (queue.isStopped) return;
    this.pause();
    this.dispatchEvent(finalEvent);
  }

  async #fillQueue(queue) {
    while (!queue.isStopped && queue.endPosition < this.#sampleCount) {
      const samples = await this.#readSamples(queue.endPosition, CHUNK_SAMPLES);
      if (queue.isStopped || !samples.length) break;
      queue.append(samples);
      await queue.waitUntilLength(MAX_QUEUED_CHUNKS - 1);
    }
    await queue.waitUntilLength(0);
  }
}

/** Return `seconds` as m:ss, or as h:mm:ss from one hour. */
export function formatTime(seconds) {
  const total = Math.floor(seconds);
  const [hours, minutes] = [Math.floor(total / 3600), Math.floor(total / 60) % 60];
  const padNumber = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${padNumber(minutes)}` : minutes}:${padNumber(total % 60)}`;
}
