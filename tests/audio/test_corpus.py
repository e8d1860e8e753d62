import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from vqspeech.audio import find_audio
from vqspeech.audio.corpus import expand_paths
from vqspeech.errors import VQSpeechError
from vqspeech.utils.directories import walk_files

NAMES = ["NAME.WAV", "deep/er/timit.WAV", "my memo, é.flac"]


@pytest.fixture
def corpus_directory(tmp_path):
    root = tmp_path / "corpus"
    (root / "deep/er").mkdir(parents=True)
    for name, container in zip(NAMES, ["WAV", "NIST", "FLAC"], strict=True):
        soundfile.write(root / name, np.zeros(80), 8000, format=container)
    (root / "README.txt").write_text("Three recordings.\n")
    (root / "._NAME.WAV").write_bytes(b"\0\5\x16\7".ljust(4096, b"\0"))
    return root


def list_relative_names(corpus, directory):
    return [str(path.resolve().relative_to(directory)) for path in corpus.files]


def test_audio_is_detected_by_content_and_other_files_are_skipped(corpus_directory):
    os.mkfifo(corpus_directory / "fifo")
    (corpus_directory / "deep/loop").symlink_to(corpus_directory)
    corpus = find_audio(str(corpus_directory))
    assert list_relative_names(corpus, corpus_directory) == NAMES
    assert [path.name for path, _ in corpus.skipped] == ["._NAME.WAV", "README.txt", "fifo"]


def test_result_is_independent_of_path_order_duplicates_and_spelling(corpus_directory, monkeypatch):
    monkeypatch.chdir(corpus_directory)
    paths = [NAMES[2], "README.txt", corpus_directory / "deep", "deep/../NAME.WAV", Path(NAMES[0])]
    with pytest.warns(UserWarning, match="skipped README.txt"):
        assert list_relative_names(find_audio(paths), corpus_directory) == NAMES


def test_symlinked_directory_is_searched(corpus_directory, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/corpus").symlink_to(corpus_directory)
    assert list_relative_names(find_audio(tmp_path / "links"), corpus_directory) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "NAME.WAV\ndeep/er/timit.WAV\nmy memo, é.flac",
        "\ufeffNAME.WAV \r\n\r\n deep\\er\\timit.WAV\r\nmy memo, é.flac\r\n\r\n",
        "NAME.WAV\rdeep\r# NAME2.WAV\rmy memo, é.flac\r",
        '"NAME.WAV"\n"deep/er/timit.WAV"\n"my memo, é.flac"\n',
        'Takes,\n,\nspeaker,path\ndeep,NAME.WAV\nb,deep/er/timit.WAV\nc,"my memo, é.flac"\n,\n',
        "sep=;\npath;s\nNAME.WAV;1,5\ndeep/er/timit.WAV;2\nmy memo, é.flac;3\n;\n",
        "NAME.WAV\ndeep/er/timit.WAV\nmy memo, e\u0301.flac",
        "NAME.WAV\t\t\ndeep/er/timit.WAV\tx\t\nmy memo, é.flac\t\t\n",
    ],
)
@pytest.mark.parametrize("name", ["list.csv", "list"])
def test_common_file_list_dialects_are_parsed(corpus_directory, text, name):
    (corpus_directory / name).write_bytes(text.encode())
    assert list_relative_names(find_audio(corpus_directory / name), corpus_directory) == NAMES


def test_list_entries_fall_back_to_working_directory(corpus_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(corpus_directory)
    (tmp_path / "list.txt").write_text("\n".join(NAMES), "utf-8")
    assert list_relative_names(find_audio(tmp_path / "list.txt"), corpus_directory) == NAMES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"NAME.WAV\ngone.wav\n", "line 2: there is no 'gone.wav'"),
        (b"gone.wav,1\nNAME.WAV,2\n", "line 1: there is no 'gone.wav'"),
        (b"NAME.WAV\ngone\n", "line 2"),
        (b"gone.wav\n", "line 1"),
        (b"depe\nNAME.WAV\n", "line 1: there is no 'depe'"),
        (b"file,who\ngone,a\nNAME.WAV,b\n", "line 2: there is no 'gone'"),
        (b"file,who\n,a\nNAME.WAV,b\n", "line 2: the column of files is empty"),
        (b"bad take, NAME.WAV\nNAME.WAV\n", "line 1"),
        (b"id,file\n1,NAME.WAV\n2,\n", "line 3: the column of files is empty"),
        (b"id,file\n1,NAME.WAV\nNAME.WAV,2\n", "ambiguous: columns 1 and 2"),
        (b"noisy,clean\ngone.wav,NAME.WAV\n", "ambiguous: columns 1 and 2"),
        (b"text,file\nREADME.txt,gone.wav\n", "line 2: there is no 'gone.wav'"),
        ("NAME.WAV\n".encode("utf-16"), "save the list as UTF-8"),
        ("my memo, é.flac\n".encode("cp1252"), "save the list as UTF-8"),
        (b"", "no audio"),
        (b"list.txt\n", "no audio"),
    ],
)
def test_invalid_file_list_error_states_cause(corpus_directory, data, cause):
    (corpus_directory / "list.txt").write_bytes(data)
    with pytest.raises(VQSpeechError, match=cause):
        find_audio(corpus_directory / "list.txt")


