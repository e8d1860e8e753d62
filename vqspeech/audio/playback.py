"""Audio playback through PortAudio."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import ModuleType

from vqspeech.arrays import Float32
from vqspeech.errors import VQSpeechError


@contextmanager
def open_playback_device(device: str | None) -> Iterator[tuple[Callable[[Float32], object], int]]:
    """Open `device`, and yield a function that plays mono samples and the sample rate to use.

    `device` is an index or a substring of a name. The rate is the device's default, which is always
    supported. Queued samples finish playing only if the block exits without an exception.
    """
    sounddevice = import_sounddevice()
    device_query = int(device) if device and device.isdecimal() else device
    try:
        try:
            sample_rate = round(
                sounddevice.query_devices(device_query, "output")["default_samplerate"]
            )
        except ValueError as error:
            raise sounddevice.PortAudioError(error) from error
        stream = sounddevice.OutputStream(
            sample_rate, device=device_query, channels=1, dtype="float32"
        )
        with closing(stream):
            stream.start()
            yield stream.write, sample_rate
            stream.stop()
    except sounddevice.PortAudioError as error:
        raise VQSpeechError(
            f"cannot play audio ({error}); choose a `device=` that `python -m sounddevice` lists"
        ) from error


def import_sounddevice() -> ModuleType:
    """Return the optional `sounddevice` module, or raise an error that says how to install it."""
    try:
        import sounddevice
    except ImportError:
        raise VQSpeechError("playing needs sounddevice: pip install 'vqspeech[play]'") from None
    except OSError:
        raise VQSpeechError(
            "playing needs the PortAudio library: install it, as with `apt install libportaudio2`"
        ) from None
    return sounddevice
