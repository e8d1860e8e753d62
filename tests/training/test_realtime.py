from dataclasses import replace

import numpy as np
import pytest

import vqspeech
from vqspeech.audio.corpus import build_corpus
from vqspeech.errors import VQSpeechError
from vqspeech.training.frame_simulation import collect_frame_buffer
from vqspeech.training.realtime import convert_codebook
from vqspeech.training.sampling import CorpusIndex, TaskRunner
from vqspeech.utils.progress import ignore_progress


def create_config(name, **changes):
    settings = {"realtime": True, "networks_from": name} | changes
    return replace(vqspeech.Codebook.load(name).config, **settings)


@pytest.mark.slow
def test_training_lowers_the_distortion_of_frames(sample):
    config = create_config("narrowband-1", rounds=2, augment=False)
    codebook = vqspeech.train(sample / "reader", config=config)
    first, last = (point.distortion for point in codebook.history)
    assert codebook.base_name == "narrowband-1" and len(codebook.to_bytes()) <= 1_500_000
    assert last < first and vqspeech.Codebook.from_bytes(codebook.to_bytes()).config.realtime


def test_causal_postfilter_keeps_the_response_to_a_constant_input():
    start = vqspeech.Codebook.load("wideband-1").postfilter_network.frame_network
    network = convert_codebook(create_config("wideband-1")).postfilter_network.frame_network
    assert np.max(network.taps) == 0
    for old, new in zip(start.layers[1:-1], network.layers[1:-1], strict=True):
        expected, actual = (x.layers[0].matrix.reshape(3, -1).sum(axis=0) for x in (old, new))
        assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_postfilter_buffer_aligns_vocoded_frames_with_their_source(sample):
    runner = TaskRunner(1, None, ignore_progress)
    corpus = CorpusIndex.from_corpus(build_corpus(sample / "cards", None), 16000, runner)
    (task,) = corpus.draw_tasks(corpus.seconds, np.random.default_rng(0))
    (buffer,) = collect_frame_buffer(task, vqspeech.Codebook.load("realtime-1"), "none")
    vocoded, target = (np.log1p(buffer[key].std(1, np.float32)) for key in ("vocoded", "target"))
    correlations = [np.corrcoef(np.roll(vocoded, lag), target)[0, 1] for lag in (-1, 0, 1)]
    assert np.argmax(correlations) == 1 and correlations[1] > 0.8


def test_invalid_starting_points_raise(sample):
    for changes, message in (
        ({"networks_from": ""}, "needs a trained codebook"),
        ({"stages": 4}, "need stages = 12"),
        ({"detail_bands": 32}, "no enhancement layer of 32"),
    ):
        with pytest.raises(VQSpeechError, match=message):
            convert_codebook(create_config("wideband-1", **changes))
    with pytest.raises(VQSpeechError, match="realtime codebook cannot be adapted"):
        vqspeech.train(sample / "cards", start="realtime-1")
