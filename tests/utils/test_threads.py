import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import numpy as np
import pytest

import vqspeech


def encode_and_decode(samples):
    data = vqspeech.encode(samples, 8000, threads=2)
    return data, vqspeech.decode(data, threads=2)[0].tobytes()


@pytest.mark.slow
def test_concurrent_calls_match_sequential_calls(talk):
    recordings = [talk[start:] for start in range(0, 80_000, 10_000)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode_and_decode, recordings)) == list(
            map(encode_and_decode, recordings)
        )


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.slow
def test_worker_forked_after_use_matches_parent(talk):
    expected = encode_and_decode(talk)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(encode_and_decode, [talk, talk]).get(300) == [expected, expected]


STREAM_CLASSES = ["Encoder", "Decoder", "FrameEncoder", "FrameDecoder"]


def prepare_stream(class_name, samples):
    """Return a factory of the streaming class `class_name`, and its inputs for `samples`."""
    if class_name == "Encoder":
        return partial(vqspeech.Encoder, 8000, packet_ms=200, tag=1), np.split(samples, 10)
    if class_name == "FrameEncoder":
        return partial(vqspeech.FrameEncoder, 8000), np.split(samples, 10)
    if class_name == "Decoder":
        return vqspeech.Decoder, vqspeech.encode_packets(samples, 8000, packet_ms=200)
    return partial(vqspeech.FrameDecoder, 8000), vqspeech.FrameEncoder(8000).push(samples)


def serialize_outputs(outputs):
    return [b"".join(each) if isinstance(each, list) else each.tobytes() for each in outputs]


@pytest.mark.parametrize("class_name", ["Encoder", "FrameEncoder", "FrameDecoder"])
def test_threads_that_share_a_stream_get_the_sequential_outputs(class_name, talk):
    create_stream, inputs = prepare_stream(class_name, talk[:32000])
    # With equal inputs, the order in which the threads run only permutes the outputs.
    inputs = [inputs[3]] * 40
    with ThreadPoolExecutor(4) as pool:
        outputs = serialize_outputs(pool.map(create_stream().push, inputs))
    assert sorted(outputs) == sorted(serialize_outputs(map(create_stream().push, inputs)))


def test_threads_that_share_a_decoder_output_every_sample(talk):
    packets, decoder = vqspeech.encode_packets(talk, 8000, packet_ms=200), vqspeech.Decoder()
    with ThreadPoolExecutor(4) as pool:
        chunks = list(pool.map(lambda packet: [decoder.push(packet), decoder.skip()], packets))
    assert sum(map(len, chain(*chunks, [decoder.flush()]))) == len(talk)


@pytest.mark.parametrize("copy_stream", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("class_name", STREAM_CLASSES)
def test_copy_of_a_stream_continues_independently(class_name, copy_stream, talk):
    create_stream, inputs = prepare_stream(class_name, talk[:16000])
    original = create_stream()
    for each in inputs[:4]:
        original.push(each)
    copied, expected = (
        serialize_outputs([*map(stream.push, inputs[4:]), stream.flush()])
        for stream in (copy_stream(original), original)
    )
    assert copied == expected
