"""Scoring of degraded signals against one reference recording, whose analysis is cached."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.audio import resample
from vqspeech.audio.recordings import Recording
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation.alignment import slice_with_padding, split_evenly
from vqspeech.evaluation.metrics import (
    DECIMALS,
    METRICS,
    NEURAL_METRIC_KEYS,
    SIGNAL_METRIC_KEYS,
    WIDEBAND_RATE,
    Row,
    get_band_fields,
)
from vqspeech.evaluation.neural_metrics import NeuralScorer, require_neural_packages
from vqspeech.evaluation.perceptual_metrics import (
    NO_UTTERANCE_REASON,
    PESQ_MAX_SECONDS,
    MetricUnavailableError,
    StoiScorer,
    compute_pesq,
)
from vqspeech.evaluation.spectral_metrics import (
    PitchContour,
    compute_frame_distortions,
    compute_power_db,
    compute_speech_threshold_db,
    extract_frames,
    track_pitch,
)
from vqspeech.utils.fork_safety import cached_property

# Longer recordings are scored in chunks of equal length, which bounds memory use.
MAX_CHUNK_SECONDS = 60
MIN_SPEECH_FRAMES = 30
GROSS_PITCH_ERROR_RATIO = 0.2

# A metric key, the chunk's score or the reason that it has none, and the chunk's weight.
ChunkScore = tuple[str, float | str, int]


def select_metric_keys(*, pesq: bool, neural: bool, required: Iterable[str] = ()) -> list[str]:
    """Return the keys of the metrics to compute. `required` keys override both switches."""
    excluded = {*(() if pesq else ["pesq"]), *(() if neural else NEURAL_METRIC_KEYS)} - {*required}
    keys = [key for key in METRICS if key not in excluded]
    if set(keys) & set(NEURAL_METRIC_KEYS):
        require_neural_packages()
    return keys


class RecordingScorer:
    """Computes the metrics in `keys` against `recording`, which is read once per sample rate."""

    def __init__(self, recording: Recording, keys: Collection[str]) -> None:
        self._keys = keys
        self._name = recording.name
        # The closures do not refer to `self`: a reference cycle would delay freeing the samples.
        read_samples = self.read_samples = cache(recording.read)
        self._get_signal_scorer = cache(lambda rate: SignalScorer(read_samples(rate), rate))
        self._get_neural_scorer = cache(
            lambda: NeuralScorer(read_samples(WIDEBAND_RATE), recording.transcript)
        )

    def get_duration(self, sample_rate: int) -> float:
        """Return the duration in seconds at `sample_rate`. An empty recording is an error."""
        if not (sample_count := len(self.read_samples(sample_rate))):
            raise VQSpeechError(f"{self._name}: contains no samples")
        return sample_count / sample_rate

    def score(self, degraded: Float32, degraded_rate: int, scoring_rate: int) -> Row:
        """Return the signal metrics at `scoring_rate`, and the neural metrics at 16 kHz."""
        row = get_band_fields(scoring_rate)
        row |= self._score_signal(degraded, degraded_rate, scoring_rate)
        if set(self._keys).isdisjoint(NEURAL_METRIC_KEYS):
            return row
        wideband = self._resample_to_reference(degraded, degraded_rate, WIDEBAND_RATE)
        reason = self._get_signal_scorer(scoring_rate).unscorable_reason
        return _merge_scores(row, self._get_neural_scorer().score(wideband, self._keys, reason))

    def rescore(self, row: Row, degraded: Float32, degraded_rate: int, scoring_rate: int) -> Row:
        """Return a copy of `row` with its signal metrics recomputed at `scoring_rate`."""
        scores = self._score_signal(degraded, degraded_rate, scoring_rate)
        reasons = {
            key: reason for key, reason in row["not_available"].items() if key in NEURAL_METRIC_KEYS
        }
        row = row | get_band_fields(scoring_rate) | {"not_available": reasons}
        return _merge_scores(row, scores)

    def _score_signal(self, degraded: Float32, degraded_rate: int, scoring_rate: int) -> Row:
        resampled = self._resample_to_reference(degraded, degraded_rate, scoring_rate)
        return self._get_signal_scorer(scoring_rate).score(resampled, self._keys)

    def _resample_to_reference(self, degraded: Float32, input_rate: int, rate: int) -> Float32:
        """Return `degraded` at `rate`, truncated or zero-padded to the reference's length."""
        length = len(self.read_samples(rate))
        return slice_with_padding(resample(degraded, input_rate, rate), 0, length)


