"""Translation of the Python arguments that library messages name into command-line flags."""

import os
import re
from collections.abc import Sequence
from itertools import product

# A key that ends in "=" also matches with a value, as in `sample_rate=48000`.
FLAGS_BY_PYTHON_SPELLING = {
    "bitrate=": "--bitrate",
    "channel=": "--channel",
    "codebook=": "--codebook",
    "config=": "--config",
    "decode_packets()": "decode --packets",
    "denoise=False": "--keep-noise",
    "depth=": "--depth",
    "device=": "--device",
    "floating=True": "--float",
    "force=True": "--force",
    "frame_ms=": "--frame-ms",
    "judges=True": "--judges",
    "max_bytes=": "--max-bytes",
    "max_packets=": "--max-packets",
    "packet_bytes=": "--packet-bytes",
    "packet_ms=": "--packet-ms",
    "salvage()": "decode --salvage",
    "sample_rate=": "--sample-rate",
    "segment_ms=": "--segment-ms",
    "track=": "--track",
}

_WORD_START = r"(?<![^\s(])"
_WORD_END = r"(?=[.,:;)]*(?:\s|$))"
_SPELLING_PATTERN = re.compile(rf"{_WORD_START}`(\w+(?:=|\(\)))([^`\s]*)`{_WORD_END}")


def translate_flags(message: str, arguments: Sequence[str]) -> str:
    """Return `message` with each backticked Python spelling replaced by its flag.

    A spelling is left unchanged inside a longer word, a quoted value, an existing path or one of
    the command-line `arguments`, because there it is the user's text.
    """

    def translate_match(match: re.Match[str]) -> str:
        flag = _get_flag(*match.groups())
        return flag if flag and not _is_user_text(match, arguments) else match[0]

    return _SPELLING_PATTERN.sub(translate_match, message)


def _get_flag(name: str, value: str) -> str | None:
    if name in FLAGS_BY_PYTHON_SPELLING:
        return " ".join([FLAGS_BY_PYTHON_SPELLING[name], value.strip('"')]).rstrip()
    return FLAGS_BY_PYTHON_SPELLING.get(name + value)


def _is_user_text(match: re.Match[str], arguments: Sequence[str]) -> bool:
    """Return whether any run of words that includes `match` comes from the user."""
    message = match.string
    starts = [each.start() for each in re.finditer(_WORD_START, message[: match.start()])]
    ends = [each.start() for each in re.compile(_WORD_END).finditer(message, match.end())]
    values = {*arguments, *(argument.partition("=")[2] for argument in arguments)}
    values |= set(map(os.path.normpath, values))
    for start, end in product(starts, ends):
        text = message[start:end]
        if text in values or re.fullmatch(r"'[^']*'|\"[^\"]*\"", text) or os.path.lexists(text):
            return True
    return False
