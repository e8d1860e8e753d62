"""What only the JavaScript module has: argument checks, model lookup, types and its size."""

import re
import shutil

import numpy as np
import pytest

import vqspeech
from vqspeech.codebook import BUNDLED_IDENTITIES
from vqspeech.core.model_file import export_model

from ..formats import frozen
from .builds import PROJECT_DIRECTORY, find_program, install_node_packages, run_command
from .c_host import HostError

pytestmark = pytest.mark.slow

MAX_DOWNLOAD_BYTES = 8_000_000
SAMPLES = np.zeros(8000, np.float32)


def test_download_with_one_model_is_within_the_limit(web_directory):
    paths = [path for path in web_directory.rglob("*.*") if path.suffix not in (".vqm", ".wav")]
    model_bytes = max(path.stat().st_size for path in web_directory.glob("*.vqm"))
    assert sum(path.stat().st_size for path in paths) + model_bytes <= MAX_DOWNLOAD_BYTES


@pytest.mark.parametrize("name", BUNDLED_IDENTITIES)
def test_bundled_model_of_packets_is_found(node_host, talk, name):
    packets = vqspeech.encode_packets(talk[:8000], 8000, codebook=name)
    samples, rate = node_host.decode_packets(packets)
    assert len(samples) == rate == vqspeech.decode_packets(packets)[1]


def test_own_model_is_accepted_as_bytes_path_or_url(node_host, talk, tmp_path):
    codebook, path = frozen.load_codebook("small"), tmp_path / "own model.vqm"
    path.write_bytes(export_model(codebook))
    for model in (path.read_bytes(), str(path), path.as_uri()):
        data = node_host.encode(talk[:8000], 8000, model=model)
        assert vqspeech.describe(data, codebook=codebook)["codebook"] == codebook.identity.hex()
        assert len(node_host.decode(data, model=model)[0]) == 8000


def test_damaged_packet_is_named_or_skipped(node_host, talk):
    packets = vqspeech.encode_packets(talk[:40_000], 8000)
    packets[1] = packets[1][:-1]
    with pytest.raises(HostError, match=r"INVALID_PACKET.*packets\[1\]"):
        node_host.decode_packets(packets)
    assert len(node_host.decode_packets(packets, skip_damaged=True)[0]) == 40_000


def test_live_packet_of_another_bundled_model_names_that_model(node_host, talk):
    packets = node_host.encode_live(talk[:8000], 8000)
    with pytest.raises(HostError, match=r"INVALID_PACKET.*it needs the model narrowband-2"):
        node_host.decode_live(packets)


def test_absent_tag_is_named(node_host, talk):
    with pytest.raises(HostError, match="no valid packet has the tag 4"):
        node_host.decode_packets(vqspeech.encode_packets(talk[:8000], 8000, tag=3), tag=4)


def test_sample_types_give_the_same_file(node_host, speech):
    samples = speech[:16000]
    variants = samples.astype(float), samples.tolist(), np.round(samples * 32768).astype(np.int16)
    assert {node_host.encode(each, 16000) for each in variants} == {
        node_host.encode(samples, 16000)
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("decode", "talk.vqs"), 'TypeError: bytes must be a Uint8Array .* not "talk.vqs"'),
        (("decode", b"", {"start": -1}), "RangeError: start must be a number of at least 0"),
        (("decode", b"", {"start": 2, "end": 1}), "RangeError: end .* must come after start"),
        (("decode", b"", {"model": 5}), "TypeError: model must be"),
        (("encode", SAMPLES), "TypeError: sampleRate must be an integer"),
        (("encode", [SAMPLES, SAMPLES], 8000), "TypeError: samples must be one channel"),
        (("encode", SAMPLES + np.nan, 8000), r"RangeError: samples\[0\] must be finite"),
        (("encode", SAMPLES, 8000, 600), "TypeError: options must be an object"),
        (("encode", SAMPLES, 8000, {"bitrate": 0}), "RangeError: bitrate .* 250 to 16000, not 0"),
        (("encode", SAMPLES, 8000, {"max_bytes": 200}), "TypeError: max_bytes is not an option"),
        (("encode", SAMPLES, 8000, {"model": "missing.vqm"}), "ENOENT.*missing.vqm"),
        (("encodePackets", SAMPLES, 8000, {"packetBytes": 5}), r"\(packetBytes: 5\)"),
        (("decodePackets", b"packet"), "TypeError: packets must be an array"),
        (("decodePackets", []), "TOO_FEW_PACKETS"),
    ],
)
def test_invalid_argument_is_described(node_host, call, message):
    with pytest.raises(HostError, match=message):
        node_host.call(*call)


def test_start_past_the_end_is_rejected(node_host, speech_file):
    with pytest.raises(HostError, match=r"start \(30 s\) is past the end"):
        node_host.decode(speech_file, start=30)


def test_closed_object_is_rejected(node_host, speech_file):
    with pytest.raises(HostError, match="INVALID_STATE"):
        node_host.call("openFile", speech_file, method_calls=[["close"], ["read", 0, 1]])
    with pytest.raises(HostError, match="INVALID_STATE"):
        node_host.call("createFileEncoder", 8000, method_calls=[["flush"], ["push", SAMPLES]])


def test_repeated_calls_do_not_grow_the_memory(web_directory):
    program = """
        import { readFileSync } from "node:fs";
        import * as vqspeech from "./vqspeech.js";
        import { library } from "./library.js";
        const [samples, model] = [new Float32Array(800), readFileSync("narrowband-2.vqm")];
        for (let count = 1; count <= 12; count++) {
          const file = await vqspeech.encode(samples, 8000, { model });
          await vqspeech.decode(file, { model });
          await vqspeech.decode(file.subarray(0, 9), { model }).catch(() => {});
          await vqspeech.decodePackets(await vqspeech.encodePackets(samples, 8000));
          if (count % 4 === 0) console.log(library.memory.buffer.byteLength);
        }"""
    output = run_command(
        find_program("node"), "--input-type=module", "-e", program, cwd=web_directory
    )
    assert len(set(output.split())) == 1


def test_documented_code_has_valid_types_and_runs(web_directory, speech_file, tmp_path):
    blocks = re.findall(r"```js\n(.*?)```", (PROJECT_DIRECTORY / "docs/web.md").read_text(), re.S)
    shutil.copytree(web_directory, tmp_path, dirs_exist_ok=True)
    # The blocks leave their input and output to the reader.
    definitions = f"""
        const bytes = new Uint8Array({list(speech_file)});
        const microphone = [new Float32Array(48000)];
        const link = /** @type {{Uint8Array[]}} */ ([]);
        const speaker = {{ play: (/** @type {{Float32Array}} */ samples) => samples }};"""
    (tmp_path / "main.js").write_text(definitions + "".join(blocks))
    compiler = install_node_packages() / "node_modules/.bin/tsc"
    flags = "--strict", "--noEmit", "--checkJs", "--module", "nodenext", "--target", "es2022"
    run_command(compiler, *flags, "main.js", "vqs-player.d.ts", cwd=tmp_path)
    run_command(find_program("node"), "main.js", cwd=tmp_path)


def test_types_declare_every_export(web_directory):
    program = 'console.log(...Object.keys(await import("./vqspeech.js")))'
    output = run_command(
        find_program("node"), "--input-type=module", "-e", program, cwd=web_directory
    )
    declared = re.findall(
        r"export (?:function|class) (\w+)", (web_directory / "vqspeech.d.ts").read_text()
    )
    assert sorted(declared) == output.decode().split()
