import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest

from vqspeech.cli import main


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr_lines: list[str]

    @property
    def error(self):
        """Assert that the run failed with exactly one error line, and return that line."""
        assert self.status != 0
        (line,) = self.stderr_lines
        assert line.startswith("vqspeech: error: ")
        return line

    @property
    def log(self):
        """Assert that the run succeeded, and return its standard error."""
        assert self.status == 0, self.stderr_lines
        return "\n".join(self.stderr_lines)


@pytest.fixture(autouse=True)
def working_directory(sample, tmp_path, monkeypatch):
    """Change to a temporary directory that contains only memo.wav: 7.1 s of speech at 16 kHz."""
    shutil.copy(sample / "reader" / "0870.wav", tmp_path / "memo.wav")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command line in this process, avoiding start-up time."""

    def run_cli(command, *extra_args):
        with pytest.raises(SystemExit) as exit_info:
            main([*command.split(), *map(str, extra_args)])
        stdout, stderr = capsys.readouterr()
        return CommandResult(exit_info.value.code, stdout, stderr.splitlines())

    return run_cli


@pytest.fixture
def start_cli():
    """Return a function that starts a command line as a subprocess with piped streams."""
    processes = []

    def start_cli(command, **popen_options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        args = [sys.executable, "-m", "vqspeech", *command.split()]
        processes.append(subprocess.Popen(args, bufsize=0, **pipes | popen_options))
        return processes[-1]

    yield start_cli
    for process in processes:
        with process:
            process.kill()
