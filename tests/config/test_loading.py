from dataclasses import replace

import pytest

from vqspeech import VQSpeechError, load_config


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_config_file_overrides_keys_of_base(tmp_path, encoding, newline):
    path = tmp_path / "own.toml"
    path.write_text('base = "speaker"  # é\n\norder = 12\nframe_ms = 25\n', encoding, None, newline)
    assert load_config(path) == replace(load_config("speaker"), order=12, frame_ms=25.0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"oder = 12", "'oder': did you mean order"),
        (b"order = 1000", "order must be an integer from 1 to 48, not 1000"),
        (b'order = "12"', "order must be an integer"),
        (b"warp = nan", "warp must be a number"),
        (b"augment = 1", "augment must be true or false"),
        (b"[frontend]\norder = 12", "no section 'frontend'"),
        (b"power = 0,3", "not valid TOML.*line 1"),
        (b'base = "other"', "base must be one of"),
        (b"order = 48", "bands must be"),
        ("order = 12".encode("utf-16"), "save it as UTF-8"),
        (b"#" * 70_000, "larger than"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_invalid_config_error_names_file_and_cause(tmp_path, text, cause):
    (tmp_path / "own.toml").write_bytes(text)
    with pytest.raises(VQSpeechError, match=rf"own\.toml.*{cause}"):
        load_config(tmp_path / "own.toml")
