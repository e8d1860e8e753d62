"""A recording's tags and chapters: validation, selection and removal.

Tags are text values under lower-case keys. Chapters and cue points are titled time ranges.
"""

import re
import string
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypedDict

from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import is_number

Tags = Mapping[str, str]

# These keys are ordered first, so they are the last to be dropped when the byte budget is small.
MAIN_KEYS = ("title", "date", "speaker")
# Only these are copied by default. Any other, a comment included, may hold a location or a contact.
DEFAULT_KEYS = (*MAIN_KEYS, "album", "track", "disc", "genre", "language", "copyright")
# In a list of keys, this selects every tag.
ALL_TAGS = "all"

# The names that other formats use for the canonical keys, in order of preference.
_SYNONYMS = {
    "speaker": ("artist", "author", "performer"),
    "date": ("creationdate", "creation_time", "year"),
    "track": ("tracknumber",),
    "location": ("location.iso6709",),
}
_CANONICAL_KEYS = {synonym: key for key, synonyms in _SYNONYMS.items() for synonym in synonyms}
_VENDOR_PREFIX = re.compile(r"^com\.apple\.quicktime\.")
# These keys describe the source file's encoding, and would be wrong for any copy.
_TECHNICAL_KEY = re.compile(
    r"(major|minor|compatible)_(brand|version)s?|handler_name|vendor_id|duration.*|tlen|bps.*"
    r"|number_of_.*|_statistics.*|itun(smpb|norm|pgap)|gapless_playback|replaygain_.*|r128_.*"
    r"|time_reference|timecode|waveformatextensible.*|metadata_block_picture|coverart.*|isvbr"
)
# In a list of tag keys, this key selects or removes the chapters.
CHAPTERS_KEY = "chapters"
# Longer than any stream in a file, and at most 12 digits in milliseconds.
MAX_CHAPTER_SECONDS = 999_999_999
# The public form: `start` in seconds, and optionally `end` and `title`.
ChapterDicts = Iterable[Mapping[str, Any]]
# In a list of keys, this turns off the default copying.
NO_TAGS = "none"
_SPEAKER_KEY = re.compile(r"speaker|.*artist.*|author|performer")
_PERSON_KEY = re.compile(rf"{_SPEAKER_KEY.pattern}|.*composer.*")
# Shorter words of a name are initials and particles, which occur in unrelated text.
_MIN_NAME_WORD_LENGTH = 3
# C1 controls and U+FFFD: FFmpeg's result for text that is not in its declared encoding.
_UNDECODED_CHARACTER = re.compile("[\x80-\x9f\ufffd\udc80-\udcff]")


