from pathlib import Path

import pytest

from vqspeech.batch.convert import assign_output_paths


@pytest.mark.parametrize(
    ("inputs", "existing", "expected"),
    [
        ("a.wav b.mp3", "", "a.vqs b.vqs"),
        ("a.wav a.mp3", "", "a.wav.vqs a.mp3.vqs"),
        ("a.wav A.mp3", "", "a.wav.vqs A.mp3.vqs"),
        ("a.wav", "a.wav.vqs a.mp3.vqs", "a.wav.vqs"),
        ("a.wav a.mp3 b.wav", "a.vqs", "- - b.vqs"),
        ("a.wav", "a.vqs a.wav.vqs", "-"),
        ("a.wav a.wav.mp3", "a.vqs a.wav.vqs", "a.vqs a.wav.vqs"),
        ("a.wav a.mp3 a.wav.mp3", "", "- a.mp3.vqs -"),
        ("a.wav A.WAV", "", "- -"),
        ("a a.wav", "a.vqs", "- -"),
        ("a a.wav", "a.vqs a.wav.vqs", "a.vqs a.wav.vqs"),
    ],
)
def test_output_names_are_stable_or_rejected(tmp_path, inputs, existing, expected):
    for name in existing.split():
        (tmp_path / name).touch()
    mirrored_paths = {Path(name): tmp_path / name for name in inputs.split()}
    outputs, errors = assign_output_paths(mirrored_paths, ".vqs")
    assert [
        outputs[file].name if file in outputs else "-" for file in mirrored_paths
    ] == expected.split()
    assert errors.keys() == mirrored_paths.keys() - outputs.keys()
    assert all(str(file) in reason for file, reason in errors.items())
