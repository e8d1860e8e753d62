"""Selection of a new file's metadata, and allocation of bytes to it from the segments' budgets.

*Required* tags, which the caller passes as `tags`, are always stored. *Optional* tags, which come
from the source file, are stored if they cost little. Chapters have priority over optional tags,
and may use a larger fraction of the bytes.

A segment's *surplus* is the part of its payload budget above `MIN_PAYLOAD_BITRATE`. Metadata is
only ever allocated from the surplus.
"""

import math
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Self

from vqspeech.audio.metadata import (
    Chapter,
    ChapterDicts,
    MetadataFilter,
    Tags,
    check_tags,
    drop_empty_tags,
    parse_chapters,
)
from vqspeech.codebook import Codebook
from vqspeech.codec.arguments import serialize_embedded_codebook
from vqspeech.codec.options import EncoderSettings
from vqspeech.container.constants import MAX_TAG_BYTES
from vqspeech.container.file_format import MetadataHeader
from vqspeech.core.budget import (
    MIN_PAYLOAD_BITRATE,
    MIN_RATE_LIMITED_SECONDS,
    compute_payload_bytes,
)
from vqspeech.core.layout import SegmentLayout
from vqspeech.core.segment_encoder import SampleRange, SegmentInput
from vqspeech.errors import VQSpeechError

# Tags get this fraction of each segment's surplus, unless the required tags need more.
DEFAULT_TAG_FRACTION = 0.05
# Chapters get at most this fraction of the total surplus.
MAX_CHAPTER_FRACTION = 0.25
# Metadata gets at most this fraction of a segment's surplus while the total duration is unknown.
_MAX_STREAMING_FRACTION = 0.5
# A shorter recording stores no optional tags.
_MIN_OPTIONAL_TAG_SECONDS = 15
# At most this much input is buffered in order to spread the cost of required tags evenly.
_MAX_LOOK_AHEAD_SECONDS = 120


class MetadataRequest(NamedTuple):
    """The metadata to store in a file. `codebook` is a serialized codebook to embed, or empty."""

    required_tags: Tags
    optional_tags: Tags
    codebook: bytes
    chapters: tuple[Chapter, ...]

    @classmethod
    def from_arguments(
        cls,
        tags: Tags | None,
        source_tags: Tags | None,
        chapters: ChapterDicts | None,
        embedded_codebook: Codebook | None,
    ) -> Self:
        """Validate the metadata arguments of `encode`, and return them as a request."""
        required_tags, optional_tags = check_tags(tags), drop_empty_tags(check_tags(source_tags))
        metadata_filter = MetadataFilter(required_tags, [optional_tags])
        return cls(
            drop_empty_tags(required_tags),
            metadata_filter.filter_tags(optional_tags),
            b"" if embedded_codebook is None else serialize_embedded_codebook(embedded_codebook),
            metadata_filter.filter_chapters(parse_chapters(chapters)),
        )

    def compute_cost(self, tags: Tags) -> int:
        """Return the number of bytes that `tags` and the chapters add to a file."""
        return len(MetadataHeader(tags, chapters=self.chapters).pack())

    def compute_required_tag_cost(self) -> int:
        """Return the number of bytes that the required tags alone add to a file."""
        return len(MetadataHeader(self.required_tags).pack())

    def compute_chapter_cost(self) -> int:
        """Return the number of bytes that the chapters add to the required tags."""
        return self.compute_cost(self.required_tags) - self.compute_required_tag_cost()

    def fit_chapters(self, max_bytes: float) -> Self:
        """Drop the titles, and then the chapters, until they add at most `max_bytes`."""
        capacity = self.compute_required_tag_cost() + max_bytes
        if not self.chapters or self._can_fit(self.required_tags, capacity):
            return self
        untitled = self._replace(chapters=tuple(each._replace(title="") for each in self.chapters))
        keeps_times = untitled._can_fit(self.required_tags, capacity)
        chapter_bytes = len(MetadataHeader(chapters=self.chapters).pack_entries())
        warnings.warn(
            f"left out {'the titles of ' * keeps_times}{len(self.chapters)} chapter(s), which need "
            f"{chapter_bytes} bytes: the bit rate, the byte budget or the format leaves them "
            f"{min(max_bytes, MAX_TAG_BYTES):.0f}",
            stacklevel=1,
        )
        return untitled if keeps_times else self._replace(chapters=())

    def fit_optional_tags(self, capacity: float) -> Self:
        """Drop the optional tags that `select_tags` would not select for `capacity` bytes."""
        tags = self.select_tags(capacity)
        optional_tags = {key: value for key, value in tags.items() if key in self.optional_tags}
        return self._replace(optional_tags=optional_tags)

    def select_tags(self, capacity: float) -> Tags:
        """Return the required tags, and each optional tag that still fits in `capacity` bytes."""
        tags = dict(self.required_tags)
        for key, value in self.optional_tags.items():
            if self._can_fit(extended_tags := tags | {key: value}, capacity):
                tags = extended_tags
        return tags

    def pack_header(self, capacity: float) -> bytes:
        """Return the metadata header, with the tags that `select_tags` gives for `capacity`."""
        return MetadataHeader(self.select_tags(capacity), 0, self.codebook, self.chapters).pack()

    def _can_fit(self, tags: Tags, capacity: float) -> bool:
        entry_bytes = len(MetadataHeader(tags, chapters=self.chapters).pack_entries())
        return entry_bytes <= MAX_TAG_BYTES and self.compute_cost(tags) <= capacity


