"""The C library's binary interface, its memory, and its code for other processors."""

import ctypes
import platform
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from pystoi import stoi

import vqspeech
from vqspeech.codebook import resolve_codebook
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.file_format import serialize_record
from vqspeech.container.segment import Segment
from vqspeech.kernels.targets import get_host_target
from vqspeech.utils.threads import map_ordered

from ..formats import frozen
from .builds import PROJECT_DIRECTORY, TEST_DIRECTORY, build_product, find_program, run_command
from .c_host import DECODING, ENCODING, HostError, PacketOptions, parse_prototypes

pytestmark = pytest.mark.slow

EXAMPLE_DIRECTORY = PROJECT_DIRECTORY / "bindings/c/examples"
ARM_SYSTEM_ROOT = Path("/usr/aarch64-linux-gnu")
MAX_DECODER_MEGABYTES = 40


def compile_program(native_directory, output_path, *arguments):
    """Compile with the system's compiler, as a user of the library would."""
    flags = ["-Wall", "-Wextra", "-Werror", "-I", native_directory, "-L", native_directory]
    libraries = ["-lvqspeech", f"-Wl,-rpath,{native_directory}"]
    run_command(find_program("cc"), *flags, *arguments, *libraries, "-o", output_path)
    return output_path


def list_symbols(native_directory, option):
    output = run_command(find_program("nm"), "-D", option, native_directory / "libvqspeech.so")
    return {line.split()[-1].partition("@")[0] for line in output.decode().splitlines()}


def test_library_exports_exactly_the_functions_of_its_header(native_directory):
    expected = parse_prototypes(native_directory / "vqspeech.h").keys()
    assert list_symbols(native_directory, "--defined-only") == expected


def test_library_imports_no_input_output_or_exit_functions(native_directory):
    forbidden = re.compile("printf|puts|write|open|abort|exit|getenv|pthread")
    assert not list(filter(forbidden.search, list_symbols(native_directory, "--undefined-only")))


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_header_compiles_alone(native_directory, compiler, standard):
    flags = ["-x", standard[:-2], f"-std={standard}", "-pedantic", "-Wall", "-Werror"]
    run_command(find_program(compiler), *flags, "-fsyntax-only", native_directory / "vqspeech.h")


def test_documented_program_runs(native_directory, tmp_path):
    source = re.search(
        r"```c\n(#include.*?)```", (PROJECT_DIRECTORY / "docs/c.md").read_text(), re.S
    )
    (tmp_path / "main.c").write_text(source[1])
    program = compile_program(native_directory, tmp_path / "main", tmp_path / "main.c")
    assert run_command(program, cwd=native_directory).decode().endswith("48000 samples\n")


def test_library_selects_the_instruction_set_that_python_selects(c_host, monkeypatch):
    monkeypatch.delenv("VQSPEECH_TARGET", raising=False)
    name = ctypes.string_at(c_host.call("get_instruction_set")).decode()
    assert name == get_host_target.__wrapped__().name


def test_invalid_arguments_give_error_codes(c_host, speech_file):
    model, _ = c_host.load_model("speech-1", DECODING)
    decoder = c_host.open_file(speech_file)
    for call in (
        lambda: c_host.create("model", None, 10, DECODING),
        lambda: c_host.create("model", speech_file, len(speech_file), 0),
        lambda: c_host.create("encoder", model, None),
        lambda: c_host.create("packet_decoder", None),
        lambda: c_host.create("frame_decoder", model, 1200, 50),
        lambda: c_host.create("file_decoder", None, 0, speech_file, len(speech_file), 0),
        lambda: c_host.create("resampler", 0, 16000),
        lambda: c_host.open_file(speech_file, sample_rate=100),
        lambda: c_host.call("file_decoder_seek", decoder, -1),
        lambda: c_host.call("file_decoder_read", decoder, None, 10),
        lambda: c_host.encode(np.zeros(100, np.float32), 16000, bitrate=249),
    ):
        with pytest.raises(HostError, match="INVALID_ARGUMENT"):
            call()
    assert ctypes.string_at(c_host.call("strerror", -(2**31))) == b"unknown error code"


def test_reused_encoder_gives_the_output_of_a_new_one(c_host, speech):
    def encode_file(encoder):
        output = np.empty(4096, np.uint8)
        return output[
            : c_host.call("encoder_encode_file", encoder, speech, 40_000, 0, output, 4096)
        ]

    model, _ = c_host.load_model("wideband-2", ENCODING)
    new, reused = (c_host.create("encoder", model, None) for _ in range(2))
    for name, argument in (
        ("frames", 0),
        ("packets", ctypes.byref(PacketOptions(packet_ms=400, loss=0.2))),
    ):
        capacity = c_host.call(f"encoder_start_{name}", reused, argument)
        c_host.call("encoder_write", reused, speech[50_000:], 10_000)
        assert c_host.call("encoder_read", reused, np.empty(capacity, np.uint8), capacity)
    np.testing.assert_array_equal(encode_file(reused), encode_file(new))


