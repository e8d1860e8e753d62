from .decoder import Missing
from .description import describe
from .editing import join, trim
from .file_decoding import DecodedStream, decode, decode_stream, salvage
from .file_encoding import encode, encode_stream
from .file_reader import read_segments
from .frame_decoding import FrameDecoder
from .frame_encoding import FrameEncoder
from .frame_receiver import FrameReceiver
from .inbox import Inbox, Received
from .live_decoding import Decoder
from .options import EncoderOptions
from .packet_decoding import decode_packets, describe_packet, missing_spans
from .packet_encoding import DEFAULT_PACKET_BYTES, Encoder, encode_packets
from .playout import PlayoutStatistics
from .reassembly import packets_to_resend

__all__ = [
    "DEFAULT_PACKET_BYTES",
    "DecodedStream",
    "Decoder",
    "Encoder",
    "EncoderOptions",
    "FrameDecoder",
    "FrameEncoder",
    "FrameReceiver",
    "Inbox",
    "Missing",
    "PlayoutStatistics",
    "Received",
    "decode",
    "decode_packets",
    "decode_stream",
    "describe",
    "describe_packet",
    "encode",
    "encode_packets",
    "encode_stream",
    "join",
    "missing_spans",
    "packets_to_resend",
    "read_segments",
    "salvage",
    "trim",
]
