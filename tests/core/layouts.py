"""The segments of a layout, as lists."""

from vqspeech.core.layout import count_segments, find_segment_end


def list_sample_ranges(tables, layout, sample_count):
    """Return (start, end, is_last) for each segment of a recording of `sample_count` samples."""
    sample_ranges, end = [], 0
    for _ in range(count_segments(layout, sample_count)):
        start, end = end, find_segment_end(tables, layout, end, sample_count)
        sample_ranges.append((start, end, end == sample_count))
    assert end == sample_count
    return sample_ranges
