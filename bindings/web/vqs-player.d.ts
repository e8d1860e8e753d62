import type { Chapter } from "./vqspeech.js";

/** Dispatches loadedmetadata, play, pause, timeupdate, ended and error, as `<audio>` does. */
export class VqsPlayer extends HTMLElement {
  /** The URL of a .vqs file. */
  src: string;
  /** The URL of a .vqm or a derived .vqb file, if the codebook is neither bundled nor embedded. */
  model: string;
  /** "none" defers loading until the first play. */
  preload: string;
  /** In seconds. Assigning it seeks. */
  currentTime: number;
  /** In seconds, or NaN until the file has loaded. */
  readonly duration: number;
  readonly paused: boolean;
  readonly ended: boolean;
  readonly tags: Record<string, string>;
  readonly chapters: Chapter[];
  readonly error: Error | null;
  /** Load the file if necessary, and start to play. The promise rejects if loading fails. */
  play(): Promise<void>;
  pause(): void;
}

declare global {
  interface HTMLElementTagNameMap {
    "vqs-player": VqsPlayer;
  }
}
