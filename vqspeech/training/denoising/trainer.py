"""The denoiser's training loop, on a GPU if there is one."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vqspeech.training.denoising.clips import ClipDataset
from vqspeech.training.denoising.loss import DenoiserLoss
from vqspeech.training.denoising.mixtures import Mixer
from vqspeech.training.denoising.model import DenoiserModel, FeatureExtractor
from vqspeech.training.denoising.signals import RecordingSet
from vqspeech.training.optimizer import MuonOptimizer, compute_learning_rates, record_cuda_graph
from vqspeech.utils.threads import resolve_thread_count

_WEIGHT_DECAY = 0.03
# The new voice, noise and tonal clips of each step, as fractions of the batch size.
_FRESH_CLIP_FRACTIONS = (1 / 16, 1 / 16, 1 / 64)
# A clip stays in the mixer for this many steps.
_BUFFER_STEPS = 200
_REPORT_STEPS = 500


def train_denoiser(
    model: DenoiserModel,
    recordings: tuple[RecordingSet, RecordingSet, RecordingSet | None],
    *,
    step_count: int,
    batch_size: int,
    peak_rate: float,
    seed: int,
) -> Iterator[float]:
    """Train `model` in place on `recordings` of speech, noise and music.

    Yields the recent mean loss, every _REPORT_STEPS steps and at the end.
    """
    is_cuda = torch.cuda.is_available()
    device = torch.device("cuda" if is_cuda else "cpu")
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(seed)
    model.to(device)
    extractor, criterion = FeatureExtractor().to(device), DenoiserLoss().to(device)
    optimizer = MuonOptimizer(model, model.get_hidden_matrices(), 1, _WEIGHT_DECAY)

    clip_counts = tuple(max(round(each * batch_size), 1) for each in _FRESH_CLIP_FRACTIONS)
    buffer_steps = min(_BUFFER_STEPS, step_count)
    loader = DataLoader(
        ClipDataset(*recordings, clip_counts, seed),
        batch_size=None,
        sampler=range(step_count + buffer_steps),
        num_workers=resolve_thread_count(None) - 1,
        pin_memory=is_cuda,
    )
    items = iter(loader)
    mixer = Mixer([count * buffer_steps for count in clip_counts], batch_size, device)
    for item in islice(items, buffer_steps):
        mixer.add_clips(item)
    learning_rate, loss_sum = torch.zeros((), device=device), torch.zeros((), device=device)

    def run_step() -> None:
        noisy, target = mixer.mix_batch()
        features: Tensor = extractor(noisy)
        with torch.autocast(device.type, torch.bfloat16, enabled=is_cuda, cache_enabled=False):
            gains = model(features)
        loss = criterion(gains, *map(extractor.compute_band_powers, (noisy, target)))
        optimizer.step(loss, learning_rate)
        loss_sum.add_(loss.detach())

    step_function = record_cuda_graph(run_step) if is_cuda else run_step
    rates = compute_learning_rates(step_count, peak_rate)
    for first_step in range(0, step_count, _REPORT_STEPS):
        loss_sum.zero_()
        period_rates = rates[first_step : first_step + _REPORT_STEPS].tolist()
        for rate in period_rates:
            mixer.add_clips(next(items))
            learning_rate.fill_(rate)
            step_function()
        yield loss_sum.item() / len(period_rates)
