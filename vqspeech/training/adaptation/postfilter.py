"""Adaptation of the post-filter without torch: a least-squares update of its output offsets.

The frame network's last layer adds an offset to each band's log gain, which is linear in the
layer's inputs. One Gauss–Newton step on the loudness spectrogram's error is therefore a ridge
regression for each band.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from vqspeech.analysis.frontend import analyse_segment
from vqspeech.arrays import Float32
from vqspeech.codebook import Codebook
from vqspeech.dsp.parameters import DecodedParameters, EncoderFeatures
from vqspeech.dsp.stft import WINDOW_RADIUS_FRAMES
from vqspeech.kernels.nn import Layer
from vqspeech.kernels.sparse import allocate_activations
from vqspeech.payload.protocol import SILENT_PAYLOAD
from vqspeech.synthesis.enhancer import ENHANCER_CONTEXT_BLOCKS, enhance_parameters
from vqspeech.synthesis.postfilter import compute_band_spectra
from vqspeech.synthesis.postfilter_network import apply_postfilter_network, create_network_state
from vqspeech.synthesis.synthesizer import Synthesizer
from vqspeech.training.adaptation.scoring import LOUDNESS_EXPONENT
from vqspeech.training.adaptation.speech import split_into_tasks
from vqspeech.training.perceptual.buffer import build_buffer_dataset
from vqspeech.training.sampling import TaskRunner, compute_payload_bytes
from vqspeech.training.statistics import Dataset, concatenate_datasets

_BITRATES = (400, 700, 1200, 2200)
_MAX_CLIP_COUNT = 48
# The present weights count as this many frames.
_PSEUDO_COUNT = 2000


def adapt_postfilter(codebook: Codebook, clips: list[Float32], runner: TaskRunner) -> Codebook:
    """Return `codebook`, which has a post-filter network, with its offsets fitted to `clips`."""
    weights, band_count = codebook.postfilter_network, codebook.config.detail_bands
    assert weights is not None
    clips = clips[:: -(-len(clips) // _MAX_CLIP_COUNT)]
    tasks = split_into_tasks(clips, len(_BITRATES))
    # The network was trained without the formant post-filter, which it would learn to cancel.
    plain = replace(codebook, config=replace(codebook.config, valleys=0.0, expansion=0.0))
    results = runner.map_tasks("corrector", partial(_collect_examples, codebook=plain), tasks)
    with threadpool_limits(1, "blas"):
        changes = _solve_regressions(concatenate_datasets(list(results)))
    *others, last = weights.frame_network.layers
    table = np.vstack([last.layers[0].matrix, last.layers[0].biases])
    table[:, band_count:] += changes
    layers = *others, replace(last, layers=(Layer.from_float(table[:-1], table[-1]),))
    weights = replace(weights, frame_network=replace(weights.frame_network, layers=layers))
    return replace(codebook, postfilter_network=weights)


def _solve_regressions(dataset: Dataset) -> Float32:
    """Return the coefficients [inputs + 1, bands] that predict `errors`, with the biases last."""
    inputs = np.pad(dataset["inputs"], ((0, 0), (0, 1)), constant_values=1)
    ridge = _PSEUDO_COUNT * np.mean(np.square(inputs)) * np.eye(inputs.shape[1])
    columns = []
    for errors, scales in zip(dataset["errors"].T, dataset["scales"].T, strict=True):
        scales = scales / np.sqrt(np.mean(np.square(scales)))
        rows = inputs * scales[:, None]
        columns.append(np.linalg.solve(rows.T @ rows + ridge, rows.T @ (errors * scales)))
    return np.stack(columns, axis=1).astype(np.float32)


def _collect_examples(clips: list[Float32], codebook: Codebook) -> Dataset:
    """Code each of `clips` at one of `_BITRATES`, and return a row for each frame.

    A row has the last layer's `inputs`, the linearized `errors` of the output's log band spectrum,
    and the `scales` that convert those to loudness.
    """
    config, datasets = codebook.config, []
    exponent = LOUDNESS_EXPONENT / config.power
    for clip, bitrate in zip(clips, _BITRATES, strict=False):
        source = analyse_segment(clip, 0, len(clip), config, stft_spectra=True, keep_samples=True)
        payload = codebook.quantizer.encode(source, compute_payload_bytes(bitrate, source))
        block_count = len(source) // config.block_frames
        blocks = codebook.payload_model.decode(payload or SILENT_PAYLOAD, block_count)
        inputs = _compute_last_inputs(source, blocks, codebook)
        synthesizer = Synthesizer(codebook.synthesis_tables, threads=1)
        output = np.concatenate([synthesizer.push([blocks]), synthesizer.flush()])
        levels = source.levels[WINDOW_RADIUS_FRAMES:][: len(inputs)]
        expected, actual = (
            np.exp(
                exponent * compute_band_spectra(each[config.frame_samples // 2 :], levels, config)
            )
            for each in (clip, output)
        )
        errors = (expected / actual - 1) / exponent
        datasets.append({"inputs": inputs, "errors": errors, "scales": actual})
    return concatenate_datasets(datasets)


def _compute_last_inputs(
    source: EncoderFeatures, blocks: DecodedParameters, codebook: Codebook
) -> Float32:
    """Return the inputs of the frame network's last layer, from frame `WINDOW_RADIUS_FRAMES` on.

    The last block is omitted, since it may extend past the end of the clip.
    """
    config, tables = codebook.config, codebook.synthesis_tables.postfilter
    assert tables is not None and tables.gains.network is not None
    network = tables.gains.network
    padded = blocks[np.pad(np.arange(len(blocks)), ENHANCER_CONTEXT_BLOCKS, "edge")]
    frames = enhance_parameters(padded, codebook.parameter_enhancer, config)
    inputs = build_buffer_dataset(source, frames, codebook)["inputs"].astype(np.float32)
    state = create_network_state(network, len(inputs))
    outputs = allocate_activations(len(inputs), 2 * config.detail_bands)
    apply_postfilter_network(network, state, inputs, len(inputs), outputs)
    hidden = state.hidden[len(network.convolutions) % 2][-len(inputs) :]
    return np.maximum(hidden[tables.gains.lookahead_frames : -config.block_frames], 0)
