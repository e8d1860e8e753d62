"""Allocation of a message of known length to speech packets and parity packets.

The plan maximizes the expected intelligibility when a given fraction of the packets is lost.
"""

import math

from vqspeech.container.constants import MAX_PACKETS, MAX_PACKETS_WITH_PARITY
from vqspeech.container.fec import SYMBOL_BYTES
from vqspeech.container.framing import (
    NOT_LAST,
    compute_packet_overhead,
    compute_parity_overhead,
    count_message_blocks,
)
from vqspeech.core.budget import (
    MIN_PAYLOAD_BITRATE,
    MIN_RATE_LIMITED_SECONDS,
    compute_byte_budget,
    compute_short_clip_budget,
)
from vqspeech.core.layout import (
    MIN_SEGMENT_MS,
    Framing,
    LayoutTables,
    SegmentLayout,
    compute_overhead,
    compute_total_overhead,
    count_blocks_in_ms,
    count_fitting_blocks,
    count_max_packet_blocks,
    has_valid_packet_limits,
    limit_mean_bitrate,
    reset_layout,
)
from vqspeech.core.limits import MIN_BITRATE
from vqspeech.core.status import Status
from vqspeech.kernels import Struct, kernel
from vqspeech.quantization.bit_allocation import MIN_WAVEFORM_BITRATE

MAX_LOSS = 0.7
# Plans are scored with a fit to measured ESTOI: _MAX_ESTOI − _ESTOI_RATE_PENALTY / payload bit/s.
_MAX_ESTOI, _ESTOI_RATE_PENALTY = 0.88, 50.0
# A waveform layer adds this much for each doubling above `MIN_WAVEFORM_BITRATE`.
_WAVEFORM_ESTOI_GAIN = 0.025
# Each payload spends this much on restarting the predictor, which the fit does not count.
_RESTART_BYTES = 4
# A link has its own overhead per packet, so doubling the packet count must gain this much ESTOI.
_DOUBLING_PENALTY = 0.01
# The search tries up to this multiple of the minimum number of parity packets.
_MAX_PARITY_FACTOR = 8
# A parity count that exceeds an integer by less than this is a rounding error.
_PARITY_COUNT_TOLERANCE = 5e-7
_UNLIMITED_BYTES = 1 << 48


class MessageLimits(Struct):
    """The constraints on a message of `sample_count` samples. A limit of 0 does not apply.

    `bitrate` is from `select_bitrate`, and `loss` is the expected fraction of lost packets.
    """

    sample_count: int = 0
    bitrate: int = 0
    packet_bytes: int = 0
    packet_ms: int = 0
    max_packets: int = 0
    loss: float = 0.0
    packet_version: int = 0


class PacketPlan(Struct):
    """The result of `plan_packets`.

    Attributes:
        payload_bytes: the budget of each payload, with parity or at a fixed rate.
        total_payload_bytes: the budget of all payloads, which otherwise is divided by duration.
        residual_loss: the probability that a packet is lost and cannot be recovered.
        score: the expected ESTOI, minus a penalty for the number of packets.
    """

    speech_count: int = 0
    parity_count: int = 0
    payload_bytes: int = 0
    total_payload_bytes: int = 0
    residual_loss: float = 0.0
    score: float = 0.0


@kernel
def needs_packet_plan(limits: MessageLimits) -> bool:
    """Return whether a message is split evenly, in place of packets like those of a live stream."""
    # `packet_ms` alone requests a constant packet duration.
    return limits.packet_ms == 0 or limits.max_packets != 0 or limits.loss != 0


@kernel
def get_packet_count_limit(limits: MessageLimits) -> int:
    """Return the maximum number of packets that the format allows for the message."""
    return MAX_PACKETS_WITH_PARITY if limits.loss else MAX_PACKETS


