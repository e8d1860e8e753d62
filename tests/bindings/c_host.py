"""The C library through ctypes, with the methods of `NodeHost`."""

import ctypes
import re
from contextlib import ExitStack
from ctypes import byref, c_double, c_int, c_void_p

import numpy as np

from vqspeech.codebook import BUNDLED_IDENTITIES, CODEBOOK_MAGIC
from vqspeech.core.limits import MAX_FRAME_BYTES
from vqspeech.core.status import Status

DECODING, ENCODING = 1, 2
# A prime, so that reads and writes end at many different positions within blocks.
CHUNK_SAMPLES = 1009
_PROTOTYPE = re.compile(r"^VQS_API (.+?)(vqs_\w+)\((.*?)\);", re.MULTILINE | re.DOTALL)
_SCALAR_TYPES = {
    "int": c_int,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "uint16_t": ctypes.c_uint16,
    "void": None,
}


class HostError(Exception):
    """An error of the C library or of the JavaScript module. `code` is its status or its type."""

    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


class EncoderOptions(ctypes.Structure):
    _fields_ = (
        ("bitrate", c_int),
        ("keep_noise", c_int),
        ("quality", c_double),
        ("remove_noise", c_int),
    )


class PacketOptions(ctypes.Structure):
    _integer_names = "packet_bytes", "packet_ms", "max_packets", "tag", "is_tag_unique"
    _fields_ = (*((name, c_int) for name in _integer_names), ("loss", c_double))


class FrameOptions(ctypes.Structure):
    _integer_names = "sample_rate", "bitrate", "frame_ms", "variable_size", "keep_noise"
    _fields_ = (*((name, c_int) for name in _integer_names), ("bit_error_rate", c_double))


class MetadataEntry(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("key", "value")),
        *((name, c_int) for name in ("key_size", "value_size")),
        *((name, c_double) for name in ("start", "end")),
    )


def parse_prototypes(header_path):
    """Return the ctypes result type and argument types of each function in vqspeech.h."""

    def parse_type(declaration):
        return c_void_p if "*" in declaration else _SCALAR_TYPES[declaration.split()[0]]

    return {
        name: (parse_type(result), list(filter(None, map(parse_type, parameters.split(",")))))
        for result, name, parameters in _PROTOTYPE.findall(header_path.read_text())
    }


