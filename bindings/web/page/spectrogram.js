// Spectrograms of samples at PLAYBACK_RATE, drawn on a canvas.

import { PLAYBACK_RATE } from "../playback.js";

const FFT_SIZE = 2048;
const WINDOW_SAMPLES = 1400;
const MAX_HZ = 8000;
const BIN_COUNT = Math.floor((MAX_HZ * FFT_SIZE) / PLAYBACK_RATE);
const COLUMN_COUNT = 1000;
const RANGE_DB = 62;
/** Pre-emphasis above about 400 Hz makes the upper formants visible. */
const PRE_EMPHASIS = 0.95;
/** Equally spaced RGB colours, from silence to the peak. */
const PALETTE = [
  [12, 10, 30],
  [62, 22, 110],
  [160, 46, 124],
  [240, 98, 92],
  [254, 182, 122],
  [252, 250, 200],
];

const WINDOW = Float32Array.from(
  { length: WINDOW_SAMPLES },
  (_, n) => Math.sin((Math.PI * (n + 0.5)) / WINDOW_SAMPLES) ** 2,
);
const [COSINES, SINES] = [Math.cos, Math.sin].map((compute) =>
  Float32Array.from({ length: FFT_SIZE / 2 }, (_, n) => compute((-2 * Math.PI * n) / FFT_SIZE)),
);
const BIT_REVERSED = new Uint16Array(FFT_SIZE);
for (let n = 1; n < FFT_SIZE; n++) {
  BIT_REVERSED[n] = (BIT_REVERSED[n >> 1] >> 1) | ((n & 1) * (FFT_SIZE / 2));
}

/** An in-place radix-2 FFT, whose input is in bit-reversed order. */
function computeFft(real, imaginary) {
  for (let half = 1; half < FFT_SIZE; half *= 2) {
    for (let even = 0; even < FFT_SIZE; even = (even + half + 1) & ~half) {
      const odd = even + half;
      const twiddle = ((even & (half - 1)) * FFT_SIZE) / (2 * half);
      const productReal = real[odd] * COSINES[twiddle] - imaginary[odd] * SINES[twiddle];
      const productImaginary = real[odd] * SINES[twiddle] + imaginary[odd] * COSINES[twiddle];
      real[odd] = real[even] - productReal;
      imaginary[odd] = imaginary[even] - productImaginary;
      real[even] += productReal;
      imaginary[even] += productImaginary;
    }
  }
}

/** Return the level in dB of each pixel, by rows from the highest frequency. */
function computeLevels(samples) {
  const levels = new Float32Array(BIN_COUNT * COLUMN_COUNT);
  const [real, imaginary] = [new Float32Array(FFT_SIZE), new Float32Array(FFT_SIZE)];
  for (let column = 0; column < COLUMN_COUNT; column++) {
    const start = Math.round(((column + 0.5) * samples.length) / COLUMN_COUNT - WINDOW_SAMPLES / 2);
    real.fill(0);
    imaginary.fill(0);
    for (
      let n = Math.max(1 - start, 0);
      n < Math.min(WINDOW_SAMPLES, samples.length - start);
      n++
    ) {
      const emphasized = samples[start + n] - PRE_EMPHASIS * samples[start + n - 1];
      real[BIT_REVERSED[n]] = WINDOW[n] * emphasized;
    }
    computeFft(real, imaginary);
    for (let bin = 0; bin < BIN_COUNT; bin++) {
      const power = real[bin] ** 2 + imaginary[bin] ** 2 + 1e-20;
      levels[(BIN_COUNT - 1 - bin) * COLUMN_COUNT + column] = 10 * Math.log10(power);
    }
  }
  return levels;
}

/** Draw `samples`, and return the level in dB of the brightest colour: `peakDb`, if given. */
export function drawSpectrogram(canvas, samples, peakDb) {
  const levels = computeLevels(samples);
  peakDb ??= levels.reduce((maximum, level) => Math.max(maximum, level), -RANGE_DB);
  const image = new ImageData(COLUMN_COUNT, BIN_COUNT);
  image.data.fill(255);
  levels.forEach((level, pixel) => {
    const fraction = Math.min(Math.max(1 + (level - peakDb) / RANGE_DB, 0), 0.999);
    const position = fraction * (PALETTE.length - 1);
    const [low, high] = [PALETTE[Math.floor(position)], PALETTE[Math.floor(position) + 1]];
    for (let channel = 0; channel < 3; channel++) {
      image.data[4 * pixel + channel] =
        low[channel] + (position % 1) * (high[channel] - low[channel]);
    }
  });
  Object.assign(canvas, { width: COLUMN_COUNT, height: BIN_COUNT });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return peakDb;
}
