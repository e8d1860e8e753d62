// Resampling, and the division of long signals into chunks, which bounds the module's memory.

import { checkSampleRate, toSamples } from "./arguments.js";
import { checkStatus, getView, library, useArena, useArenaAsync } from "./library.js";

export const CHUNK_SAMPLES = 16384;

export function concatenateArrays(ArrayType, arrays) {
  const result = new ArrayType(arrays.reduce((sum, array) => sum + array.length, 0));
  let offset = 0;
  for (const array of arrays) {
    result.set(array, offset);
    offset += array.length;
  }
  return result;
}

/** Yield the output of the VqsResampler `resampler` for `samples`, in chunks. */
export function* resampleChunks(resampler, samples, isLast) {
  let start = 0;
  do {
    const chunk = samples.subarray(start, (start += CHUNK_SAMPLES));
    const isLastChunk = isLast && start >= samples.length;
    yield useArena((arena) => {
      const count = checkStatus(
        library.vqs_resampler_count_output(resampler, chunk.length, isLastChunk),
      );
      const [input, output] = [arena.copyArray(chunk), arena.allocate(4 * count)];
      checkStatus(
        library.vqs_resampler_process(resampler, input, chunk.length, isLastChunk, output, count),
      );
      return getView(Float32Array, output, count).slice();
    });
  } while (start < samples.length);
}

export async function resample(samples, inputRate, outputRate) {
  samples = toSamples(samples);
  checkSampleRate("inputRate", inputRate);
  checkSampleRate("outputRate", outputRate);
  return useArenaAsync((arena) => {
    const resampler = arena.createObject("resampler", [inputRate, outputRate]);
    return concatenateArrays(Float32Array, [...resampleChunks(resampler, samples, true)]);
  });
}