class SignalScorer:
    """Computes the non-neural metrics against one `reference` signal at one sample rate.

    `unscorable_reason` is None unless the reference has too little speech for any metric.
    """

    def __init__(self, reference: Float32, sample_rate: int) -> None:
        self._reference = reference
        self._sample_rate = sample_rate
        spans = split_evenly(len(reference), MAX_CHUNK_SECONDS * sample_rate)
        powers_db = [self._compute_frame_powers_db(span) for span in spans]
        self._threshold_db = compute_speech_threshold_db(np.concatenate(powers_db))
        masks = [power_db > self._threshold_db for power_db in powers_db]
        # The spans that contain speech, each with the mask of its speech frames.
        self._chunks = [(span, mask) for span, mask in zip(spans, masks, strict=True) if mask.any()]
        self.unscorable_reason = None
        if (speech_frame_count := sum(map(np.count_nonzero, masks))) < MIN_SPEECH_FRAMES:
            is_too_short = speech_frame_count or (len(reference) and not len(masks[0]))
            self.unscorable_reason = "under 0.3 s of speech" if is_too_short else "silent"

    def score(self, degraded: Float32, keys: Collection[str] = SIGNAL_METRIC_KEYS) -> Row:
        """Return the metrics in `keys` for `degraded`, which must be aligned and of equal length.

        An undefined metric is None, and `not_available` maps its key to the reason.
        """
        row: Row = {key: None for key in SIGNAL_METRIC_KEYS if key in keys}
        if self.unscorable_reason:
            return row | {"not_available": dict.fromkeys(row, self.unscorable_reason)}
        weighted_scores = defaultdict(list)
        reasons = {}
        for method in dict.fromkeys(_METHOD_BY_KEY[key] for key in row):
            for key, value, weight in method(self, degraded):
                if isinstance(value, str):
                    reasons[key] = value
                else:
                    weighted_scores[key].append((value, weight))
        for key in row.keys() & weighted_scores:
            values, weights = zip(*weighted_scores[key], strict=True)
            row[key] = round(float(np.average(values, weights=weights)), DECIMALS)
        return row | {"not_available": {key: reasons[key] for key in row if row[key] is None}}

    def _compute_frame_powers_db(self, span: slice) -> Array:
        return compute_power_db(extract_frames(self._reference[span], self._sample_rate))

    def _score_spectra(self, degraded: Float32) -> Iterator[ChunkScore]:
        for span, is_speech in self._chunks:
            distortions = compute_frame_distortions(
                extract_frames(self._reference[span], self._sample_rate, is_speech),
                extract_frames(degraded[span], self._sample_rate, is_speech),
                self._sample_rate,
            )
            lsd_db = distortions.log_spectral_db
            yield _average_frames("itakura_saito", distortions.itakura_saito)
            yield _average_frames("lsd_db", lsd_db)
            yield _average_frames("lsd_over_2db_percent", 100 * (lsd_db > 2))
            yield _average_frames("lsd_over_4db_percent", 100 * (lsd_db > 4))
            yield _average_frames("level_error_db", distortions.level_error_db)

    def _track_pitch(self, samples: Float32) -> list[PitchContour]:
        return [
            track_pitch(samples[span], self._sample_rate, len(is_speech))
            for span, is_speech in self._chunks
        ]

    @cached_property
    def _reference_contours(self) -> list[PitchContour]:
        return self._track_pitch(self._reference)

    def _score_pitch(self, degraded: Float32) -> Iterator[ChunkScore]:
        contours = self._reference_contours, self._track_pitch(degraded)
        for (_, is_speech), expected, actual in zip(self._chunks, *contours, strict=True):
            both_voiced = is_speech & expected.voiced & actual.voiced
            ratio = actual.hz[both_voiced] / expected.hz[both_voiced]
            is_gross = np.abs(ratio - 1) > GROSS_PITCH_ERROR_RATIO
            cents = np.abs(1200 * np.log2(ratio[~is_gross]))
            is_mismatch = (expected.voiced & actual.unvoiced) | (expected.unvoiced & actual.voiced)
            yield _average_frames("voicing_error_percent", 100 * is_mismatch[is_speech])
            yield _average_frames(
                "gross_pitch_error_percent", 100 * is_gross, "no frame is voiced in both recordings"
            )
            yield _average_frames(
                "pitch_error_cents", cents, "no frame has nearly the same pitch in both recordings"
            )

    @cached_property
    def _stoi_scorers(self) -> list[StoiScorer]:
        return [StoiScorer(self._reference[span], self._sample_rate) for span, _ in self._chunks]

    def _score_intelligibility(self, degraded: Float32) -> Iterator[ChunkScore]:
        for (span, is_speech), scorer in zip(self._chunks, self._stoi_scorers, strict=True):
            scores: tuple[float | str, ...]
            try:
                scores = scorer.compute_scores(degraded[span])
            except MetricUnavailableError as error:
                scores = (str(error), str(error))
            yield "stoi", scores[0], int(is_speech.sum())
            yield "estoi", scores[1], int(is_speech.sum())

    def _score_pesq(self, degraded: Float32) -> Iterator[ChunkScore]:
        # This reason applies if no chunk contains speech.
        yield "pesq", NO_UTTERANCE_REASON, 0
        for span in split_evenly(len(self._reference), PESQ_MAX_SECONDS * self._sample_rate):
            is_speech = self._compute_frame_powers_db(span) > self._threshold_db
            if weight := int(np.count_nonzero(is_speech)):
                score: float | str
                try:
                    score = compute_pesq(self._reference[span], degraded[span], self._sample_rate)
                except MetricUnavailableError as error:
                    score = str(error)
                yield "pesq", score, weight


_METHOD_BY_KEY = dict.fromkeys(SIGNAL_METRIC_KEYS, SignalScorer._score_spectra) | {
    "estoi": SignalScorer._score_intelligibility,
    "stoi": SignalScorer._score_intelligibility,
    "pesq": SignalScorer._score_pesq,
    "pitch_error_cents": SignalScorer._score_pitch,
    "gross_pitch_error_percent": SignalScorer._score_pitch,
    "voicing_error_percent": SignalScorer._score_pitch,
}


def _average_frames(key: str, values: Array, reason_if_empty: str = "") -> ChunkScore:
    return key, float(values.mean()) if len(values) else reason_if_empty, len(values)


def _merge_scores(row: Row, scores: Row) -> Row:
    return row | scores | {"not_available": row["not_available"] | scores["not_available"]}