class MetadataBitBudget:
    """Deducts the metadata's bytes from the first segments, so that a file meets its bit rate.

    The duration of a stream is not known in advance, so its records are buffered until the metadata
    is fully allocated. Like a segment's budget, each deduction depends only on segment positions.
    """

    def __init__(
        self, request: MetadataRequest, settings: EncoderSettings, layout: SegmentLayout
    ) -> None:
        self._tables, self._layout = settings.tables.layout, layout
        self._sample_rate = settings.codebook.config.sample_rate
        self._allocated_bytes = 0
        self._required_fraction, self._chapter_fraction = _MAX_STREAMING_FRACTION, 0.0
        self._is_fixed_rate = settings.codebook.config.fixed_rate
        if self._is_fixed_rate and settings.bitrate:
            if request.required_tags:
                raise VQSpeechError(
                    "a fixed-rate codebook cannot make room for tags: omit the bit rate"
                )
            request = request.fit_chapters(0)._replace(optional_tags={})
        self._set_request(request.fit_chapters(math.inf))

    def plan_allocation(
        self, batches: Iterator[list[SegmentInput]], *, is_live: bool
    ) -> Iterator[list[SegmentInput]]:
        """Read enough of `batches` to choose the metadata's fraction, and return all of them."""
        if not self._target_bytes:
            return batches
        buffered_batches, sample_ranges = [], list[SampleRange]()
        for batch in batches:
            buffered_batches.append(batch)
            for segment_input in batch:
                sample_ranges.append(segment_input.sample_range)
                if self._has_enough_look_ahead(sample_ranges, is_live):
                    self._set_fractions(sample_ranges)
                    return chain(buffered_batches, batches)
        raise AssertionError("batches ended without a segment marked is_last")

    def allocate_payload_bytes(self, sample_range: SampleRange) -> int:
        """Return a segment's payload budget after its deduction. Call once for each, in order."""
        surplus = self._compute_surplus(sample_range)
        required_deduction = min(
            math.ceil(self._required_fraction * surplus),
            self._required_bytes - self._allocated_bytes,
        )
        # The chapters' fraction is added, so that they do not displace the optional tags.
        default_deduction = math.ceil((DEFAULT_TAG_FRACTION + self._chapter_fraction) * surplus)
        deduction = min(
            max(required_deduction, default_deduction), self._target_bytes - self._allocated_bytes
        )
        self._allocated_bytes += deduction
        payload_bytes = compute_payload_bytes(self._tables, self._layout, *sample_range)
        return payload_bytes if self._is_fixed_rate else payload_bytes - deduction

    def prepend_header(self, records: Iterable[bytes]) -> Iterator[bytes]:
        """Yield `records` with the metadata header before the first, once it is allocated."""
        records, buffered_records = iter(records), []
        for record in records:
            buffered_records.append(record)
            if self._allocated_bytes == self._target_bytes:
                break
        buffered_records[0] = self.pack_header() + buffered_records[0]
        yield from chain(buffered_records, records)

    def pack_header(self) -> bytes:
        """Return the metadata header with the tags that fit in the bytes allocated so far."""
        if self._allocated_bytes < self._required_bytes:
            # The recording may end before its last chapter starts.
            chapter_bytes = self._allocated_bytes - self._request.compute_required_tag_cost()
            self._set_request(self._request.fit_chapters(max(chapter_bytes, 0)))
        if self._allocated_bytes < self._required_bytes:
            raise VQSpeechError(
                f"the tags take {self._required_bytes} bytes, and the bit rate leaves them "
                f"{self._allocated_bytes}: shorten them, or raise the bit rate"
            )
        return self._request.pack_header(self._allocated_bytes)

    def _set_request(self, request: MetadataRequest) -> None:
        self._request = request
        # A fixed-rate file has no maximum bit rate, so its metadata is simply added.
        self._required_bytes = (
            0 if self._is_fixed_rate else request.compute_cost(request.required_tags)
        )
        self._target_bytes = request.compute_cost(request.select_tags(math.inf))

    def _has_enough_look_ahead(self, sample_ranges: list[SampleRange], is_live: bool) -> bool:
        seconds = sample_ranges[-1].end / self._sample_rate
        # Live output allocates its metadata faster, to reduce the initial delay.
        live_fraction = MAX_CHAPTER_FRACTION if self._request.chapters else _MAX_STREAMING_FRACTION
        fraction = live_fraction if is_live else DEFAULT_TAG_FRACTION
        surplus = sum(map(self._compute_surplus, sample_ranges))
        may_drop_tags = bool(self._request.optional_tags) and seconds < _MIN_OPTIONAL_TAG_SECONDS
        return (
            sample_ranges[-1].is_last
            or seconds >= _MAX_LOOK_AHEAD_SECONDS
            or (self._required_bytes <= fraction * surplus and not may_drop_tags)
        )

    def _set_fractions(self, sample_ranges: list[SampleRange]) -> None:
        _, end, is_complete = sample_ranges[-1]
        surplus = sum(map(self._compute_surplus, sample_ranges))
        if is_complete and end < MIN_RATE_LIMITED_SECONDS * self._sample_rate:
            self._required_bytes = 0
        elif self._request.chapters:
            total_surplus: float = surplus
            if not is_complete:
                # The last chapter gives a lower bound on the length of the recording.
                min_sample_count = self._request.chapters[-1].start_ms * self._sample_rate / 1000
                total_surplus *= max(min_sample_count / end, 1)
            if not self._is_fixed_rate:
                self._set_request(self._request.fit_chapters(MAX_CHAPTER_FRACTION * total_surplus))
            self._chapter_fraction = self._request.compute_chapter_cost() / max(total_surplus, 1)
        if is_complete and end < _MIN_OPTIONAL_TAG_SECONDS * self._sample_rate:
            self._target_bytes = self._required_bytes
        max_fraction = 1 if is_complete else _MAX_STREAMING_FRACTION
        self._required_fraction = min(self._required_bytes / max(surplus, 1), max_fraction)

    def _compute_surplus(self, sample_range: SampleRange) -> int:
        min_bytes = MIN_PAYLOAD_BITRATE * sample_range.sample_count // (8 * self._sample_rate)
        return max(compute_payload_bytes(self._tables, self._layout, *sample_range) - min_bytes, 0)
