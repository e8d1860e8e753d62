"""The limits and defaults of the settings that the encoders and decoders share."""

from vqspeech.config import ModelConfig

DEFAULT_BITRATE, MIN_BITRATE, MAX_BITRATE = 1200, 250, 16_000
# A codebook without a waveform layer uses at most this bit rate.
MAX_PARAMETRIC_BITRATE = 4800
# From this bit rate a waveform layer reproduces the background, which is then kept by default.
KEEP_NOISE_BITRATE = 4800
# This size fits a Meshtastic message.
DEFAULT_PACKET_BYTES = 200

DEFAULT_FRAME_MS, MAX_FRAME_MS = 80, 400
# A smaller bare frame cannot hold a usable spectral envelope.
MIN_FRAME_BYTES = 4
# Bare frames have only the base layer, which cannot use more bit/s than this.
MAX_FRAME_BITRATE = 4800
MAX_FRAME_BYTES = MAX_FRAME_BITRATE * MAX_FRAME_MS // 8000
MAX_BIT_ERROR_RATE = 0.05

# A live decoder shortens longer gaps, so that a few bytes cannot decode to hours.
MAX_LIVE_GAP_SECONDS = 60
# If more packets precede the first that a live decoder gets, the listener has joined late. The
# output then starts at that packet.
MAX_LEADING_LOST_PACKETS = 4


def count_max_frame_blocks(config: ModelConfig) -> int:
    """Return the number of blocks in the longest bare frame."""
    return config.count_blocks(MAX_FRAME_MS * config.sample_rate // 1000)
