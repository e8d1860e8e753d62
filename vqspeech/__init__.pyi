# The public API. Type checkers read this file, and so does lazy_loader at run time.

from . import audio as audio
from . import mce as mce
from . import study as study
from .analysis.frontend import features as features
from .audio import read_audio as read_audio
from .audio import read_chapters as read_chapters
from .audio import read_tags as read_tags
from .audio import write_audio as write_audio
from .classification import classify as classify
from .classification import classify_samples as classify_samples
from .codebook import Codebook as Codebook
from .codec import Decoder as Decoder
from .codec import Encoder as Encoder
from .codec import FrameDecoder as FrameDecoder
from .codec import FrameEncoder as FrameEncoder
from .codec import Inbox as Inbox
from .codec import Missing as Missing
from .codec import Received as Received
from .codec import decode as decode
from .codec import decode_packets as decode_packets
from .codec import decode_stream as decode_stream
from .codec import describe as describe
from .codec import describe_packet as describe_packet
from .codec import encode as encode
from .codec import encode_packets as encode_packets
from .codec import encode_stream as encode_stream
from .codec import join as join
from .codec import missing_spans as missing_spans
from .codec import packets_to_resend as packets_to_resend
from .codec import salvage as salvage
from .codec import trim as trim
from .config import Config as Config
from .config import load_config as load_config
from .dsp.parameters import Features as Features
from .errors import VQSpeechError as VQSpeechError
from .evaluation import compare as compare
from .evaluation import report as report
from .study import Tokens as Tokens
from .study import detokenize as detokenize
from .study import synthesize as synthesize
from .study import tokenize as tokenize
from .training import cluster as cluster
from .training import train as train

__version__: str