def test_empty_directory_and_missing_path_are_rejected(tmp_path):
    with pytest.raises(VQSpeechError, match="no audio"):
        find_audio(tmp_path)
    with pytest.raises(VQSpeechError, match="gone: no such file"):
        find_audio(tmp_path / "gone")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NAME.WAV\n# bad take, deep/er/timit.WAV", NAMES[:1]),
        ("id,file\n1,NAME.WAV\n#2,deep/er/timit.WAV", NAMES[:1]),
        ("NAME.WAV\n  #deep/er/timit.WAV", NAMES[:1]),
        ("text,file\nREADME.txt,NAME.WAV", NAMES[:1]),
        ("NAME.WAV,a\nNAME.WAV,see abc.net.au\ndeep/er/timit.WAV,c", NAMES[:2]),
        ("File name\nNAME.WAV", NAMES[:1]),
        ('"deep"\nNAME.WAV', NAMES[:2]),
        ("deep\\er,\nNAME.WAV,", NAMES[:2]),
        ('NAME.WAV\t"Well, she said\ndeep/er/timit.WAV\tno', NAMES[:2]),
    ],
)
def test_file_list_returns_only_the_audio_column(corpus_directory, text, expected):
    (corpus_directory / "list.txt").write_text(text)
    corpus = find_audio(corpus_directory / "list.txt")
    assert (list_relative_names(corpus, corpus_directory), corpus.skipped) == (expected, ())


def test_file_name_starting_with_hash_is_not_a_comment(corpus_directory):
    (corpus_directory / "NAME.WAV").rename(corpus_directory / "#1.wav")
    (corpus_directory / "list.txt").write_text("#1.wav\ndeep\n")
    assert list_relative_names(find_audio(corpus_directory / "list.txt"), corpus_directory) == [
        "#1.wav",
        NAMES[1],
    ]


@pytest.mark.parametrize("use_file_list", [False, True])
def test_only_unreadable_recordings_cause_warnings(corpus_directory, tmp_path, use_file_list):
    (corpus_directory / "empty.wav").touch()
    (corpus_directory / "memo").write_bytes(b"\0\0\0\x10ftypM4A \0\0\0\0")
    (corpus_directory / "photo").write_bytes(b"\0\0\0\x10ftypheic\0\0\0\0")
    os.mkfifo(corpus_directory / "pipe.wav")
    (tmp_path / "list.txt").write_text("corpus")
    path_argument = tmp_path / "list.txt" if use_file_list else corpus_directory
    with pytest.warns(UserWarning) as caught:
        assert list_relative_names(find_audio(path_argument), corpus_directory) == NAMES
    warning_prefixes = [str(warning.message).partition(": ")[0] for warning in caught]
    assert warning_prefixes == [
        f"skipped {corpus_directory / name}" for name in ("empty.wav", "memo")
    ]
    expanded_names = {
        str(path.relative_to(corpus_directory)) for path in expand_paths(path_argument)
    }
    assert expanded_names == {*NAMES, "empty.wav", "memo"}


def test_list_of_missing_files_warns_when_other_recordings_exist(corpus_directory):
    (corpus_directory / "list.txt").write_text("gone.wav\n")
    with pytest.warns(UserWarning, match="list.txt: line 1"):
        find_audio([corpus_directory / "list.txt", corpus_directory / "NAME.WAV"])


def test_internal_hidden_files_are_ignored(corpus_directory):
    before = find_audio(corpus_directory)
    (corpus_directory / ".vqspeech-decoded").write_text("00\n")
    (corpus_directory / ".vqspeech-ready").mkdir()
    for name in (".vqspeech-0a.part", ".vqspeech-ready/a.wav"):
        soundfile.write(corpus_directory / name, np.zeros(80), 8000, format="WAV")
    assert find_audio(corpus_directory) == before


def list_walked_paths(corpus_directory, **options):
    return [
        str(path.relative_to(corpus_directory)) for path in walk_files(corpus_directory, **options)
    ]


def test_walk_follows_directory_aliases_and_prunes_only_cycles(tmp_path):
    (tmp_path / "real/deep").mkdir(parents=True)
    (tmp_path / "real/deep/a").touch()
    (tmp_path / "alias").symlink_to("real")
    (tmp_path / "real/deep/loop").symlink_to(tmp_path)
    assert list_walked_paths(tmp_path) == ["alias/deep/a", "real/deep/a"]
    assert list_walked_paths(tmp_path, skip_visited=True) == ["alias/deep/a"]


def test_walk_follows_all_symlinks_to_one_directory(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a").touch()
    for number in range(99):
        (tmp_path / f"alias{number}").symlink_to("real")
    assert len(list_walked_paths(tmp_path)) == 100


def test_walk_bounds_exponential_symlink_paths_and_finds_all_files(tmp_path):
    for level in range(25):
        (tmp_path / str(level)).mkdir()
        (tmp_path / f"{level}/a").touch()
        for link in ("left", "right"):
            (tmp_path / f"{level}/{link}").symlink_to(f"../{level + 1}")
    with pytest.warns(UserWarning, match="other paths"):
        paths = list_walked_paths(tmp_path)
    assert len(paths) < 5000
    assert {f"{level}/a" for level in range(25)} <= set(paths)
