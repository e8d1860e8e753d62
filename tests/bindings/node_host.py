"""vqspeech.js in a Node process, with methods that are named as in the Python package."""

import json
import re
import subprocess
from base64 import b64decode, b64encode

import numpy as np

from .builds import TEST_DIRECTORY, find_program
from .c_host import CHUNK_SAMPLES, HostError

_ARRAY_TYPES = {"Float32Array": np.float32, "Float64Array": np.float64, "Int16Array": np.int16}


def _encode_array(value):
    names = (name for name, dtype in _ARRAY_TYPES.items() if getattr(value, "dtype", "u1") == dtype)
    return {"arrayType": next(names, "Uint8Array"), "data": b64encode(bytes(value)).decode()}


def _decode_array(fields):
    if "arrayType" not in fields:
        return fields
    data, dtype = b64decode(fields["data"]), _ARRAY_TYPES.get(fields["arrayType"])
    return np.frombuffer(data, dtype) if dtype else data


def _convert_names(options):
    return {re.sub("_(.)", lambda x: x[1].upper(), name): value for name, value in options.items()}


class NodeHost(subprocess.Popen):
    def __init__(self, directory):
        module_url = (directory / "vqspeech.js").as_uri()
        command = [find_program("node"), TEST_DIRECTORY / "node_host.js", module_url]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def call(self, name, *arguments, method_calls=None):
        """Return the result of the function `name`, or of each of `method_calls` on that result."""
        request = json.dumps([name, arguments, method_calls], default=_encode_array)
        print(request, file=self.stdin, flush=True)
        response = json.loads(self.stdout.readline(), object_hook=_decode_array)
        if "error" in response:
            raise HostError(*response["error"])
        return response["result"]

    def decode(self, data, **options):
        result = self.call("decode", data, _convert_names(options))
        return result["samples"], result["sampleRate"]

    def describe(self, data):
        return self.call("openFile", data)

    def decode_packets(self, packets, **options):
        result = self.call("decodePackets", packets, _convert_names(options))
        return result["samples"], result["sampleRate"]

    def decode_live(self, packets, **options):
        return np.concatenate(self._run_stream("createPacketDecoder", [], options, packets))

    def decode_frames(self, frames, **options):
        return np.concatenate(self._run_stream("createFrameDecoder", [], options, frames))

    def encode(self, samples, sample_rate, **options):
        return self.call("encode", samples, sample_rate, _convert_names(options))

    def encode_packets(self, samples, sample_rate, **options):
        return self.call("encodePackets", samples, sample_rate, _convert_names(options))

    def encode_live(self, samples, sample_rate, **options):
        return self._encode_stream("createPacketEncoder", samples, sample_rate, options)

    def encode_frames(self, samples, sample_rate, **options):
        return self._encode_stream("createFrameEncoder", samples, sample_rate, options)

    def run_frame_encoder(self, chunks, bitrates, sample_rate, **options):
        calls = [["delaySamples"]]
        for chunk, bitrate in zip(chunks, bitrates, strict=True):
            calls += [["bitrate", bitrate] if bitrate else ["bitrate"], ["encodeFrame", chunk]]
        arguments = sample_rate, _convert_names(options)
        delay, *frames = self.call("createFrameEncoder", *arguments, method_calls=calls)[::2]
        return delay, frames

    def run_frame_decoder(self, frames, **options):
        calls = [["delaySamples"], *(["decodeFrame", frame] for frame in frames)]
        delay, *rows = self.call("createFrameDecoder", _convert_names(options), method_calls=calls)
        return delay, np.stack(rows)

    def resample(self, samples, input_rate, output_rate):
        return self.call("resample", samples, input_rate, output_rate)

    def _encode_stream(self, factory, samples, sample_rate, options):
        chunks = np.split(samples, range(CHUNK_SAMPLES, len(samples), CHUNK_SAMPLES))
        results = self._run_stream(factory, [sample_rate], options, chunks)
        return [output for outputs in results for output in outputs]

    def _run_stream(self, factory, arguments, options, inputs):
        method_calls = [*(["push", each] for each in inputs), ["flush"]]
        return self.call(factory, *arguments, _convert_names(options), method_calls=method_calls)
