"""Tests of directory conversion with --update."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.batch import manifest
from vqspeech.cli import streams

OLD_MTIME_NS = 891_500_000_123_456_789
SAMPLE_RATE = 8000
ENCODE = "encode in coded --update"
DECODE = "decode coded out --update"
OUTPUT = Path("coded/a.vqs")
MANIFEST = Path("coded/.vqspeech-manifest")


@pytest.fixture
def write_source(talk):
    def write_source(name, start_seconds):
        """Write 2 s of speech. Every such file has the same size and modification time."""
        samples = talk[start_seconds * SAMPLE_RATE :][: 2 * SAMPLE_RATE]
        soundfile.write(f"in/{name}", samples, SAMPLE_RATE)
        os.utime(f"in/{name}", ns=(OLD_MTIME_NS, OLD_MTIME_NS))

    return write_source


@pytest.fixture(autouse=True)
def archive(working_directory, run_cli, write_source):
    os.makedirs("in/deep")
    write_source("a.wav", 1)
    write_source("deep/b.wav", 4)
    assert "2 files encoded" in run_cli("encode in coded").log


@pytest.fixture
def legacy_archive(archive, run_cli):
    """Leave outputs that have no manifest, and that the default settings do not reproduce."""
    run_cli("encode in coded --force --bitrate 700")
    for path in Path("coded").rglob(MANIFEST.name):
        path.unlink()


def read_outputs(directory="coded"):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*.*")}


def encode_source(**settings):
    return vqspeech.encode(*soundfile.read("in/a.wav"), **settings)


def trim_output():
    OUTPUT.write_bytes(vqspeech.trim(OUTPUT.read_bytes(), end=0.5))


def assert_conflict(run_cli, command, path=OUTPUT):
    contents = path.read_bytes()
    assert f"conflict: {path} " in run_cli(command, "--quiet").error
    assert path.read_bytes() == contents


def test_only_new_sources_are_converted_and_outputs_keep_their_times(run_cli, write_source):
    run_cli(DECODE)
    assert {os.stat(name).st_mtime_ns for name in (OUTPUT, "out/a.wav")} == {OLD_MTIME_NS}
    write_source("new.wav", 8)
    os.utime("in/a.wav")
    assert "1 file encoded, 0 failed, 0 skipped, 2 up to date" in run_cli(ENCODE, "--threads=1").log
    assert "1 file decoded, 0 failed, 0 skipped, 2 up to date" in run_cli(DECODE).log


def test_edited_output_is_kept_with_warning(run_cli):
    trim_output()
    expected = read_outputs()
    os.chmod("in/a.wav", 0o600)
    assert f"kept {OUTPUT}" in run_cli(ENCODE).log
    assert "1 up to date, 1 kept" in run_cli(ENCODE, "--force").log
    assert read_outputs() == expected
    assert_conflict(run_cli, f"{ENCODE} --bitrate 600")


@pytest.mark.parametrize("changes_mtime", [False, True])
def test_reused_name_is_a_conflict_until_the_output_is_renamed(
    run_cli, write_source, changes_mtime
):
    write_source("a.wav", 8)
    if changes_mtime:
        os.utime("in/a.wav")
    assert_conflict(run_cli, ENCODE)
    assert_conflict(run_cli, f"{ENCODE} --keep-noise")
    OUTPUT.rename("coded/earlier.vqs")
    # The run with --keep-noise replaced the other output, so that is encoded again too.
    assert "2 files encoded" in run_cli(ENCODE).log
    assert OUTPUT.read_bytes() == encode_source()
    assert Path("coded/earlier.vqs").exists()


def test_name_reused_with_another_suffix_is_a_conflict(run_cli, write_source):
    os.remove("in/a.wav")
    write_source("a.flac", 8)
    assert_conflict(run_cli, ENCODE)


def test_update_with_force_replaces_only_conflicts(run_cli, write_source):
    write_source("a.wav", 8)
    assert "1 file encoded, 0 failed, 0 skipped, 1 up to date" in run_cli(ENCODE, "--force").log
    assert OUTPUT.read_bytes() == encode_source()


@pytest.mark.parametrize(
    "option",
    [
        "--keep-noise",
        "--bitrate 600",
        "--quality 3",
        "--max-bytes 150",
        "--segment-ms 500",
        "--meta title=Tape",
        "--codebook speech-1",
    ],
)
def test_changed_setting_is_applied_once(run_cli, talk, option):
    noise = np.random.default_rng(0).normal(0, 0.01, 2 * SAMPLE_RATE)
    soundfile.write("in/a.wav", talk[: len(noise)] + noise, SAMPLE_RATE)
    run_cli(ENCODE, "--force")
    previous_output = OUTPUT.read_bytes()
    assert "that had other settings" in run_cli(f"{ENCODE} {option}").log
    run_cli(f"encode in/a.wav expected.vqs {option}")
    assert OUTPUT.read_bytes() == Path("expected.vqs").read_bytes() != previous_output
    assert "2 up to date" in run_cli(f"{ENCODE} {option}").log


@pytest.mark.slow
def test_codebook_is_identified_by_contents(run_cli, fixed_rate_codebook):
    fixed_rate_codebook.save("own.vqb")
    run_cli(ENCODE, "--codebook=own.vqb")
    os.rename("own.vqb", "moved.vqb")
    assert "2 up to date" in run_cli(ENCODE, "--codebook=moved.vqb").log
    os.remove("moved.vqb")
    vqspeech.train("in", config="classic", size=4).save("moved.vqb")
    assert "2 files encoded" in run_cli(ENCODE, "--codebook=moved.vqb").log


def test_manifest_survives_copies_renames_and_partial_runs(run_cli, monkeypatch):
    shutil.copytree("coded", "copy", copy_function=shutil.copyfile)
    os.rename("in", "moved")
    os.rename("copy/a.vqs", "copy/a.wav.vqs")
    with monkeypatch.context() as patch:
        patch.setattr(streams, "write_chunks", lambda *args: pytest.fail("encoded again"))
        assert "2 up to date" in run_cli("encode moved copy -u").log
    os.rename("copy/deep", "part")
    assert "1 file encoded" in run_cli("encode moved/deep part -u --bitrate 600").log


def test_manifest_stores_no_names_or_tags(run_cli, write_source):
    write_source("Zoe.wav", 8)
    run_cli(ENCODE, "--meta=speaker=Zoe")
    assert b"zoe" not in MANIFEST.read_bytes().lower()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:80] + (b"1" if data[80:81] == b"0" else b"0") + data[81:],
        lambda data: np.random.default_rng(0).bytes(1000),
    ],
)
def test_damaged_manifest_is_rebuilt(run_cli, damage):
    MANIFEST.write_bytes(damage(MANIFEST.read_bytes()))
    assert "2 up to date" in run_cli(ENCODE).log
    assert "2 files encoded" in run_cli(ENCODE, "--bitrate=600").log


def test_unwritable_manifest_is_a_warning(run_cli, write_source):
    MANIFEST.unlink()
    MANIFEST.mkdir()
    write_source("new.wav", 8)
    assert f"cannot write {MANIFEST}" in run_cli(ENCODE).log
    assert Path("coded/new.vqs").exists()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:50], lambda data: data[:50] + bytes(9) + data[59:]],
)
def test_damaged_output_is_repaired(run_cli, damage):
    expected = OUTPUT.read_bytes()
    OUTPUT.write_bytes(damage(expected))
    assert "1 file encoded" in run_cli(ENCODE).log
    assert OUTPUT.read_bytes() == expected


def test_damaged_output_of_an_earlier_recording_is_a_conflict(run_cli, write_source):
    OUTPUT.write_bytes(OUTPUT.read_bytes()[:-5])
    write_source("a.wav", 8)
    assert_conflict(run_cli, ENCODE)


def test_damaged_edit_is_a_conflict(run_cli):
    trim_output()
    OUTPUT.write_bytes(OUTPUT.read_bytes()[:-5])
    assert_conflict(run_cli, ENCODE)


def test_legacy_outputs_are_kept_and_never_reported_as_up_to_date(run_cli, legacy_archive):
    expected = read_outputs()
    for _ in range(2):
        log = run_cli(ENCODE).log
        assert "unknown settings" in log and "0 skipped, 2 kept" in log
    assert run_cli(ENCODE, "--bitrate=500").status == 1
    assert read_outputs() == expected


@pytest.mark.parametrize("change", ["edited output", "reused name", "edited source"])
def test_legacy_output_that_differs_is_a_conflict(run_cli, legacy_archive, write_source, change):
    if change == "edited output":
        trim_output()
    elif change == "reused name":
        write_source("a.wav", 8)
    else:
        samples, _ = soundfile.read("in/a.wav")
        samples[4000:4400] = 0
        soundfile.write("in/a.wav", samples, SAMPLE_RATE)
    expected = read_outputs()
    result = run_cli(ENCODE)
    assert result.status == 1
    assert sum(f"conflict: {OUTPUT} " in line for line in result.stderr_lines) == 1
    assert read_outputs() == expected


@pytest.mark.parametrize("is_renamed", [False, True])
def test_run_that_stops_at_the_rename_resumes(run_cli, monkeypatch, is_renamed):
    real_replace = os.replace

    def stop_at_rename(source, target):
        if is_renamed:
            real_replace(source, target)
        raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stop_at_rename)
        assert run_cli(ENCODE, "--bitrate=600", "--threads=1").status == 137
    assert "2 files encoded" in run_cli(ENCODE, "--bitrate=800").log
    assert OUTPUT.read_bytes() == encode_source(bitrate=800)


@pytest.fixture
def schedule_during_conversion(monkeypatch):
    def schedule_action(action):
        """Call `action` once, between the inspection of an output and the write that follows."""
        real_write = streams.write_chunks

        def write_after_action(target, chunks, *args):
            monkeypatch.setattr(streams, "write_chunks", real_write)

            def generate_chunks():
                yield from chunks
                action()

            real_write(target, generate_chunks(), *args)

        monkeypatch.setattr(streams, "write_chunks", write_after_action)

    return schedule_action


def test_edit_during_conversion_is_kept(run_cli, schedule_during_conversion):
    schedule_during_conversion(trim_output)
    assert "conflict" in run_cli(ENCODE, "--bitrate=600", "--threads=1", "-q").error
    assert vqspeech.describe(OUTPUT.read_bytes())["seconds"] < 1


def test_source_that_changes_during_conversion_is_not_recorded(
    run_cli, schedule_during_conversion, write_source
):
    OUTPUT.unlink()
    schedule_during_conversion(lambda: write_source("a.wav", 8))
    assert "in/a.wav changed while" in run_cli(ENCODE, "-q").error
    assert "1 file encoded" in run_cli(ENCODE).log
    assert OUTPUT.read_bytes() == encode_source()


def test_concurrent_runs_share_an_archive(run_cli, schedule_during_conversion):
    shutil.rmtree("coded")
    concurrent_logs = []
    schedule_during_conversion(lambda: concurrent_logs.append(run_cli(ENCODE, "--threads=1").log))
    assert "0 failed, 0 skipped, 2 up to date" in run_cli(ENCODE, "--threads=1").log
    assert "2 files encoded" in concurrent_logs[0]


def test_large_unchanged_files_are_not_hashed_again(run_cli, monkeypatch, write_source):
    monkeypatch.setattr(manifest, "MIN_CACHED_FILE_BYTES", 1 << 14)
    monkeypatch.setattr(manifest, "TIMESTAMP_RESOLUTION_NS", 0)
    real_fstat, real_hash_file, hashed_suffixes = os.fstat, manifest.hash_file, set()

    def stat_without_ctime(descriptor):
        """FAT and Windows do not update st_ctime on a write."""
        status = real_fstat(descriptor)
        return os.stat_result(status, {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": 0})

    def hash_and_log(path):
        hashed_suffixes.add(path.suffix)
        return real_hash_file(path)

    monkeypatch.setattr(os, "fstat", stat_without_ctime)
    run_cli(ENCODE)
    monkeypatch.setattr(manifest, "hash_file", hash_and_log)
    assert "2 up to date" in run_cli(ENCODE).log
    assert hashed_suffixes == {".vqs"}
    write_source("a.wav", 8)
    assert_conflict(run_cli, ENCODE)


@pytest.mark.parametrize("suffix", ["wav", "ogg"])
def test_decode_applies_settings_and_keeps_outputs_of_changed_sources(run_cli, suffix):
    command, output = f"{DECODE} --format {suffix}", Path(f"out/a.{suffix}")
    run_cli(ENCODE, "--meta=title=Tape")
    run_cli(command)
    assert "2 up to date" in run_cli(command).log
    os.remove("out/.vqspeech-decoded")
    command += " --sample-rate 16000"
    assert "2 files decoded" in run_cli(command).log
    assert soundfile.info(output).samplerate == 16000
    trim_output()
    assert_conflict(run_cli, command, output)
    assert "1 file decoded" in run_cli(command, "--force").log


def test_decode_keeps_legacy_and_edited_outputs(run_cli):
    run_cli(DECODE)
    os.remove("out/deep/.vqspeech-manifest")
    soundfile.write("out/a.wav", np.zeros(800), SAMPLE_RATE)
    expected = read_outputs("out")
    result = run_cli(DECODE, "--sample-rate=16000")
    assert any("out/a.wav may be an original" in line for line in result.stderr_lines)
    assert result.stderr_lines[-1].endswith("1 failed, 0 skipped, 1 kept")
    assert "kept out/a.wav" in run_cli(DECODE).log
    assert read_outputs("out") == expected


@pytest.mark.parametrize("options", ["--update", "--update --force"])
def test_decode_never_replaces_an_original(run_cli, options):
    expected = read_outputs("in")
    result = run_cli(f"decode coded in --quiet {options}")
    assert ["may be an original" in line for line in result.stderr_lines] == [True, True]
    assert read_outputs("in") == expected


def test_channel_is_a_setting_of_the_manifest(run_cli, talk):
    os.mkdir("stereo")
    channels = talk[: 4 * SAMPLE_RATE].reshape(2, -1)
    soundfile.write("stereo/a.wav", channels.T, SAMPLE_RATE, "FLOAT")
    for channel, samples in enumerate(channels, 1):
        command = f"encode stereo sides --update --channel {channel}"
        assert "1 file encoded" in run_cli(command).log
        assert Path("sides/a.vqs").read_bytes() == vqspeech.encode(samples, SAMPLE_RATE)
        assert "1 up to date" in run_cli(command).log
    assert "no channel 3" in run_cli("encode stereo/a.wav a.vqs --channel 3").error
    assert not Path("a.vqs").exists()
    assert "--raw and --channel" in run_cli("encode memo.wav a.vqs --raw 8000 --channel 1").error
