"""Tests with real `dask scheduler` and `dask worker` processes on the loopback interface."""

import itertools
import json
import operator
import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import vqspeech
from vqspeech import distributed
from vqspeech.distributed import map_work
from vqspeech.errors import VQSpeechError
from vqspeech.utils.threads import resolve_thread_count

dask = pytest.importorskip("distributed")

ROOT = Path(__file__).parents[1]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
START_TIMEOUT_SECONDS, EXIT_TIMEOUT_SECONDS = 120, 30


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.workers = []
        self.scheduler = self._start_process(
            "scheduler", "--port", "0", "--scheduler-file", "scheduler.json"
        )

    def _start_process(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        return subprocess.Popen(command, cwd=self.directory, stderr=subprocess.DEVNULL)

    @property
    def address(self):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                return json.loads((self.directory / "scheduler.json").read_text())["address"]
            except (OSError, ValueError):
                time.sleep(0.05)
        pytest.fail("the scheduler did not start")

    def start_workers(self, count):
        while len(self.workers) < count:
            options = ["--nthreads", "1", "--no-nanny", "--local-directory", str(self.directory)]
            self.workers.append(self._start_process("worker", self.address, *options))
        with dask.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=START_TIMEOUT_SECONDS)
        return self.address

    def kill_worker(self):
        worker = self.workers.pop()
        worker.kill()
        worker.wait(timeout=EXIT_TIMEOUT_SECONDS)

    def close(self):
        while self.workers:
            self.kill_worker()
        self.scheduler.kill()
        self.scheduler.wait(timeout=EXIT_TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("dask"))) as running:
        yield running


def create_worker_killing_callback(cluster):
    """Return a progress callback that kills one of two workers after the first task."""

    def report_progress(step, done, total):
        if done and len(cluster.workers) == 2:
            cluster.kill_worker()

    return report_progress


def test_map_work_without_scheduler_equals_map():
    assert list(map_work(abs, range(0, -20, -1), threads=3)) == list(range(20))


@pytest.mark.slow
def test_workers_run_tasks_with_unmodified_items(cluster):
    address = cluster.start_workers(2)
    process_ids = set(map_work(operator.call, [os.getpid] * 20, scheduler=address))
    assert process_ids <= {worker.pid for worker in cluster.workers}
    # Dask would run the first of these as a task.
    items = [(abs, -1), ["a", ("b", 2)], {"c": None}]
    assert list(map_work(repr, items, scheduler=address)) == list(map(repr, items))


@pytest.mark.slow
def test_map_work_bounds_pending_tasks(cluster):
    items = iter(range(1000))
    with closing(map_work(abs, items, scheduler=cluster.start_workers(2))) as results:
        assert next(results) == 0
    assert next(items) <= 2 * distributed.PENDING_TASKS_PER_THREAD + 1


@pytest.mark.slow
def test_task_exception_propagates_to_caller(cluster):
    with pytest.raises(VQSpeechError, match="on a Dask worker: threads must be"):
        list(map_work(resolve_thread_count, [1, -1], scheduler=cluster.start_workers(2)))


@pytest.mark.slow
def test_map_work_completes_after_all_workers_are_replaced(cluster):
    table = np.arange(250_000.0)
    results = map_work(partial(np.take, table), range(40), scheduler=cluster.start_workers(2))
    first = [next(results) for _ in range(5)]
    cluster.kill_worker()
    cluster.kill_worker()
    cluster.start_workers(2)
    assert [*first, *results] == list(range(40))


@pytest.mark.slow
def test_report_matches_local_result_after_worker_failure(cluster, monkeypatch):
    # The workers run in another directory, so this relative path must be sent as absolute.
    monkeypatch.chdir(ROOT)
    local = vqspeech.report("corpora/sample", bitrates=600)
    remote = vqspeech.report(
        "corpora/sample",
        bitrates=600,
        scheduler=cluster.start_workers(2),
        progress=create_worker_killing_callback(cluster),
    )
    assert len(cluster.workers) == 1
    assert remote == local


@pytest.mark.slow
def test_training_matches_local_result_after_worker_failure(
    cluster, sample, small_config, small_codebook
):
    report_counter = itertools.count()

    def report_progress(step, done, total):
        if step == "round 2 of 3" and next(report_counter) == 1:
            cluster.kill_worker()

    address = cluster.start_workers(2)
    remote = vqspeech.train(
        sample / "reader", config=small_config, scheduler=address, progress=report_progress
    )
    assert len(cluster.workers) == 1
    assert remote.to_bytes() == small_codebook.to_bytes()


@pytest.mark.slow
def test_map_work_reports_missing_workers_and_lost_scheduler(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "WORKER_TIMEOUT_SECONDS", 0.2)
    with closing(Cluster(tmp_path)) as own_cluster:
        with pytest.raises(VQSpeechError, match="has no workers"):
            list(map_work(abs, [1], scheduler=own_cluster.address))
        results = map_work(time.sleep, [0.05] * 100, scheduler=own_cluster.start_workers(1))
        next(results)
        own_cluster.scheduler.kill()
        with pytest.raises(VQSpeechError, match="lost the connection to the Dask scheduler"):
            list(results)


@pytest.mark.slow
def test_map_work_reports_unreachable_scheduler(monkeypatch):
    monkeypatch.setattr(distributed, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as idle_socket:
        idle_socket.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{idle_socket.getsockname()[1]}", "", "nonsense://"):
            with pytest.raises(VQSpeechError, match="cannot connect to a Dask scheduler"):
                list(map_work(abs, [1], scheduler=address))


def test_map_work_reports_missing_dask_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(VQSpeechError, match="`dask` extra"):
        list(map_work(abs, [1], scheduler="unused"))