@kernel
def _compute_message_budget(tables: LayoutTables, limits: MessageLimits) -> int:
    """Return the byte budget of the whole message, with its framing."""
    sample_count, bitrate, version = limits.sample_count, limits.bitrate, limits.packet_version
    rate_limited_samples = MIN_RATE_LIMITED_SECONDS * tables.sample_rate
    if tables.is_fixed_rate and (not bitrate or sample_count < rate_limited_samples):
        return _UNLIMITED_BYTES
    payload_bytes = compute_short_clip_budget(tables, sample_count, bitrate)
    clip_bytes = payload_bytes + compute_packet_overhead(version, 0, False, sample_count)
    if limits.loss:
        clip_bytes += payload_bytes + compute_parity_overhead(version, 1, sample_count)
    clip_bytes = min(clip_bytes, compute_byte_budget(tables, rate_limited_samples, bitrate))
    return max(compute_byte_budget(tables, sample_count, bitrate), clip_bytes)


@kernel
def _compute_payload_size(
    tables: LayoutTables,
    limits: MessageLimits,
    speech_count: int,
    parity_count: int,
    parity_overhead: int,
) -> float:
    """Return the mean bytes per payload with these packet counts, assuming maximum framing."""
    version, last_sequence = limits.packet_version, speech_count - 1
    block_count = count_message_blocks(limits.sample_count, tables.block_samples)
    blocks_per_packet = -(-block_count // speech_count)
    short_count = -block_count % blocks_per_packet
    last_samples = min(blocks_per_packet * tables.block_samples, limits.sample_count)
    typical_overhead = compute_packet_overhead(version, last_sequence, False, NOT_LAST)
    last_overhead = compute_packet_overhead(version, last_sequence, short_count > 1, last_samples)
    overhead = typical_overhead * last_sequence + max(short_count - 1, 0) + last_overhead
    capacity = _compute_message_budget(tables, limits) - overhead
    if parity_count:
        size = (capacity - parity_count * parity_overhead) // (speech_count + parity_count)
        return min(size, limits.packet_bytes - parity_overhead) // SYMBOL_BYTES * SYMBOL_BYTES
    # At a variable rate, the last payload alone can shrink to make space for its framing.
    uses_last_overhead = tables.is_fixed_rate or speech_count == 1
    max_size = limits.packet_bytes - (last_overhead if uses_last_overhead else typical_overhead)
    return min(capacity / speech_count, max_size)


@kernel
def _compute_packet_seconds(
    tables: LayoutTables, limits: MessageLimits, speech_count: int
) -> float:
    block_count = count_message_blocks(limits.sample_count, tables.block_samples)
    return block_count * (tables.block_samples / tables.sample_rate) / speech_count


@kernel
def _compute_min_payload_bytes(
    tables: LayoutTables, limits: MessageLimits, speech_count: int
) -> int:
    if tables.is_fixed_rate:
        block_count = count_message_blocks(limits.sample_count, tables.block_samples)
        return tables.fixed_payload_bytes[-(-block_count // speech_count)]
    return int(MIN_PAYLOAD_BITRATE * _compute_packet_seconds(tables, limits, speech_count) / 8)


@kernel
def _estimate_estoi(
    tables: LayoutTables, limits: MessageLimits, speech_count: int, payload_size: float
) -> float:
    """Return the ESTOI, without loss, of `speech_count` payloads of `payload_size` bytes."""
    if tables.is_fixed_rate:
        return _MAX_ESTOI
    packet_seconds = _compute_packet_seconds(tables, limits, speech_count)
    speech_bits = 8 * max(payload_size - _RESTART_BYTES, 1)
    estoi = _MAX_ESTOI - _ESTOI_RATE_PENALTY * packet_seconds / speech_bits
    if tables.has_waveform_layer:
        ratio = max(speech_bits / (packet_seconds * MIN_WAVEFORM_BITRATE), 1.0)
        estoi += _WAVEFORM_ESTOI_GAIN * math.log(ratio) / math.log(2)
    return estoi


@kernel
def _search_parity_counts(
    tables: LayoutTables, limits: MessageLimits, speech_count: int, plan: PacketPlan
) -> None:
    """Replace `plan` if a plan with `speech_count` speech packets has a higher score."""
    loss, max_packets = limits.loss, get_packet_count_limit(limits)
    if limits.max_packets:
        max_packets = min(max_packets, limits.max_packets)
    # This many parity packets recover from a loss of exactly `loss`.
    min_parity_count = math.ceil(speech_count * loss / (1 - loss) - _PARITY_COUNT_TOLERANCE)
    max_parity_count = min(max_packets - speech_count, _MAX_PARITY_FACTOR * min_parity_count)
    parity_overhead = compute_parity_overhead(
        limits.packet_version, speech_count + max_parity_count - 1, limits.sample_count
    )
    # A lost packet is recovered if `speech_count` others arrive before `parity_count` others are
    # lost. That number of losses has a negative binomial distribution.
    log_probability, recovery_probability = speech_count * math.log(1 - loss), 0.0
    for parity_count in range(max_parity_count + 1):
        if parity_count:
            recovery_probability += math.exp(log_probability)
            log_probability += math.log(loss * (speech_count + parity_count - 1) / parity_count)
        if parity_count < min_parity_count:
            continue
        size = _compute_payload_size(tables, limits, speech_count, parity_count, parity_overhead)
        if size < _compute_min_payload_bytes(tables, limits, speech_count):
            return
        residual_loss = loss * (1 - recovery_probability)
        score = _estimate_estoi(tables, limits, speech_count, size) * (1 - residual_loss)
        score -= _DOUBLING_PENALTY * math.log(speech_count + parity_count) / math.log(2)
        if not plan.speech_count or score > plan.score:
            plan.speech_count, plan.parity_count = speech_count, parity_count
            plan.payload_bytes, plan.residual_loss, plan.score = int(size), residual_loss, score


@kernel
def plan_packets(
    tables: LayoutTables, limits: MessageLimits, plan: PacketPlan, layout: SegmentLayout
) -> int:
    """Set the best `plan` and its `layout`, and return the packet count or a negative `Status`."""
    sample_count, packet_bytes = limits.sample_count, limits.packet_bytes
    is_valid = 0 <= limits.max_packets <= MAX_PACKETS and 0 <= limits.loss <= MAX_LOSS
    if not (is_valid and has_valid_packet_limits(packet_bytes, limits.packet_ms)):
        return Status.INVALID_ARGUMENT
    min_bytes = compute_byte_budget(tables, sample_count, MIN_BITRATE)
    if 0 < limits.max_packets * packet_bytes < min_bytes:
        return Status.BUDGET_TOO_SMALL
    block_count = count_message_blocks(sample_count, tables.block_samples)
    min_blocks = 1 if tables.is_fixed_rate else count_blocks_in_ms(tables, MIN_SEGMENT_MS)
    max_blocks = count_max_packet_blocks(tables, limits.packet_ms)
    plan.speech_count = previous_count = 0
    for blocks in range(count_fitting_blocks(tables, packet_bytes, max_blocks), min_blocks - 1, -1):
        speech_count = -(-block_count // blocks)
        if speech_count != previous_count:
            _search_parity_counts(tables, limits, speech_count, plan)
        previous_count = speech_count
    if not plan.speech_count:
        return Status.BUDGET_TOO_SMALL
    packet_samples = -(-block_count // plan.speech_count) * tables.block_samples
    reset_layout(layout, Framing.PACKET, packet_samples, packet_bytes, limits.bitrate)
    layout.message_samples, layout.packet_version = sample_count, limits.packet_version
    layout.mean_bitrate = (
        limits.bitrate * plan.speech_count // (plan.speech_count + plan.parity_count)
    )
    limit_mean_bitrate(tables, layout, packet_bytes, packet_samples)
    overhead = compute_total_overhead(tables, layout, sample_count)
    plan.total_payload_bytes = _compute_message_budget(tables, limits) - overhead
    return plan.speech_count + plan.parity_count


@kernel
def compute_planned_bytes(
    tables: LayoutTables, plan: PacketPlan, layout: SegmentLayout, start: int, end: int
) -> int:
    """Return the maximum payload size of the speech packet from `start` to `end`."""
    if tables.is_fixed_rate or plan.parity_count:
        return plan.payload_bytes
    block_samples, total_bytes = tables.block_samples, plan.total_payload_bytes
    block_count = count_message_blocks(layout.message_samples, block_samples)
    bytes_at_start = total_bytes * (start // block_samples) // block_count
    bytes_at_end = total_bytes * count_message_blocks(end, block_samples) // block_count
    overhead = compute_overhead(layout, start, end, end == layout.message_samples)
    return min(bytes_at_end - bytes_at_start, layout.max_bytes - overhead)
