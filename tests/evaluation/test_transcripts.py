import pytest

from vqspeech import VQSpeechError
from vqspeech.audio.file_list import read_file_list
from vqspeech.audio.recordings import Recording
from vqspeech.evaluation.inputs import attach_transcripts
from vqspeech.evaluation.metrics import NEURAL_METRIC_KEYS

TEXT = "He wasn’t, he said, ill."


@pytest.fixture
def recordings(tmp_path):
    paths = [tmp_path / "a.wav", tmp_path / "é.wav"]
    for path in paths:
        path.touch()
    return list(map(Recording.from_source, paths))


@pytest.fixture
def read_table(tmp_path, recordings):
    def read_transcripts(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        annotated = attach_transcripts(recordings, NEURAL_METRIC_KEYS, tmp_path / "table.csv", [])
        return [recording.transcript for recording in annotated]

    return read_transcripts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"\ufeff{TEXT}"),
        ("7-1.trans.txt", f"b OTHER\na {TEXT}\n"),
        ("manifest.tsv", f"path\ttranscript\na.wav\t{TEXT}\n"),
        ("metadata.csv", f'\ufeffText,file_name\r\n"{TEXT}",a.wav\r\n'),
        ("list.csv", f"file;sentence\na.wav;{TEXT}\n"),
    ],
)
def test_transcript_is_found_in_recording_directory(tmp_path, recordings, name, text):
    (tmp_path / name).write_bytes(text.encode())
    annotated = attach_transcripts(recordings, NEURAL_METRIC_KEYS, None, [tmp_path / name])
    assert [recording.transcript for recording in annotated] == [TEXT, None]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("path,text\na.wav,The best of us, they say\né.wav,two", "The best of us, they say"),
        ('path,text,\n"a.wav",In 1974, 1,000 came,\né.wav,two,', "In 1974, 1,000 came"),
        ("text,path\nOf us, they say,a.wav\ntwo,é.wav", "Of us, they say"),
        ('path,text\na.wav,"Well, she said\né.wav,two', "Well, she said"),
        ('path,text\na.wav,"Well\né.wav,"two"', "Well"),
        ('path\ttext\tage\na.wav\t"Well, no\t30\né.wav\ttwo\t40', "Well, no"),
        ('path,text\na.wav,"One,\r\nmore"\né.wav,two', "One,\nmore"),
        ("Takes\n\nsep=;\nFile name;Text\n# note\na.wav; one \n;\ne\u0301.wav;two", "one"),
    ],
)
def test_table_yields_complete_transcripts(read_table, table, expected):
    assert read_table(table) == [expected, "two"]


def test_long_transcript_is_not_truncated(read_table):
    text = "word " * 20_000 + "end"
    assert read_table(f"path,text\na.wav,{text}") == [text, None]


def test_file_list_reads_the_same_rows(tmp_path, recordings):
    (tmp_path / "table.csv").write_text('path,text\na.wav,"One,\nmore"\né.wav,"two', "utf-8")
    assert read_file_list(tmp_path / "table.csv") == [each.source for each in recordings]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,text\na.wav,one\ne.wav,two", "line 3: there is no 'e.wav'"),
        ("path,text\na.wav,one\n,two", "line 3: the column of files is empty"),
        ("path,text\nb.wav,one", "name none.*line 2: there is no 'b.wav'"),
        ("path,text\na.wav,one\n./a.wav,two", "line 3: './a.wav' has a different transcript"),
        ("path,text,speaker\na.wav,Of us, they say,Lee", "line 2: 4 cells under 3 headings"),
        ("path,text\na.wav,\né.wav,", "non-empty transcript"),
        ("path,text\na.wav,one\né\0.wav,two", "line 3: there is no"),
        ("a.wav,one", "no row has the headings"),
        pytest.param("path,text\na.wav," + "word " * 30_000, "line 2: .*limit", id="long"),
    ],
)
def test_invalid_table_is_an_error_that_names_the_cause(read_table, table, message):
    with pytest.raises(VQSpeechError, match=message):
        read_table(table)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encoding_is_an_error(read_table, encoding):
    with pytest.raises(VQSpeechError, match=r"table\.csv: not UTF-8"):
        read_table(f"path,text\na.wav,{TEXT}", encoding)


def test_unknown_name_is_a_warning_if_every_recording_has_a_row(read_table):
    with pytest.warns(UserWarning, match="line 3: there is no 'b.wav'"):
        assert read_table("path,text\na.wav,one\nb.wav,x\né.wav,two") == ["one", "two"]


def test_unknown_name_in_a_discovered_table_is_a_warning(tmp_path, recordings):
    (tmp_path / "table.csv").write_text("path,text\na.wav,one\ne.wav,two")
    with pytest.warns(UserWarning, match="line 3: there is no 'e.wav'"):
        annotated = attach_transcripts(
            recordings, NEURAL_METRIC_KEYS, None, [tmp_path / "table.csv"]
        )
    assert [recording.transcript for recording in annotated] == ["one", None]


def test_mapping_names_are_checked():
    recordings = [Recording.from_source("a.wav", "first"), Recording.from_source("b.wav", "second")]
    annotated = attach_transcripts(recordings, NEURAL_METRIC_KEYS, {"second": TEXT}, [])
    assert [recording.transcript for recording in annotated] == [None, TEXT]
    with pytest.raises(VQSpeechError, match="no recording 'secnod'"):
        attach_transcripts(recordings, NEURAL_METRIC_KEYS, {"first": TEXT, "secnod": TEXT}, [])
    with pytest.raises(VQSpeechError, match="name none"):
        attach_transcripts(recordings, NEURAL_METRIC_KEYS, {"third": TEXT}, [])
