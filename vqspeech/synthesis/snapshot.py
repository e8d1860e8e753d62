"""The copying of a synthesis state, with which a decoder returns to an earlier block."""

from vqspeech.kernels import kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.synthesis.enhancer import ENHANCER_CONTEXT_BLOCKS
from vqspeech.synthesis.frames import copy_frames
from vqspeech.synthesis.low_shelves import LowShelfState
from vqspeech.synthesis.pipeline import SynthesisState, SynthesisTables
from vqspeech.synthesis.postfilter import PostfilterState
from vqspeech.synthesis.vocoder import VocoderState


@kernel
def _copy_vocoder_state(destination: VocoderState, source: VocoderState) -> None:
    amplitudes = destination.current
    copy_array(amplitudes.harmonics, source.current.harmonics)
    copy_array(amplitudes.noise_gains, source.current.noise_gains)
    amplitudes.harmonic_count = source.current.harmonic_count
    amplitudes.pitch, destination.position = source.current.pitch, source.position


@kernel
def _copy_postfilter_state(
    destination: PostfilterState, source: PostfilterState, history_frames: int
) -> None:
    copy_frames(destination.frames, 0, source.frames, 0, history_frames)
    copy_array(destination.spectra, source.spectra[:history_frames])
    copy_array(destination.first_gains, source.first_gains[:history_frames])
    copy_array(destination.signals, source.signals)
    destination.has_started = source.has_started
    if destination.gains.network is not None and source.gains.network is not None:
        copy_array(destination.gains.network.histories, source.gains.network.histories)


@kernel
def _copy_low_shelf_state(destination: LowShelfState, source: LowShelfState) -> None:
    copy_array(destination.filter_states, source.filter_states)
    copy_array(destination.shelf_indices, source.shelf_indices)
    destination.frame_count, destination.ringing_mask = source.frame_count, source.ringing_mask


@kernel
def copy_synthesis_state(
    tables: SynthesisTables, destination: SynthesisState, source: SynthesisState
) -> None:
    """Copy all that `synthesize_blocks` changes in `source`, which must have no look-ahead.

    The settings of `reset_synthesis` are not copied.
    """
    copy_array(destination.enhancer.features, source.enhancer.features[:ENHANCER_CONTEXT_BLOCKS])
    destination.enhancer.has_started = source.enhancer.has_started
    destination.phase.phase, destination.phase.pitch = source.phase.phase, source.phase.pitch
    _copy_vocoder_state(destination.renderer.vocoder, source.renderer.vocoder)
    postfilter, source_postfilter = destination.renderer.postfilter, source.renderer.postfilter
    if tables.postfilter is not None and postfilter is not None and source_postfilter is not None:
        _copy_postfilter_state(postfilter, source_postfilter, tables.postfilter.lookahead_frames)
    _copy_low_shelf_state(destination.low_shelves, source.low_shelves)
    destination.discard_count = source.discard_count
