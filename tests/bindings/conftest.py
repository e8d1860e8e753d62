from dataclasses import replace

import numpy as np
import pytest

import vqspeech
from vqspeech.codec import read_segments
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.file_format import serialize_record

from .builds import build_product
from .c_host import CHost
from .node_host import NodeHost


@pytest.fixture(scope="session")
def native_directory():
    return build_product("native")


@pytest.fixture(scope="session")
def web_directory():
    return build_product("web")


@pytest.fixture
def c_host(native_directory):
    with CHost(native_directory) as host:
        yield host


@pytest.fixture(scope="module")
def node_host(web_directory):
    with NodeHost(web_directory) as host:
        yield host


@pytest.fixture(params=["c_host", "node_host"])
def host(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def speech(sample):
    """Return 24 s of one speaker at 16 kHz."""
    paths = sorted(sample.glob("reader/*.wav"))
    return np.concatenate([vqspeech.read_audio(path, 16000)[0] for path in paths])[: 24 * 16000]


@pytest.fixture(scope="session")
def speech_file(speech):
    return vqspeech.encode(speech, 16000, bitrate=1100)


@pytest.fixture(scope="session")
def three_hour_file(speech_file):
    """Return a file of one part, which repeats a segment for just over 3 hours."""
    codebook, (segment, *_) = read_segments(speech_file)
    info, count = get_stream_info(codebook), 3 * 3600 * 16000 // segment.sample_count + 1
    block_count = segment.sample_count // info.block_samples
    segments = (
        replace(segment, start_block=index * block_count, is_last=index == count - 1)
        for index in range(count)
    )
    return b"".join(serialize_record(each, info) for each in segments)
