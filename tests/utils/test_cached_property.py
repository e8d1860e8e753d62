from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier

from vqspeech.utils.fork_safety import cached_property


def test_concurrent_threads_receive_same_cached_value():
    barrier = Barrier(2, timeout=60)

    @dataclass(frozen=True)
    class Model:
        @cached_property
        def table(self):
            barrier.wait()
            return object()

    model = Model()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: model.table, range(2))
    assert first is second is model.table