def check_tags(tags: Tags | None) -> dict[str, str]:
    """Validate a caller's `tags`, and return them with lower-case keys."""
    if not isinstance(tags, Mapping | None):
        raise VQSpeechError(f"tags must be a dict of text, not a {type(tags).__name__}")
    checked_tags = {}
    for key, value in (tags or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise VQSpeechError(f"a tag's key and value must be text, not {key!r}: {value!r}")
        if not _is_valid_key(key.strip()):
            raise VQSpeechError(f"a tag's key must be printable text with no '=', not {key!r}")
        if not is_storable_text(value):
            raise VQSpeechError(f"the tag {key} holds a NUL, or bytes that are not UTF-8 text")
        checked_tags[key.strip().lower()] = value
    # The source's `artist` is stored as `speaker`, so removing a synonym removes its canonical key.
    removed_keys = [
        _CANONICAL_KEYS[key]
        for key, value in checked_tags.items()
        if not value and key in _CANONICAL_KEYS
    ]
    return dict.fromkeys(removed_keys, "") | checked_tags


def drop_empty_tags(tags: Tags) -> dict[str, str]:
    """Return `tags` without those whose value is empty, which means that the tag is absent."""
    return {key: value for key, value in tags.items() if value}


def normalize_source_tags(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the non-technical tags among a demuxer's `fields`, under their canonical keys.

    If a key is repeated, its first value is used.
    """
    tags: dict[str, str] = {}
    for key, value in fields:
        key = _VENDOR_PREFIX.sub("", decode_tag_text(key).strip().lower())
        value = _strip_whitespace(value.replace("\0", " "))
        is_unset = not value or (key, value) == ("language", "und")
        if _is_valid_key(key) and not is_unset and not _TECHNICAL_KEY.fullmatch(key):
            tags.setdefault(key, value)
    tags = _canonicalize_keys(tags)
    return {key: tags[key] for key in MAIN_KEYS if key in tags} | tags


def select_default_tags(tags: Tags) -> dict[str, str]:
    """Return the `tags` that are copied by default."""
    return {key: value for key, value in tags.items() if key in DEFAULT_KEYS}


def select_named_tags(tags: Tags, keys: Iterable[str]) -> dict[str, str]:
    """Return the `tags` whose key is in `keys`, or all of them if `keys` contains "all"."""
    requested_keys = check_tags(dict.fromkeys(keys, ""))
    return {
        key: value
        for key, value in tags.items()
        if key in requested_keys or ALL_TAGS in requested_keys
    }


def is_storable_text(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)


def decode_tag_text(text: str) -> str:
    """Decode surrogate-escaped `text` as UTF-8, or else as Windows-1252, losing no byte."""
    data = text.encode(errors="surrogateescape")
    try:
        return data.decode()
    except UnicodeDecodeError:
        # Like Windows, map the five unassigned bytes to the code points of the same value.
        return "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in data)


def _strip_whitespace(text: str) -> str:
    """Strip `text`. If it is misdecoded, keep U+0085 and U+00A0, which are bytes of a character."""
    return text.strip(string.whitespace if _UNDECODED_CHARACTER.search(text) else None)


def _is_valid_key(key: str) -> bool:
    return bool(key) and key.isprintable() and "=" not in key


def _canonicalize_keys(tags: dict[str, str]) -> dict[str, str]:
    for canonical_key, synonyms in _SYNONYMS.items():
        if canonical_key not in tags and (
            synonym := next((key for key in synonyms if key in tags), None)
        ):
            tags = {canonical_key if key == synonym else key: value for key, value in tags.items()}
    # Drop duplicates under a synonym, which would otherwise survive the removal of `speaker`.
    return {
        key: value for key, value in tags.items() if tags.get(_CANONICAL_KEYS.get(key, "")) != value
    }


class Chapter(NamedTuple):
    """A titled time range. A cue point is a chapter whose `end_ms` equals its `start_ms`."""

    start_ms: int
    end_ms: int
    title: str = ""

    def shift(self, offset_ms: int) -> "Chapter":
        return Chapter(self.start_ms + offset_ms, self.end_ms + offset_ms, self.title)

    def clamp(self, min_ms: int, max_ms: int) -> "Chapter":
        start_ms, end_ms = (min(max(time_ms, min_ms), max_ms) for time_ms in self[:2])
        return Chapter(start_ms, end_ms, self.title)

    def to_dict(self) -> dict[str, Any]:
        return {"start": self.start_ms / 1000, "end": self.end_ms / 1000, "title": self.title}


def parse_chapters(chapters: ChapterDicts | None) -> tuple[Chapter, ...]:
    """Validate a caller's `chapters`, and return them sorted by start time."""
    if isinstance(chapters, str | bytes | Mapping) or not isinstance(chapters, Iterable | None):
        raise VQSpeechError(f"chapters must be a list of dicts, not a {type(chapters).__name__}")
    return tuple(sorted(map(_parse_chapter, chapters or ()), key=attrgetter("start_ms")))


def _parse_chapter(fields: Any) -> Chapter:
    if not isinstance(fields, Mapping) or "start" not in fields:
        raise VQSpeechError(f"a chapter must be a dict with a start in seconds, not {fields!r}")
    start, title = fields["start"], fields.get("title", "")
    end = fields.get("end", start)
    if not (is_number(start) and is_number(end) and 0 <= start <= end <= MAX_CHAPTER_SECONDS):
        raise VQSpeechError(
            f"a chapter needs 0 <= start <= end <= {MAX_CHAPTER_SECONDS} seconds, "
            f"not start={start!r} and end={end!r}"
        )
    if not isinstance(title, str) or not is_storable_text(title):
        raise VQSpeechError(f"a chapter's title must be UTF-8 text with no NUL, not {title!r}")
    return Chapter(round(1000 * start), round(1000 * end), title)


class MetadataArguments(TypedDict):
    """The metadata keyword arguments of `encode`."""

    tags: dict[str, str]
    source_tags: dict[str, str]
    chapters: list[dict[str, Any]]


class MetadataFilter:
    """Removes the tags and chapters whose keys have empty values in `changes`.

    An empty `speaker` also removes the other tags that name a person, and every tag or chapter
    title that contains a word of the speaker's name in `tag_sets`.
    """

    def __init__(self, changes: Tags, tag_sets: Iterable[Tags], file_name: str = "") -> None:
        self._changes, self._warning_prefix = changes, file_name and f"{file_name}: "
        self._removes_speaker = changes.get("speaker") == ""
        names = {
            _normalize_text(value)
            for tags in (tag_sets if self._removes_speaker else ())
            for key, value in tags.items()
            if value and _SPEAKER_KEY.fullmatch(key)
        }
        words = (word for name in names for word in re.findall(r"[^\W\d_]+", name))
        terms = names | {word for word in words if len(word) >= _MIN_NAME_WORD_LENGTH}
        # Not \b, which finds no boundary in scripts without spaces.
        pattern = f"(?<![a-z])(?:{'|'.join(map(re.escape, terms))})(?![a-z])"
        self._name_pattern = re.compile(pattern) if terms else None

    def filter_tags(self, tags: Tags) -> dict[str, str]:
        """Return the `tags` that are neither replaced nor removed."""
        kept_tags = {}
        for key, value in tags.items():
            if key in self._changes or (self._removes_speaker and _PERSON_KEY.fullmatch(key)):
                continue
            if self._contains_name(value):
                self._warn_removed(f"the tag {key}")
            else:
                kept_tags[key] = value
        return kept_tags

    def filter_chapters(self, chapters: Sequence[Chapter]) -> tuple[Chapter, ...]:
        if self._changes.get(CHAPTERS_KEY) == "":
            return ()
        kept_chapters = tuple(
            chapter._replace(title="") if self._contains_name(chapter.title) else chapter
            for chapter in chapters
        )
        if kept_chapters != tuple(chapters):
            self._warn_removed("each chapter title")
        return kept_chapters

    def _warn_removed(self, label: str) -> None:
        message = f"{self._warning_prefix}removed {label} that contains the speaker's name"
        warnings.warn(message, stacklevel=1)

    def _contains_name(self, text: str) -> bool:
        return bool(self._name_pattern and self._name_pattern.search(_normalize_text(text)))


@dataclass(frozen=True)
class SourceMetadata:
    """All tags and chapters of the file `name`, with non-UTF-8 bytes surrogate-escaped."""

    name: str = ""
    tags: Tags = field(default_factory=dict)
    chapters: Sequence[Chapter] = ()

    def select_tags(self, extra_keys: Iterable[str] = ()) -> dict[str, str]:
        """Return the tags that are copied by default, and those of `extra_keys`."""
        return self._decode_tags(
            select_default_tags(self.tags) | select_named_tags(self.tags, extra_keys)
        )

    def select_chapters(self) -> list[dict[str, Any]]:
        return self._decode_chapters(self.chapters)

    def select_for_encoding(self, copied_keys: Sequence[str], changes: Tags) -> MetadataArguments:
        """Return the default tags and those in `copied_keys`, with `changes` applied."""
        copies_defaults = NO_TAGS not in copied_keys
        copies_chapters = copies_defaults or select_named_tags({CHAPTERS_KEY: ""}, copied_keys)
        required_tags = select_named_tags(self.tags, copied_keys)
        metadata_filter = MetadataFilter(changes, [self.tags], self.name)
        candidates = (select_default_tags(self.tags) if copies_defaults else {}) | required_tags
        tags = self._decode_tags(metadata_filter.filter_tags(candidates))
        chapters = metadata_filter.filter_chapters(self.chapters if copies_chapters else ())
        return {
            "tags": {key: tags[key] for key in required_tags if key in tags} | dict(changes),
            "source_tags": {key: tags[key] for key in tags if key not in required_tags},
            "chapters": self._decode_chapters(chapters),
        }

    def _decode_tags(self, tags: Tags) -> dict[str, str]:
        for key, value in tags.items():
            if _UNDECODED_CHARACTER.search(value):
                self._warn_undecodable(f"the tag {key}", value)
        return {key: decode_tag_text(value) for key, value in tags.items()}

    def _decode_chapters(self, chapters: Sequence[Chapter]) -> list[dict[str, Any]]:
        for chapter in chapters:
            if _UNDECODED_CHARACTER.search(chapter.title):
                self._warn_undecodable(
                    f"the chapter title at {chapter.start_ms / 1000} s", chapter.title
                )
        return [
            chapter._replace(title=decode_tag_text(chapter.title)).to_dict() for chapter in chapters
        ]

    def _warn_undecodable(self, label: str, text: str) -> None:
        warnings.warn(
            f"{self.name}: {label} cannot be decoded as UTF-8, and was read as "
            f"{decode_tag_text(text)!r}, which may be wrong",
            stacklevel=1,
        )


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", decode_tag_text(text)).casefold()
