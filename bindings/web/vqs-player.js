// The <vqs-player> element. Its attributes, properties and events follow those of <audio>.

import { PLAYBACK_RATE, Playback, formatTime, resumeAudioOutput } from "./playback.js";
import { attachTemplate } from "./player-template.js";
import { createInWorker, startWorker } from "./worker-client.js";

const UPDATE_INTERVAL_MS = 100;
const SEEK_SECONDS_BY_KEY = {
  ArrowLeft: -5,
  ArrowDown: -5,
  ArrowRight: 5,
  ArrowUp: 5,
  PageDown: -60,
  PageUp: 60,
};
/** A seek is rounded to a sample, so it may end this far before a chapter's start. */
const CHAPTER_TOLERANCE_SECONDS = 0.001;

/** Tags and titles come from the file, so they are only ever assigned to `textContent`. */
function createTextElement(name, text) {
  return Object.assign(document.createElement(name), { textContent: text, dir: "auto" });
}

async function fetchBytes(url, signal) {
  const response = await fetch(url, { signal });
  if (!response.ok) throw new Error(`cannot load ${url}: HTTP status ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

export class VqsPlayer extends HTMLElement {
  static observedAttributes = ["src", "model"];

  #elements = attachTemplate(this);
  #loading = null;
  #abortController = null;
  #decoder = null;
  #playback = null;
  #error = null;
  #initialTime = 0;
  #isPlayPending = false;
  #isDragging = false;
  #updateTimer;

  constructor() {
    super();
    const { toggle, slider } = this.#elements;
    toggle.onclick = () => this.#togglePlayback();
    slider.onkeydown = (event) => this.#handleSliderKey(event);
    // A drag moves only the thumb and the clock. The seek follows when it ends.
    slider.oninput = () => {
      this.#isDragging = true;
      this.#renderPosition();
    };
    slider.onchange = () => {
      this.#isDragging = false;
      this.currentTime = slider.valueAsNumber;
    };
    slider.onpointerup = slider.onblur = () => setTimeout(() => (this.#isDragging = false));
  }

  connectedCallback() {
    // A property that was assigned before this class was defined would hide its accessor.
    for (const name of ["src", "model", "preload", "currentTime"]) {
      if (Object.hasOwn(this, name)) {
        const value = this[name];
        delete this[name];
        this[name] = value;
      }
    }
    this.#preload();
  }

  disconnectedCallback() {
    this.#unload();
  }

  attributeChangedCallback() {
    this.#unload();
    this.#preload();
  }

  get src() {
    return this.getAttribute("src") ?? "";
  }

  set src(url) {
    this.setAttribute("src", url);
  }

  get model() {
    return this.getAttribute("model") ?? "";
  }

  set model(url) {
    this.setAttribute("model", url);
  }

  get preload() {
    return this.getAttribute("preload") ?? "auto";
  }

  set preload(value) {
    this.setAttribute("preload", value);
  }

  get currentTime() {
    return this.#playback?.currentTime ?? this.#initialTime;
  }

  set currentTime(seconds) {
    if (!Number.isFinite(+seconds)) throw new TypeError(`currentTime is not finite: ${seconds}`);
    if (this.#playback) this.#playback.currentTime = +seconds;
    else this.#initialTime = +seconds;
    this.#updatePosition();
  }

  get duration() {
    return this.#playback?.duration ?? NaN;
  }

  get paused() {
    return this.#playback?.paused ?? !this.#isPlayPending;
  }

  get ended() {
    return this.paused && this.currentTime >= this.duration;
  }

  get tags() {
    return this.#decoder?.tags ?? {};
  }

  get chapters() {
    return this.#decoder?.chapters ?? [];
  }

  get error() {
    return this.#error;
  }

  /** Load the file if necessary, and start to play. The promise rejects if loading fails. */
  async play() {
    resumeAudioOutput();
    if (this.#error) this.#unload();
    this.#isPlayPending = true;
    this.#renderControls();
    const loading = this.#load();
    await loading;
    // After a change of `src` or `model`, the pending state belongs to a later call.
    if (loading !== this.#loading) return;
    if (this.#error) throw this.#error;
    if (this.#isPlayPending) this.#playback?.play();
    this.#isPlayPending = false;
  }

  pause() {
    this.#isPlayPending = false;
    this.#playback?.pause();
    this.#renderControls();
  }

  #togglePlayback() {
    // The element itself shows the error.
    if (this.paused) this.play().catch(() => {});
    else this.pause();
  }

  #handleSliderKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === " ") this.#togglePlayback();
    else if (event.key in SEEK_SECONDS_BY_KEY) this.currentTime += SEEK_SECONDS_BY_KEY[event.key];
    else return;
    event.preventDefault();
  }

  #preload() {
    this.#renderMetadata();
    // Deferring lets the caller assign both `src` and `model` before anything is fetched.
    queueMicrotask(() => this.isConnected && this.src && this.preload !== "none" && this.#load());
  }

  #load() {
    return (this.#loading ??= this.#openFile());
  }

  async #openFile() {
    const { signal } = (this.#abortController = new AbortController());
    this.#elements.message.textContent = "Loading…";
    try {
      if (!this.src) throw new Error("the player has no src attribute");
      const model = this.model ? new URL(this.model, document.baseURI).href : undefined;
      startWorker();
      const bytes = await fetchBytes(this.src, signal);
      const decoder = await createInWorker("openFile", bytes, { model, sampleRate: PLAYBACK_RATE });
      if (signal.aborted) decoder.close();
      else this.#attachDecoder(decoder);
    } catch (error) {
      if (!signal.aborted) this.#reportError(error);
    }
  }

  #attachDecoder(decoder) {
    const readSamples = (start, count) => decoder.call("read", start, count);
    const playback = new Playback(decoder.sampleCount, readSamples);
    playback.currentTime = this.#initialTime;
    for (const type of ["play", "pause", "ended"]) {
      playback.addEventListener(type, () => {
        clearInterval(this.#updateTimer);
        if (!playback.paused) {
          this.#updateTimer = setInterval(() => this.#updatePosition(), UPDATE_INTERVAL_MS);
        }
        this.#renderControls();
        this.dispatchEvent(new Event(type));
      });
    }
    playback.addEventListener("error", (event) => this.#reportError(event.error));
    this.#decoder = decoder;
    this.#playback = playback;
    this.#renderMetadata();
    this.dispatchEvent(new Event("loadedmetadata"));
  }

  #unload() {
    this.pause();
    this.#abortController?.abort();
    this.#decoder?.close();
    this.#loading = this.#decoder = this.#playback = this.#error = null;
    this.#initialTime = 0;
  }

  #reportError(error) {
    this.#error = error;
    this.pause();
    this.#elements.message.textContent = `Cannot play this file: ${error.message}`;
    this.dispatchEvent(new ErrorEvent("error", { error, message: error.message }));
  }

  #updatePosition() {
    this.#renderPosition();
    this.dispatchEvent(new Event("timeupdate"));
  }

  #renderMetadata() {
    const { title, artist, message, chapters, details, tags } = this.#elements;
    title.textContent = this.tags.title ?? "";
    artist.textContent = this.tags.artist ?? "";
    message.textContent = "";
    tags.replaceChildren();
    for (const [key, value] of Object.entries(this.tags)) {
      tags.append(createTextElement("dt", key), createTextElement("dd", value));
    }
    details.hidden = !tags.children.length;
    chapters.replaceChildren();
    this.chapters.forEach((chapter, index) => chapters.append(this.#createItem(chapter, index)));
    chapters.hidden = !this.chapters.length;
    this.#renderControls();
  }

  #createItem(chapter, index) {
    const [item, button] = ["li", "button"].map((name) => document.createElement(name));
    button.append(
      createTextElement("span", chapter.title || `Chapter ${index + 1}`),
      createTextElement("time", formatTime(chapter.start)),
    );
    button.onclick = () => {
      this.currentTime = chapter.start;
      if (this.paused && !this.ended) this.#togglePlayback();
    };
    item.append(button);
    return item;
  }

  #renderControls() {
    const { toggle, slider, duration } = this.#elements;
    toggle.disabled = !this.src;
    toggle.setAttribute("aria-label", this.paused ? "Play" : "Pause");
    slider.disabled = !this.#playback;
    slider.max = this.duration || 0;
    duration.textContent = this.#playback ? formatTime(this.duration) : "–:––";
    this.#renderPosition();
  }

  #renderPosition() {
    const { slider, elapsed, duration, chapters } = this.#elements;
    const seconds = this.#isDragging ? slider.valueAsNumber : this.currentTime;
    if (!this.#isDragging) slider.value = seconds;
    elapsed.textContent = formatTime(seconds);
    slider.setAttribute("aria-valuetext", `${elapsed.textContent} of ${duration.textContent}`);
    const limit = seconds + CHAPTER_TOLERANCE_SECONDS;
    const index = this.chapters.findLastIndex((chapter) => chapter.start <= limit);
    const previous = chapters.querySelector("[aria-current]");
    const current = chapters.children[index]?.firstChild;
    if (previous !== current) {
      previous?.removeAttribute("aria-current");
      current?.setAttribute("aria-current", "true");
    }
  }
}

if (!customElements.get("vqs-player")) customElements.define("vqs-player", VqsPlayer);
