"""Reading and writing of the tags and chapters of audio and video files.

For uncompressed formats, libsndfile writes a few fixed fields. A compressed file is copied with a
new tag block, because FFmpeg's muxers rename `comment` and write invalid keys and dates.
"""

import os
import shutil
import warnings
from collections.abc import Sequence
from typing import Any, BinaryIO

from vqspeech.audio import id3, riff, vorbis_comments
from vqspeech.audio.metadata import (
    MAX_CHAPTER_SECONDS,
    Chapter,
    SourceMetadata,
    Tags,
    normalize_source_tags,
)
from vqspeech.audio.probe import RandomAccessFile
from vqspeech.errors import VQSpeechError

_Fields = list[tuple[str, str]]
_AIFF_FIELDS = ("title", "artist", "copyright")
_STANDARD_FIELDS = (*_AIFF_FIELDS, "date", "album", "genre", "track")
# By container: the fields other than the comment, and the maximum bytes that libsndfile preserves
# in each.
_SNDFILE_FIELDS = {
    "WAV": (_STANDARD_FIELDS, 2000),
    "RF64": (_STANDARD_FIELDS, 2000),
    "CAF": (_STANDARD_FIELDS, 1000),
    "AIFF": (_AIFF_FIELDS, 2000),
}


def read_metadata(file: RandomAccessFile, track: int | None, name: str) -> SourceMetadata:
    """Return all tags and chapters of `file`, and restore its position for any other reader."""
    position = os.lseek(file.descriptor, 0, os.SEEK_CUR)
    try:
        # Most WAV files have no tags, and FFmpeg is slow to import.
        fields, chapters = (
            ([], []) if riff.is_untagged_wav(file) else _read_with_ffmpeg(file, track)
        )
        # FFmpeg extends each WAV cue point to the next one, and ignores AIFF markers.
        chapters = sorted(riff.read_cue_points(file) or riff.read_markers(file) or chapters)
        return SourceMetadata(name, normalize_source_tags(fields), chapters)
    finally:
        os.lseek(file.descriptor, position, os.SEEK_SET)


def _read_with_ffmpeg(file: RandomAccessFile, track: int | None) -> tuple[_Fields, list[Chapter]]:
    from vqspeech.audio.ffmpeg import open_container

    with open(file.descriptor, "rb", buffering=0, closefd=False) as unnamed_file:
        try:
            container = open_container(unnamed_file, ignore_length=False)
        except VQSpeechError:
            # The format is one that only libsndfile supports.
            return [], []
        with container:
            # Ogg stores tags on the stream, not on the container.
            streams = container.streams.audio[(track or 1) - 1 :][:1]
            tag_sets = container.metadata, *(stream.metadata for stream in streams)
            fields = [field for tags in tag_sets for field in tags.items()]
            chapters = list(map(_convert_chapter, container.chapters()))
        return _separate_description(fields, unnamed_file), chapters


def _convert_chapter(chapter: Any) -> Chapter:
    start_ms, end_ms = (
        round(1000 * chapter[key] * chapter["time_base"]) for key in ("start", "end")
    )
    title = chapter["metadata"].get("title", "")
    return Chapter(start_ms, max(start_ms, end_ms), title).clamp(0, 1000 * MAX_CHAPTER_SECONDS)


def _separate_description(fields: _Fields, file: BinaryIO) -> _Fields:
    """Undo FFmpeg's merging of the Vorbis fields COMMENT and DESCRIPTION into `comment`."""
    file.seek(0)
    vendor, vorbis_fields = vorbis_comments.read_comments(file)
    values = {
        key: ";".join(value for name, value in vorbis_fields if name == key)
        for key in ("comment", "description")
    }
    # FFmpeg also writes `comment` as DESCRIPTION.
    if not values["description"] or (
        vendor.startswith(("Lavf", "ffmpeg")) and not values["comment"]
    ):
        return fields
    return [field for field in fields if field[0].lower() != "comment"] + list(values.items())


def map_tags_to_sndfile_fields(tags: Tags, container: str, name: str) -> dict[str, str]:
    """Return libsndfile's field values for `tags`. A tag with no field is a line of the comment."""
    if container not in _SNDFILE_FIELDS:
        return {}
    keys, max_bytes = _SNDFILE_FIELDS[container]
    fields: dict[str, str] = {}
    omitted_keys = []
    for key, value in sorted(
        _rename_speaker_to_artist(tags).items(), key=lambda tag: tag[0] != "comment"
    ):
        if key in keys or key == "comment":
            field, text = "tracknumber" if key == "track" else key, value
        else:
            field, text = "comment", f"{fields.get('comment', '')}\n{key}={value}".lstrip("\n")
        if len(text.encode()) <= max_bytes:
            fields[field] = text
        else:
            omitted_keys.append(key)
    if omitted_keys:
        warnings.warn(
            f"{name}: the tags {', '.join(omitted_keys)} are too long for this format; "
            ".flac keeps them",
            stacklevel=1,
        )
    return fields


def select_writable_chapters(
    chapters: Sequence[Chapter], container: str, sample_rate: int, name: str
) -> tuple[Chapter, ...]:
    """Return the `chapters` that can be written to `container`, and warn of any others."""
    writable: Sequence[Chapter] = ()
    max_cue_ms = 1000 * riff.MAX_CUE_SAMPLE // sample_rate
    if container in ("WAV", "RF64"):
        writable = [chapter for chapter in chapters if chapter.end_ms <= max_cue_ms]
    elif container == "AIFF":
        writable = [
            chapter
            for chapter in chapters[: riff.MAX_MARKER_COUNT]
            if chapter.start_ms <= max_cue_ms and len(chapter.title.encode()) <= riff.MAX_NAME_BYTES
        ]
    elif container == "MP3":
        writable = [chapter for chapter in chapters if chapter.end_ms <= id3.MAX_CHAPTER_MS]
    elif container in ("FLAC", "OGG"):
        writable = chapters[: vorbis_comments.MAX_CHAPTER_COUNT]
    if omitted_count := len(chapters) - len(writable):
        warnings.warn(
            f"{name}: {omitted_count} of {len(chapters)} chapters were not written to this "
            f"{container} file; .wav and .mp3 hold the most",
            stacklevel=1,
        )
    return tuple(writable)


def _copy_flac(source: BinaryIO, target: BinaryIO, tags: Tags, chapters: Sequence[Chapter]) -> None:
    comments = vorbis_comments.pack_comments(_rename_speaker_to_artist(tags), chapters)
    vorbis_comments.copy_flac(source, target, comments)


def _copy_ogg(source: BinaryIO, target: BinaryIO, tags: Tags, chapters: Sequence[Chapter]) -> None:
    comments = vorbis_comments.pack_comments(_rename_speaker_to_artist(tags), chapters)
    vorbis_comments.copy_ogg(source, target, comments)


def _copy_mp3(source: BinaryIO, target: BinaryIO, tags: Tags, chapters: Sequence[Chapter]) -> None:
    target.write(id3.pack_tag(_rename_speaker_to_artist(tags), chapters))
    shutil.copyfileobj(source, target)


# By libsndfile container name: a function that copies an untagged file and adds tags and chapters.
TAG_WRITERS = {"FLAC": _copy_flac, "OGG": _copy_ogg, "MP3": _copy_mp3}


def _rename_speaker_to_artist(tags: Tags) -> Tags:
    """Rename `speaker` to `artist`, which media players display, unless `artist` is present."""
    if "artist" in tags:
        return tags
    return {"artist" if key == "speaker" else key: value for key, value in tags.items()}
