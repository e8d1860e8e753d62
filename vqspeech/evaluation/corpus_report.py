"""`report`: evaluation of codebooks on a corpus, at several bit rates and against baselines."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

from vqspeech.audio.recordings import Recording, find_source_rate, is_path
from vqspeech.codebook import CodebookSource
from vqspeech.evaluation.alignment import find_loudest_span
from vqspeech.evaluation.bitrate_search import estimate_curve, find_target_bitrate, validate_targets
from vqspeech.evaluation.diagnostics import (
    CodebookUsage,
    diagnose_codebook,
    summarize_codebook_usage,
)
from vqspeech.evaluation.excerpts import (
    EXCERPT_SECONDS,
    MAX_VERSIONS,
    Clip,
    rescale_span,
    sample_excerpts,
)
from vqspeech.evaluation.inputs import (
    Sources,
    Transcripts,
    attach_transcripts,
    collect_inputs,
    to_list,
)
from vqspeech.evaluation.metrics import (
    ENVELOPE_METRIC_KEYS,
    ReportData,
    Row,
    compute_paired_differences,
    group_by_codec,
    is_band_limited,
    select_comparison_pairs,
    select_scoring_rate,
    summarize_rows,
)
from vqspeech.evaluation.outputs import OutputFiles
from vqspeech.evaluation.report_text import build_conclusions
from vqspeech.evaluation.runner import CodecRun, Runner
from vqspeech.evaluation.scorer import select_metric_keys
from vqspeech.evaluation.settings import (
    Setting,
    build_baseline_settings,
    build_codebook_settings,
    get_coded_sample_rate,
    get_setting_fields,
    load_named_codebooks,
)
from vqspeech.utils.atomic_files import StrPath
from vqspeech.utils.progress import Progress, ignore_progress
from vqspeech.utils.threads import map_ordered

# Maps a setting's label to its rows, one for each file.
RowsBySetting = dict[str, list[Row]]


def report(
    paths: Sources,
    *,
    sample_rate: int | None = None,
    channel: int | None = None,
    bitrates: int | Iterable[int] | None = None,
    codebooks: CodebookSource | Iterable[CodebookSource] = None,
    against: str | Iterable[str] | None = None,
    target: Mapping[str, float] | None = None,
    curve: bool = False,
    pesq: bool = True,
    judges: bool = False,
    transcripts: Transcripts = None,
    json: StrPath | None = None,
    csv: StrPath | None = None,
    html: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ReportData:
    """Encode and decode recordings with each codebook at each bit rate, and score the results.

    Args:
        paths: one or more files, directories, file lists or arrays, or a mapping of names to
            recordings. An array needs `sample_rate`, or the form `(samples, rate)`.
        channel: the channel of each recording to use, counting from 1. By default they are mixed.
        bitrates: bit rates in bit/s; 1200 by default.
        codebooks: the codebooks to evaluate; the bundled one by default.
        against: the baseline codecs to run: "codec2", "opus" or both.
        target: target scores, as in `{"estoi": 0.8}`. The lowest bit rate that meets them is
            added to `bitrates`.
        curve: also estimate ESTOI at other bit rates, from excerpts. `html` implies this.
        pesq: whether to compute PESQ, the slowest of the default metrics.
        judges: add the neural metrics: word error rate, naturalness and speaker similarity.
            They need the `judges` extra.
        transcripts: the path of a transcript table, or a mapping of recording names to text.
        json, csv, html: output paths. `force` allows existing files to be overwritten.

    Returns:
        The same data as the JSON output: see docs/reports.md.

    >>> report("corpora/sample", bitrates=[600, 1200])["summary"][0]["bitrate"]
    600
    """
    targets = validate_targets(target)
    codebook_sources, bitrates = to_list(codebooks), to_list(bitrates)
    metric_keys = select_metric_keys(pesq=pesq, neural=judges, required=targets)
    inputs = collect_inputs(paths, sample_rate, channel)
    output_files = OutputFiles(json, csv, html, force)
    other_input_paths = filter(is_path, [*codebook_sources, transcripts])
    output_files.check_paths([*inputs.paths, *inputs.files, *other_input_paths])
    skipped, source_rate = inputs.skipped, find_source_rate(inputs.recordings)
    table_candidates = [*inputs.paths, *(row["file"] for row in skipped)]
    recordings = attach_transcripts(inputs.recordings, metric_keys, transcripts, table_candidates)
    runner = Runner(threads, scheduler, progress or ignore_progress)

    codebooks_by_name = load_named_codebooks(codebook_sources, source_rate)
    codebook_settings = build_codebook_settings(codebooks_by_name, bitrates)
    baseline_settings = build_baseline_settings(to_list(against), source_rate)
    target_rows = [
        find_target_bitrate(name, codebook, targets, recordings, source_rate, runner)
        for name, codebook in codebooks_by_name.items()
        if targets
    ]
    if found_bitrates := [row["bitrate"] for row in target_rows if row["bitrate"]]:
        codebook_settings = build_codebook_settings(codebooks_by_name, [*bitrates, *found_bitrates])
    settings: list[Setting] = [*codebook_settings, *baseline_settings]
    # Usage is measured at the highest bit rate, because lower ones leave the last stages unused.
    usage_settings = [
        max((s for s in codebook_settings if s.name == name), key=lambda s: s.bitrate or 0)
        for name in codebooks_by_name
    ]
    run = CodecRun(settings, metric_keys, source_rate, [s.label for s in usage_settings])
    file_rows, common_rows, usage_by_codebook = _score_corpus(run, recordings, skipped, runner)
    own_band = _group_by_setting(file_rows, settings)
    common_band = _group_by_setting(common_rows, settings)

    summaries = [_summarize_setting(setting, own_band) for setting in codebook_settings]
    baseline_summaries = [_summarize_setting(setting, own_band) for setting in baseline_settings]
    band_limited = {r["setting"] for r in summaries + baseline_summaries if is_band_limited(r)}
    rescored_settings = [
        setting
        for setting in settings
        if common_band[setting.label][0]["sample_rate"] != own_band[setting.label][0]["sample_rate"]
    ]
    pairs = list(select_comparison_pairs(summaries, baseline_summaries))
    speech_files = {row["file"] for row in file_rows if row["estoi"] is not None}
    speech_recordings = [recording for recording in recordings if recording.name in speech_files]
    excerpts = sample_excerpts(speech_recordings, source_rate, runner)
    curve_excerpts = excerpts if curve or html is not None else []
    result: ReportData = {
        "summary": summaries,
        "baselines": baseline_summaries,
        "narrowband": [_summarize_setting(setting, common_band) for setting in rescored_settings],
        "differences": [
            row
            for pair in pairs
            for row in _compute_differences(pair, own_band, common_band, band_limited)
        ],
        "targets": target_rows,
        "curve": [
            point
            for name, rows in group_by_codec(summaries).items()
            if not (codebook := codebooks_by_name[name]).config.fixed_rate
            for point in estimate_curve(rows, codebook, curve_excerpts, source_rate, runner)
        ],
        "health": [
            summarize_codebook_usage(setting, usage_by_codebook[setting.name])
            | diagnose_codebook(setting.codebook, excerpts)
            for setting in usage_settings
        ],
        "files": file_rows,
        "narrowband_files": [row for s in rescored_settings for row in common_band[s.label]],
        "skipped": skipped,
    }
    result = {"conclusions": build_conclusions(result)} | result
    recordings_by_name = {recording.name: recording for recording in recordings}
    player_settings = _select_player_settings(codebook_settings, baseline_settings, pairs)
    create_clips = partial(_create_clips, recordings_by_name, player_settings, source_rate, threads)
    output_files.write_report(result, create_clips, codebooks_by_name, inputs.paths)
    return result


def _score_corpus(
    run: CodecRun, recordings: Sequence[Recording], skipped: list[Row], runner: Runner
) -> tuple[list[Row], list[Row], dict[str, CodebookUsage]]:
    """Return the fields of `CodecRunResult`, accumulated over `recordings`."""
    rows: list[Row] = []
    common_band_rows: list[Row] = []
    totals: dict[str, CodebookUsage] = {}
    named_recordings = [(recording.name, recording) for recording in recordings]
    for file, result in runner.score_files(run, named_recordings, skipped):
        rows += ({"file": file} | row for row in result.rows)
        common_band_rows += ({"file": file} | row for row in result.common_band_rows)
        for name, usage in result.usage_by_codebook.items():
            totals[name] = totals[name] + usage if name in totals else usage
    return rows, common_band_rows, totals


def _group_by_setting(rows: list[Row], settings: Sequence[Setting]) -> RowsBySetting:
    """Split `rows`, which are ordered by file and then by setting."""
    return {setting.label: rows[i :: len(settings)] for i, setting in enumerate(settings)}


def _summarize_setting(setting: Setting, rows: RowsBySetting) -> Row:
    bandwidth = {"bandwidth_hz": get_coded_sample_rate(setting) // 2}
    return get_setting_fields(setting) | bandwidth | summarize_rows(rows[setting.label])


def _compute_differences(
    pair: tuple[str, str],
    own_band: RowsBySetting,
    common_band: RowsBySetting,
    band_limited: set[str],
) -> Iterator[Row]:
    """Yield each metric's paired difference, in the widest band in which both were scored.

    If a label of `pair` is in `band_limited`, the envelope metrics use `common_band`.
    """
    label, other_label = pair

    def compare_settings(rows: RowsBySetting) -> list[Row]:
        sample_rate = rows[label][0]["sample_rate"]
        fields = {"setting": label, "against": other_label, "sample_rate": sample_rate}
        return [fields | row for row in compute_paired_differences(rows[label], rows[other_label])]

    is_same_band = own_band[label][0]["sample_rate"] == own_band[other_label][0]["sample_rate"]
    narrowband_keys = () if band_limited.isdisjoint(pair) else ENVELOPE_METRIC_KEYS
    widest_rows = compare_settings(own_band if is_same_band else common_band)
    yield from (row for row in widest_rows if row["measure"] not in narrowband_keys)
    yield from (row for row in compare_settings(common_band) if row["measure"] in narrowband_keys)


def _select_player_settings(
    codebook_settings: Sequence[Setting],
    baseline_settings: Sequence[Setting],
    pairs: Iterable[tuple[str, str]],
) -> list[Setting]:
    """Return at most `MAX_VERSIONS` settings, with priority for the baseline modes in `pairs`."""
    settings = [*codebook_settings, *baseline_settings]
    compared_labels = {other_label for _, other_label in pairs}
    by_priority = [*(s for s in baseline_settings if s.label in compared_labels), *settings]
    selected_labels = list(dict.fromkeys(s.label for s in by_priority))[:MAX_VERSIONS]
    return [setting for setting in settings if setting.label in selected_labels]


def _create_clips(
    recordings: Mapping[str, Recording],
    settings: Sequence[Setting],
    source_rate: int,
    threads: int | None,
    name: str,
) -> Iterator[Clip]:
    """Yield the loudest excerpt of recording `name`, then its round trip with each setting."""
    rate = select_scoring_rate([source_rate])
    read_samples = cache(recordings[name].read)
    span = find_loudest_span(read_samples(rate), EXCERPT_SECONDS * rate)
    yield Clip(None, read_samples(rate)[span], rate)

    def code_excerpt(setting: Setting) -> Clip:
        excerpt = read_samples(setting.sample_rate)[rescale_span(span, rate, setting.sample_rate)]
        return Clip(setting.label, setting.round_trip(excerpt).samples, setting.sample_rate)

    yield from map_ordered(code_excerpt, settings, threads)