def test_threads_share_a_model(c_host, speech_file):
    models = np.array([c_host.load_model("wideband-2", DECODING)[0]], np.uintp)

    def decode_file(_):
        decoder = c_host.create("file_decoder", models, 1, speech_file, len(speech_file), 0)
        samples = np.empty(200_000, np.float32)
        assert c_host.call("file_decoder_read", decoder, samples, len(samples)) == len(samples)
        return samples

    for samples in map_ordered(decode_file, range(4), 4):
        np.testing.assert_array_equal(samples, c_host.decode(speech_file, end=12.5)[0])


def test_three_hour_file_decodes_in_bounded_memory(native_directory, three_hour_file, tmp_path):
    """The example allocates only before its first sample, so the start of its output suffices."""
    (tmp_path / "long.vqs").write_bytes(three_hour_file)
    # A child inherits its parent's peak memory, so a small process starts it.
    launcher = """if True:
        import resource, subprocess, sys
        with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as process:
            assert all(process.stdout.read(32000) for _ in range(120))
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    paths = native_directory / "vqs_decode", native_directory / "wideband-2.vqm"
    kibibytes = run_command(
        sys.executable, "-S", "-c", launcher, *paths, tmp_path / "long.vqs", "-"
    )
    assert int(kibibytes) * 1024 / 1e6 <= MAX_DECODER_MEGABYTES


def test_damaged_input_causes_no_memory_error(native_directory, speech, tmp_path):
    valgrind, generator = find_program("valgrind"), np.random.default_rng(0)
    info = get_stream_info(resolve_codebook("wideband-2"))
    segments = (
        Segment(3 * index, 3 * info.block_samples, index == 5, generator.bytes(size))
        for index, size in enumerate([1, 300, 20, 0, 100, 7])
    )
    files = [tmp_path / "speech.vqs", tmp_path / "random.vqs"]
    files[0].write_bytes(
        vqspeech.encode(speech[4000:13_000], 16000, bitrate=6400, tags={"title": "Speech"})
    )
    files[1].write_bytes(b"".join(serialize_record(each, info) for each in segments))
    sources = TEST_DIRECTORY / "damaged_input.c", EXAMPLE_DIRECTORY / "files.c"
    program = compile_program(
        native_directory, tmp_path / "main", "-I", EXAMPLE_DIRECTORY, *sources
    )
    options = "--quiet", "--error-exitcode=9", "--leak-check=full"
    run_command(valgrind, *options, program, native_directory / "wideband-2.vqm", *files)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators need an x86-64 host")
@pytest.mark.parametrize("processor", ["x86-64 without AVX", "arm64"])
def test_examples_run_on_an_emulated_processor(processor, sample, tmp_path):
    if processor == "arm64":
        if not ARM_SYSTEM_ROOT.exists():
            pytest.skip("libc6-arm64-cross is not installed")
        emulator = find_program("qemu-aarch64"), "-cpu", "cortex-a72", "-L", ARM_SYSTEM_ROOT
        directory = build_product("linux-arm64")
    else:
        emulator, directory = (
            (find_program("qemu-x86_64"), "-cpu", "qemu64"),
            build_product("native"),
        )
    model, output_path = directory / "wideband-1.vqm", tmp_path / "output.wav"
    frozen_path = frozen.V1.with_name("wideband-1") / "rising.vqs"
    run_command(*emulator, directory / "vqs_decode", model, frozen_path, output_path)
    expected = np.load(frozen_path.with_suffix(".npy")).astype(float) / frozen.STORED_GAIN
    rounding = frozen.QUANTIZATION_ERROR[".flac"]
    error = frozen.compute_waveform_error(soundfile.read(output_path)[0], expected, rounding)
    assert error <= frozen.POSTFILTER_TOLERANCE

    samples, rate = vqspeech.read_audio(source := sample / "reader/0880.wav")
    data = run_command(*emulator, directory / "vqs_encode", model, source, "-", 1100)
    scores = [
        stoi(samples, vqspeech.decode(each)[0], rate, extended=True)
        for each in (data, vqspeech.encode(samples, rate, bitrate=1100, codebook="wideband-1"))
    ]
    # The search amplifies rounding differences, which one clip of 3 s does not average out.
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
