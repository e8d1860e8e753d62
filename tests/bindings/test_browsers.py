"""The page and the player in Chromium and Firefox. browser_tests.js has the test cases."""

import os
import shutil
import subprocess
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.audio import resample
from vqspeech.container.file_format import MetadataHeader
from vqspeech.core.model_file import export_model

from ..codebook.derived import create_derived_codebook
from ..formats import frozen
from .builds import TEST_DIRECTORY, find_program, install_node_packages, run_command

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"> & é'
START_TIMEOUT_SECONDS = 30


class PlainRequestHandler(SimpleHTTPRequestHandler):
    """A server with no range requests, no special headers, and no media type for WebAssembly."""

    def guess_type(self, path):
        return "application/octet-stream" if path.endswith(".wasm") else super().guess_type(path)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site_directory(web_directory, speech, three_hour_file, tmp_path_factory):
    """Return a directory of test files, which has the built files in the subdirectory codec."""
    directory = tmp_path_factory.mktemp("site")
    shutil.copytree(web_directory, directory / "codec")
    chapters = [{"start": 0, "title": "Opening"}, {"start": 12, "title": MARKUP}]
    talk = vqspeech.encode(
        speech, 16000, tags={"title": MARKUP, "artist": "Zoë"}, chapters=chapters
    )
    files = {
        "talk.vqs": talk,
        "truncated.vqs": talk[:-5],
        "long.vqs": MetadataHeader({"title": "Long"}).pack() + three_hour_file,
        "own.vqs": (frozen.V1 / "small.vqs").read_bytes(),
        "own.vqm": export_model(frozen.load_codebook("small")),
        "derived.vqs": vqspeech.encode(speech[:48_000], 16000, codebook=create_derived_codebook()),
        "derived.vqb": create_derived_codebook().to_bytes(),
        "notes.txt": b"This is not audio.",
        "player.html": b"""<!doctype html><link rel="icon" href="data:,">
            <script type="module" src="codec/vqspeech.js"></script>
            <vqs-player src="talk.vqs"></vqs-player>""",
    }
    for name, data in files.items():
        (directory / name).write_bytes(data)
    stereo = np.outer(resample(speech[:64_000], 16000, 44100), [1, -1])
    soundfile.write(directory / "stereo.flac", stereo, 44100)
    return directory


@pytest.fixture(scope="module")
def site_url(site_directory):
    handler = partial(PlainRequestHandler, directory=site_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def audio_server_address(tmp_path_factory):
    """Start a PulseAudio server that discards its input. Firefox's audio clock needs a device."""
    directory = tmp_path_factory.mktemp("audio")
    socket_path = directory / "socket"
    command = [
        *(find_program("pulseaudio"), "-n", "--exit-idle-time=-1", "--log-level=error"),
        "--load=module-null-sink norewinds=1",
        f"--load=module-native-protocol-unix auth-anonymous=1 socket={socket_path}",
    ]
    environment = os.environ | dict.fromkeys(["HOME", "XDG_RUNTIME_DIR"], str(directory))
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with subprocess.Popen(command, env=environment) as process:
        while not socket_path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        yield f"unix:{socket_path}"
        process.terminate()


@pytest.mark.parametrize("browser", ["chromium", "firefox"])
def test_page_and_player(browser, site_directory, site_url, audio_server_address, speech, tmp_path):
    environment = os.environ | {
        "BROWSER_NAME": browser,
        "BROWSER_PATH": shutil.which(f"{browser}-esr") or find_program(browser),
        "PULSE_SERVER": audio_server_address,
        "PACKAGE_DIRECTORY": str(install_node_packages()),
        "SITE_DIRECTORY": str(site_directory),
        "SITE_URL": site_url,
        "DOWNLOAD_DIRECTORY": str(tmp_path),
        "MARKUP": MARKUP,
    }
    run_command(find_program("node"), TEST_DIRECTORY / "browser_tests.js", env=environment)

    data = (tmp_path / "stereo-1100.vqs").read_bytes()
    samples, rate = vqspeech.decode(data)
    assert vqspeech.describe(data)["bitrate"] == pytest.approx(1050, abs=50)
    assert samples.std() == pytest.approx(speech[:64_000].std(), rel=0.25)
    saved_samples, saved_rate = soundfile.read(tmp_path / "stereo-1100.wav")
    assert saved_rate == rate
    np.testing.assert_allclose(saved_samples, samples, atol=2e-3)
