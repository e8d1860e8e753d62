"""Validation of the limits on segments and packets, with errors that name a feasible value."""

from bisect import bisect_left

from vqspeech.codec.options import EncoderSettings
from vqspeech.container.constants import MAX_PACKET_BYTES, MAX_PACKETS
from vqspeech.core.budget import (
    check_budget,
    compute_min_bitrate,
    compute_min_packet_bytes,
    compute_size_bitrate,
)
from vqspeech.core.layout import (
    MAX_SEGMENT_MS,
    MIN_PACKET_BYTES,
    MIN_SEGMENT_MS,
    LayoutTables,
    SegmentLayout,
    limit_mean_bitrate,
    set_file_layout,
    set_live_packet_layout,
)
from vqspeech.core.limits import MAX_BITRATE
from vqspeech.core.packet_planning import (
    MessageLimits,
    PacketPlan,
    get_packet_count_limit,
    plan_packets,
)
from vqspeech.core.status import Status
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_integer

# The fields of `MessageLimits` that an error may suggest raising, with their maxima and units.
_ADJUSTABLE_LIMITS = (
    ("max_packets", MAX_PACKETS, "packets"),
    ("bitrate", MAX_BITRATE, "bit/s"),
    ("packet_bytes", MAX_PACKET_BYTES, "bytes in each"),
)


def check_packet_bytes(packet_bytes: int) -> int:
    """Return `packet_bytes` as an int, if the packet format supports that size."""
    limits = MIN_PACKET_BYTES, MAX_PACKET_BYTES
    return check_integer("`packet_bytes=`", packet_bytes, *limits, "bytes")


def check_duration(name: str, milliseconds: int | None) -> int:
    """Return the maximum segment duration that the keyword `name` gives, or 0 for None."""
    if milliseconds is None:
        return 0
    return check_integer(f"`{name}=`", milliseconds, MIN_SEGMENT_MS, MAX_SEGMENT_MS, "ms")


def create_file_layout(
    settings: EncoderSettings,
    segment_ms: int | None = None,
    *,
    max_bytes: int = 0,
    sample_count: int = 0,
) -> SegmentLayout:
    """Return the layout of a file whose segments last at most `segment_ms`.

    A nonzero `max_bytes` is the size limit for `sample_count` samples at the codebook's rate.
    """
    tables, layout = settings.tables.layout, SegmentLayout()
    bitrate = settings.select_bitrate(compute_size_bitrate(tables, max_bytes, sample_count))
    set_file_layout(tables, layout, bitrate, check_duration("segment_ms", segment_ms))
    if max_bytes:
        limit_mean_bitrate(tables, layout, max_bytes, sample_count)
    _check_layout(tables, layout)
    return layout


def create_live_packet_layout(settings: EncoderSettings, limits: MessageLimits) -> SegmentLayout:
    """Return the layout of packets of constant duration, with redundancy if `limits` has loss."""
    tables, layout = settings.tables.layout, SegmentLayout()
    fields = limits.bitrate, limits.packet_bytes, limits.packet_ms, limits.packet_version
    if set_live_packet_layout(tables, layout, *fields, limits.loss > 0) == Status.FIXED_RATE_MODEL:
        raise VQSpeechError(
            "a fixed-rate codebook cannot add in-band redundancy: omit `loss`, or use "
            "encode_packets, which adds parity"
        )
    _check_layout(tables, layout)
    return layout


def _check_layout(tables: LayoutTables, layout: SegmentLayout) -> None:
    """Raise `VQSpeechError` if the limits of `layout` leave too few bytes for speech."""
    if check_budget(tables, layout) == Status.OK:
        return
    if layout.max_bytes < (min_bytes := compute_min_packet_bytes(tables, layout)):
        problem = "leave no room for speech"
        if tables.is_fixed_rate:
            problem = "are too small for this fixed-rate codebook"
        raise VQSpeechError(
            f"packets of {layout.max_bytes} bytes {problem}: allow at least {min_bytes}"
        )
    min_bitrate = compute_min_bitrate(tables, layout)
    if tables.is_fixed_rate:
        raise VQSpeechError(
            f"this codebook has a fixed rate, which with framing needs {min_bitrate} bit/s, not "
            f"{layout.bitrate}: omit the bit rate, or use a variable-rate codebook"
        )
    segment_ms = 1000 * layout.segment_samples // tables.sample_rate
    raise VQSpeechError(
        f"at {layout.bitrate} bit/s, framing every {segment_ms} ms leaves no room for speech: "
        f"allow longer packets or segments, or at least {min_bitrate} bit/s"
    )


def create_packet_plan(
    tables: LayoutTables, limits: MessageLimits
) -> tuple[PacketPlan, SegmentLayout]:
    """Return the best plan within `limits`, or raise an error that names a limit to relax."""
    plan, layout = PacketPlan(), SegmentLayout()
    if plan_packets(tables, limits, plan, layout) > 0:
        return plan, layout
    for name, maximum, unit in _ADJUSTABLE_LIMITS:
        if not getattr(limits, name):
            continue
        if (minimum := _find_min_feasible(tables, limits, name, maximum)) > maximum:
            continue
        if name == "bitrate" and tables.is_fixed_rate:
            raise VQSpeechError(
                f"this codebook has a fixed rate, which in these packets needs {minimum} bit/s: "
                "omit the bit rate, or use a variable-rate codebook"
            )
        raise VQSpeechError(
            f"these packets leave no room for speech: allow at least {minimum} {unit}"
        )
    raise VQSpeechError(
        "the message does not fit these limits, and can have at most "
        f"{get_packet_count_limit(limits)} packets: allow more or larger packets, expect less "
        "loss, or shorten the recording"
    )


def _find_min_feasible(tables: LayoutTables, limits: MessageLimits, name: str, maximum: int) -> int:
    """Return the minimum value of the field `name` that has a plan, or `maximum` + 1 if none."""

    def is_feasible(value: int) -> bool:
        changed_limits = limits.replace(**{name: value})
        return bool(plan_packets(tables, changed_limits, PacketPlan(), SegmentLayout()) > 0)

    return bisect_left(range(maximum + 1), True, getattr(limits, name), key=is_feasible)