class CHost(ExitStack):
    """A context that destroys the objects which its methods have created."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self._library = ctypes.CDLL(directory / "libvqspeech.so")
        for name, c_types in parse_prototypes(directory / "vqspeech.h").items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = c_types

    def call(self, name, *arguments):
        """Return the result of vqs_`name`, or raise `HostError` if it is an error code."""
        values = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
        return self._check_status(getattr(self._library, f"vqs_{name}")(*values))

    def create(self, kind, *arguments, constructor="create"):
        status = c_int()
        address = self.call(f"{kind}_{constructor}", *arguments, byref(status))
        assert (address is None) == (status.value < 0)
        self._check_status(status.value)
        self.callback(self.call, f"{kind}_destroy", address)
        return address

    def load_model(self, model, capability):
        """Return the address and the sample rate of `model`: a bundled name, or a file's bytes."""
        data = (self._directory / f"{model}.vqm").read_bytes() if isinstance(model, str) else model
        if data.startswith(CODEBOOK_MAGIC):
            name = self.call("get_bundled_model_name", self.call("delta_get_base", data, len(data)))
            base = (self._directory / f"{ctypes.string_at(name).decode()}.vqm").read_bytes()
            arguments = base, len(base), data, len(data), capability
            address = self.create("model", *arguments, constructor="create_derived")
        else:
            address = self.create("model", data, len(data), capability)
        return address, c_int.from_address(self.call("model_get_info", address) + 16).value

    def open_file(self, data, model=None, sample_rate=0):
        prefixes = np.zeros(self.call("file_list_codebooks", data, len(data), None, 0), np.uint16)
        self.call("file_list_codebooks", data, len(data), prefixes, len(prefixes))
        names = [k for k, x in BUNDLED_IDENTITIES.items() if int.from_bytes(x[:2]) in prefixes]
        sources = [model] if model else names or ["speech-1"]
        models = np.array([self.load_model(each, DECODING)[0] for each in sources], np.uintp)
        return self.create("file_decoder", models, len(models), data, len(data), sample_rate)

    def decode(self, data, start=0, end=None, **options):
        decoder = self.open_file(data, **options)
        rate = self.call("file_decoder_get_sample_rate", decoder)
        count = self.call("file_decoder_get_sample_count", decoder)
        first, last = round(start * rate), count if end is None else min(round(end * rate), count)
        if first:
            self.call("file_decoder_seek", decoder, first)
        return self._read_samples("file_decoder_read", decoder, last - first), rate

    def describe(self, data):
        decoder, tags, chapters = self.open_file(data), {}, []
        entries = (MetadataEntry * self.call("file_decoder_get_metadata", decoder, None, 0))()
        self.call("file_decoder_get_metadata", decoder, entries, len(entries))
        for entry in entries:
            value = ctypes.string_at(entry.value, entry.value_size).decode()
            if entry.key:
                tags.setdefault(ctypes.string_at(entry.key, entry.key_size).decode(), value)
            else:
                chapters.append({"start": entry.start, "end": entry.end, "title": value})
        return {"tags": tags, "chapters": chapters}

    def decode_packets(self, packets, model, tag=-1):
        model, rate = self.load_model(model, DECODING)
        decoder = self.create("packet_decoder", model)
        pointers = (ctypes.c_char_p * len(packets))(*packets)
        message = np.array(list(map(len, packets)), np.int32), len(packets)
        workspace = np.empty(self.call("packet_decoder_get_workspace_size", *message), np.uint8)
        count = self.call(
            "packet_decoder_load_message",
            decoder,
            pointers,
            *message,
            tag,
            workspace,
            workspace.size,
        )
        samples = self._read_samples("packet_decoder_read", decoder)
        assert len(samples) == count
        return samples, rate

    def decode_live(self, packets, model):
        decoder, chunks = self.create("packet_decoder", self.load_model(model, DECODING)[0]), []
        for packet in packets:
            self.call("packet_decoder_push", decoder, packet, len(packet))
            chunks.append(self._read_samples("packet_decoder_read", decoder))
        self.call("packet_decoder_flush", decoder)
        return np.concatenate([*chunks, self._read_samples("packet_decoder_read", decoder)])

    def decode_frames(self, frames, bitrate=0, frame_ms=0):
        model, _ = self.load_model("speech-1", DECODING)
        decoder, chunks = self.create("frame_decoder", model, bitrate, frame_ms), []
        output = np.empty(self.call("frame_decoder_get_max_samples", decoder), np.float32)
        for frame in frames:
            arguments = frame, len(frame or b""), output, len(output)
            chunks.append(output[: self.call("frame_decoder_decode", decoder, *arguments)].copy())
        count = self.call("frame_decoder_flush", decoder, output, len(output))
        return np.concatenate([*chunks, output[:count]])

    def encode(self, samples, sample_rate, max_bytes=0, **options):
        encoder, samples = self._create_encoder(samples, sample_rate, **options)
        capacity = self.call("encoder_get_file_capacity", encoder, len(samples), max_bytes)
        output = np.empty(capacity, np.uint8)
        arguments = samples, len(samples), max_bytes, output, capacity
        return output[: self.call("encoder_encode_file", encoder, *arguments)].tobytes()

    def encode_packets(self, samples, sample_rate, bitrate=0, packet_bytes=200, **options):
        encoder, samples = self._create_encoder(samples, sample_rate, bitrate)
        struct = byref(PacketOptions(packet_bytes, is_tag_unique="tag" not in options, **options))
        count = self.call("encoder_count_packets", encoder, len(samples), struct)
        rows, sizes = np.empty((count, packet_bytes), np.uint8), np.empty(count, np.int32)
        arguments = samples, len(samples), struct, rows, sizes, count
        assert self.call("encoder_encode_message", encoder, *arguments) == count
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def encode_live(self, samples, sample_rate, bitrate=0, **options):
        encoder, samples = self._create_encoder(samples, sample_rate, bitrate)
        struct = byref(PacketOptions(is_tag_unique="tag" not in options, **options))
        capacity = self.call("encoder_start_packets", encoder, struct)
        return self._encode_stream(encoder, samples, capacity)

    def encode_frames(self, samples, sample_rate, bitrate=0, frame_ms=0):
        encoder, samples = self._create_encoder(samples, sample_rate, bitrate, model="speech-1")
        capacity = self.call("encoder_start_frames", encoder, frame_ms)
        return self._encode_stream(encoder, samples, capacity)

    def run_frame_encoder(self, chunks, bitrates, sample_rate, model, **options):
        """Return the delay, and the frame of each of `chunks` at the corresponding bit rate."""
        struct = byref(FrameOptions(sample_rate, **options))
        encoder = self.create("frame_encoder", self.load_model(model, ENCODING)[0], struct)
        frames, output = [], np.empty(MAX_FRAME_BYTES, np.uint8)
        for chunk, bitrate in zip(chunks, bitrates, strict=True):
            if bitrate:
                self.call("frame_encoder_set_bitrate", encoder, bitrate)
            arguments = chunk, len(chunk), output, len(output)
            size = self.call("frame_encoder_encode_frame", encoder, *arguments)
            frames.append(output[:size].tobytes())
        return self.call("frame_encoder_get_delay_samples", encoder), frames

    def run_frame_decoder(self, frames, model, **options):
        """Return the delay, and the samples [frames, frame samples] of `frames`."""
        decoder = self.create("frame_decoder", self.load_model(model, DECODING)[0], 0, 0)
        self.call("frame_decoder_configure", decoder, byref(FrameOptions(**options)))
        rows = np.empty((len(frames), self.call("frame_decoder_get_frame_samples", decoder)), "f")
        for frame, row in zip(frames, rows, strict=True):
            arguments = frame, len(frame or b""), row, len(row)
            assert self.call("frame_decoder_decode_frame", decoder, *arguments) == len(row)
        return self.call("frame_decoder_get_delay_samples", decoder), rows

    def resample(self, samples, input_rate, output_rate):
        resampler = self.create("resampler", input_rate, output_rate)
        output = np.empty(self.call("resampler_count_output", resampler, len(samples), 1), "f")
        self.call("resampler_process", resampler, samples, len(samples), 1, output, len(output))
        return output

    def _check_status(self, result):
        if result is not None and result < 0:
            message = ctypes.string_at(self._library.vqs_strerror(result)).decode()
            raise HostError(Status(result).name, message)
        return result

    def _read_samples(self, name, decoder, max_count=None):
        chunks = []
        while not chunks or len(chunks[-1]) == CHUNK_SAMPLES:
            if max_count is not None and len(chunks) * CHUNK_SAMPLES > max_count:
                break
            chunk = np.empty(CHUNK_SAMPLES, np.float32)
            chunks.append(chunk[: self.call(name, decoder, chunk, CHUNK_SAMPLES)])
        return np.concatenate(chunks)[:max_count]

    def _create_encoder(self, samples, rate, bitrate=0, quality=0, denoise=None, model=None):
        default_model = "wideband-2" if rate > 8000 else "narrowband-2"
        model, model_rate = self.load_model(model or default_model, ENCODING)
        options = byref(EncoderOptions(bitrate, denoise is False, quality, denoise is True))
        return self.create("encoder", model, options), self.resample(samples, rate, model_rate)

    def _encode_stream(self, encoder, samples, capacity):
        outputs, output = [], np.empty(capacity, np.uint8)

        def read_outputs():
            while size := self.call("encoder_read", encoder, output, capacity):
                outputs.append(output[:size].tobytes())

        while len(chunk := samples[:CHUNK_SAMPLES]):
            samples = samples[self.call("encoder_write", encoder, chunk, len(chunk)) :]
            read_outputs()
        self.call("encoder_flush", encoder)
        read_outputs()
        return outputs
