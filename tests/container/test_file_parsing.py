"""The parser of metadata entries, compared with the grammar in docs/formats.md."""

import re
from random import Random

from vqspeech.audio.metadata import Chapter
from vqspeech.codec.file_headers import parse_tags
from vqspeech.container.file_format import MetadataHeader

FRAGMENTS = [b"=c", b"=f", b"=p", b"=", b"+", b" ", b"7", b"012345", b"key", b"\n", b"\xff"]
FRAGMENTS += ["é".encode(), "\u00a0".encode()]


def parse_with_regular_expressions(data):
    tags, chapters, counts = {}, [], {"f": 0, "p": 0}
    for entry in data.decode(errors="replace").split("\0"):
        key, _, value = entry.partition("=")
        if key.strip() and key.isprintable():
            tags[key] = value
        elif match := re.fullmatch(r"=c(\d{1,12})(?:\+(\d{1,12}))? (.*)", entry, re.DOTALL):
            chapters.append(Chapter(int(match[1]), int(match[1]) + int(match[2] or 0), match[3]))
        elif match := re.fullmatch(r"=([fp])(\d{1,12})", entry):
            counts[match[1]] = int(match[2])
    return MetadataHeader(tags, 0, b"", tuple(chapters), counts["f"], counts["p"])


def test_random_entries_match_the_grammar():
    rng, chapter_count = Random(0), 0
    weights = [1, 1, 1, 1, 4, 4, 8, 8, 1, 1, 1, 1, 1]
    for _ in range(3000):
        data = b"\0".join(
            rng.choice(FRAGMENTS[:6])
            + b"".join(rng.choices(FRAGMENTS, weights, k=rng.randrange(7)))
            for _ in range(rng.randrange(6))
        )
        expected = parse_with_regular_expressions(data)
        assert parse_tags(data) == expected
        chapter_count += len(expected.chapters)
    assert chapter_count > 50
