// Playback of the original and the decoded speech, one at a time, on a shared timeline.

import { PLAYBACK_RATE, Playback, formatTime } from "../playback.js";
import { elements } from "./elements.js";

const KEY_STEP_SECONDS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };

const samplesByTrack = new Map();
const tracks = [elements.original, elements.decoded];
let selectedTrack = elements.decoded;
let playback = new Playback(0);
let animationFrame;

/** Start a new comparison, whose decoded track has no samples yet. */
export function setOriginalSamples(samples) {
  playback.pause();
  samplesByTrack.clear();
  samplesByTrack.set(elements.original, samples);
  playback = new Playback(samples.length, (start, count) =>
    samplesByTrack.get(selectedTrack).subarray(start, start + count),
  );
  playback.addEventListener("play", renderTransport);
  playback.addEventListener("pause", renderTransport);
  playback.addEventListener("ended", () => seekTo(0));
  selectedTrack = elements.decoded;
  elements.position.max = samples.length / PLAYBACK_RATE;
  renderTransport();
}

export function setDecodedSamples(samples) {
  // Resampling may change the length by a few samples.
  const track = new Float32Array(samplesByTrack.get(elements.original).length);
  track.set(samples.subarray(0, track.length));
  samplesByTrack.set(elements.decoded, track);
  // A seek discards the queued samples of the previous result.
  seekTo(playback.currentTime);
}

export function pausePlayback() {
  playback.pause();
}

function seekTo(seconds) {
  playback.currentTime = seconds;
  renderTransport();
}

function playTrack(track, seconds) {
  if (!samplesByTrack.has(track)) return;
  selectedTrack = track;
  seekTo(seconds);
  playback.play();
}

function renderTransport() {
  const { currentTime, duration, paused } = playback;
  for (const track of tracks) {
    const button = track.querySelector("button");
    track.classList.toggle("selected", track === selectedTrack);
    track.style.setProperty("--position", `${(100 * currentTime) / duration}%`);
    button.setAttribute("aria-pressed", track === selectedTrack && !paused);
    button.disabled = !samplesByTrack.has(track);
  }
  elements.position.value = currentTime;
  elements.clock.textContent = `${formatTime(currentTime)} / ${formatTime(duration)}`;
  elements.position.setAttribute("aria-valuetext", elements.clock.textContent);
  cancelAnimationFrame(animationFrame);
  if (!paused) animationFrame = requestAnimationFrame(renderTransport);
}

for (const track of tracks) {
  track.querySelector("button").onclick = () => {
    if (track === selectedTrack && !playback.paused) playback.pause();
    else playTrack(track, playback.currentTime);
  };
  const canvas = track.querySelector("canvas");
  canvas.onclick = (event) =>
    playTrack(track, (playback.duration * event.offsetX) / canvas.clientWidth);
}
elements.position.oninput = () => seekTo(elements.position.valueAsNumber);
elements.position.onkeydown = (event) => {
  if (event.altKey || !(event.key in KEY_STEP_SECONDS)) return;
  seekTo(playback.currentTime + KEY_STEP_SECONDS[event.key]);
  event.preventDefault();
};
