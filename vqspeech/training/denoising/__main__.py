"""Train the recurrent denoiser on directories of speech and noise, and write it to OUTPUT."""

from pathlib import Path

import click
import torch

from vqspeech.analysis.denoising.features import TRAINING_RATE
from vqspeech.analysis.denoising.network import read_bundled_weights, write_weights
from vqspeech.audio import find_audio, read_audio
from vqspeech.training.denoising.model import DenoiserModel
from vqspeech.training.denoising.signals import RecordingSet
from vqspeech.training.denoising.trainer import train_denoiser
from vqspeech.utils.atomic_files import open_atomic_output
from vqspeech.utils.threads import map_ordered

_LEARNING_RATE, _FINE_TUNING_RATE = 4e-3, 1.5e-3


def _read_recordings(directory: str) -> RecordingSet:
    paths = find_audio(directory).files
    return RecordingSet(list(map_ordered(lambda path: read_audio(path, TRAINING_RATE)[0], paths)))


@click.command(help=__doc__)
@click.argument("speech", type=click.Path(exists=True))
@click.argument("noise", type=click.Path(exists=True))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--music",
    type=click.Path(exists=True),
    help="Recordings of music, which is kept on its own. By default, all music is synthetic.",
)
@click.option("--steps", type=click.IntRange(1), default=12_000, show_default=True)
@click.option("--batch-size", type=click.IntRange(1), default=16, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--fine-tune", is_flag=True, help="Start from the bundled denoiser.")
def main(
    speech: str,
    noise: str,
    output: Path,
    music: str | None,
    steps: int,
    batch_size: int,
    seed: int,
    fine_tune: bool,
) -> None:
    music_set = _read_recordings(music) if music else None
    recordings = _read_recordings(speech), _read_recordings(noise), music_set
    torch.manual_seed(seed)
    model, peak_rate = DenoiserModel(), _LEARNING_RATE
    if fine_tune:
        model.import_arrays(read_bundled_weights())
        peak_rate = _FINE_TUNING_RATE
    for loss in train_denoiser(
        model, recordings, step_count=steps, batch_size=batch_size, peak_rate=peak_rate, seed=seed
    ):
        with open_atomic_output(output, force=True) as file:
            write_weights(file, model.export_arrays())
        click.echo(f"loss {loss:.5f}")


if __name__ == "__main__":
    main()
