"""Classification of recordings by Shore's rule: the codebook with minimum distortion is chosen."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from numpy.typing import ArrayLike

from vqspeech.analysis.frontend import extract_active_frames
from vqspeech.arrays import Float32
from vqspeech.audio import check_sample_rate, convert_to_mono, read_fixed_chunks, resample
from vqspeech.audio.corpus import expand_paths
from vqspeech.audio.recordings import Recording
from vqspeech.audio.samples import check_channel
from vqspeech.codebook import CodebookSource, resolve_codebook
from vqspeech.config import FRONT_END_KEYS
from vqspeech.errors import VQSpeechError
from vqspeech.mce.distortions import DISTORTIONS
from vqspeech.quantization.fixed_rate import FixedRateQuantizer
from vqspeech.utils.atomic_files import StrPath
from vqspeech.utils.progress import Progress
from vqspeech.utils.threads import map_ordered

LabelledCodebooks = Iterable[StrPath] | Mapping[str, CodebookSource]
ResultRow = dict[str, Any]

# Each of these keys changes the scores of all speakers, so the codebooks must agree on them.
_SHARED_KEYS = (*FRONT_END_KEYS, "gate_db", "size", "distortion")


def classify(
    recordings: StrPath | Iterable[StrPath],
    codebooks: LabelledCodebooks,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
    channel: int | None = None,
) -> list[ResultRow]:
    """Return a result row for each recording, in input order.

    Args:
        recordings: audio files, directories or file lists.
        codebooks: `.vqb` files, whose stems are their labels, or a mapping from label to codebook.
        channel: the channel of each recording to use, counting from 1. By default they are mixed.

    A row has the `file`, the best `label`, and in `scores` each codebook's mean distortion over
    `speech_seconds` of audio. For a silent or unreadable recording, `label` is None and `error` has
    the reason.
    """
    return classify_files(expand_paths(recordings), codebooks, threads, progress, channel)


def classify_files(
    files: list[Path],
    codebooks: LabelledCodebooks,
    threads: int | None,
    progress: Progress | None,
    channel: int | None,
) -> list[ResultRow]:
    """Return the rows of `classify` for `files`, which has no directories or file lists."""
    classifier = _Classifier(codebooks)
    rows: list[ResultRow] = []
    classify_file = partial(classifier.classify_file, channel=check_channel(channel))
    for row in map_ordered(classify_file, files, threads):
        rows.append(row)
        if progress:
            progress("classifying", len(rows), len(files))
    return rows


def classify_samples(
    samples: ArrayLike, sample_rate: int, codebooks: LabelledCodebooks
) -> ResultRow:
    """Return the row of `classify`, without its `file` key, for `samples` at `sample_rate` Hz."""
    classifier = _Classifier(codebooks)
    mono = convert_to_mono(samples)
    mono = resample(mono, check_sample_rate(sample_rate), classifier.config.sample_rate)
    starts = range(0, len(mono) + 1, chunk_samples := classifier.chunk_samples)
    return classifier.classify_chunks(mono[start : start + chunk_samples] for start in starts)


class _Classifier:
    """A set of labelled fixed-rate codebooks whose distortions are comparable."""

    def __init__(self, codebooks: LabelledCodebooks) -> None:
        sources = codebooks if isinstance(codebooks, Mapping) else _label_by_stem(codebooks)
        self._quantizers = {label: _load_quantizer(label, each) for label, each in sources.items()}
        if not self._quantizers:
            raise VQSpeechError("there is no codebook to classify with: pass one for each class")
        (first_label, first_quantizer), *others = self._quantizers.items()
        self.config = first_quantizer.config
        self.chunk_samples = self.config.segment_blocks * self.config.block_samples
        for label, quantizer in others:
            for key in _SHARED_KEYS:
                expected, actual = getattr(self.config, key), getattr(quantizer.config, key)
                if actual != expected:
                    raise VQSpeechError(
                        f"the scores of {first_label} and {label} cannot be compared, since their "
                        f"{key} differs ({expected} and {actual}): train both with one config"
                    )

    def classify_file(self, path: Path, channel: int | None) -> ResultRow:
        try:
            recording = Recording(str(path), path, channel=channel)
            chunks = read_fixed_chunks(recording, self.config.sample_rate, self.chunk_samples)
            row = self.classify_chunks(chunks)
        except VQSpeechError as error:
            row = _create_error_row(str(error).removeprefix(f"{path}: "))
        return {"file": str(path), **row}

    def classify_chunks(self, chunks: Iterable[Float32]) -> ResultRow:
        frames = extract_active_frames(chunks, self.config)
        if not len(frames):
            return _create_error_row("it is silent, so there is nothing to classify")
        vectors = DISTORTIONS[self.config.distortion].compute_rows(frames)
        scores = {
            label: quantizer.compute_mean_distortion(vectors)
            for label, quantizer in self._quantizers.items()
        }
        return {
            "label": min(scores, key=scores.__getitem__),
            "scores": scores,
            "speech_seconds": round(len(frames) * self.config.frame_seconds, 3),
            "error": None,
        }


def _create_error_row(reason: str) -> ResultRow:
    return {"label": None, "scores": {}, "speech_seconds": 0.0, "error": reason}


def _load_quantizer(label: str, source: CodebookSource) -> FixedRateQuantizer:
    codebook = resolve_codebook(source)
    if not codebook.config.fixed_rate:
        raise VQSpeechError(
            f"{label} is a variable-rate codebook, whose distortion depends on the bit rate and "
            'cannot be compared: train it with `config="speaker"`'
        )
    return cast(FixedRateQuantizer, codebook.quantizer)


def _label_by_stem(paths: Iterable[StrPath]) -> dict[str, CodebookSource]:
    sources: dict[str, CodebookSource] = {}
    for path in paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]:
        if not isinstance(path, str | os.PathLike):
            raise VQSpeechError("a codebook in memory needs a label: pass {label: codebook, ...}")
        if (label := Path(path).stem) in sources:
            raise VQSpeechError(f"{sources[label]} and {path} would both be {label!r}: rename one")
        sources[label] = path
    return sources
