"""Runs the `pesq` package in worker processes.

It holds the GIL and has global state, so in this process it would stop every other thread.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from typing import Any

from vqspeech.errors import VQSpeechError

_WORKER_PROGRAM = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
import pesq
while True:
    arguments = pickle.load(sys.stdin.buffer)
    try:
        score = float(pesq.pesq(*arguments))
    except (pesq.NoUtterancesError, pesq.BufferTooShortError):
        score = None
    pickle.dump(score, sys.stdout.buffer)
    sys.stdout.flush()
"""
# By process ID, since a forked child must not use its parent's. A worker ends with its input pipe.
_idle_workers: defaultdict[int, list[Any]] = defaultdict(list)


@atexit.register
def _stop_idle_workers() -> None:
    for worker in _idle_workers.pop(os.getpid(), []):
        worker.kill()
        worker.communicate()


def run_pesq(*arguments: Any) -> float | None:
    """Return `pesq.pesq(*arguments)`, or None if that finds no utterance."""
    idle_workers = _idle_workers[os.getpid()]
    worker: Any
    try:
        worker = idle_workers.pop()
    except IndexError:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        pickle.dump(sys.path, worker.stdin)
    try:
        pickle.dump(arguments, worker.stdin)
        worker.stdin.flush()
        score: float | None = pickle.load(worker.stdout)
    except (BrokenPipeError, EOFError):
        raise VQSpeechError(
            f"the PESQ process ended with status {worker.wait()}: pass `pesq=False`"
        ) from None
    idle_workers.append(worker)
    return score
