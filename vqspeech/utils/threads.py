"""An order-preserving parallel map on a thread pool, and a lock for streaming state."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

from vqspeech.utils.validation import check_integer

MAX_THREADS = 1024

Item = TypeVar("Item")
Result = TypeVar("Result")


class StateLock:
    """A reentrant lock that can be copied and pickled with its owner. A copy is unlocked.

    Kernels release the GIL and check no bounds, so two concurrent calls on one state would corrupt
    memory.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def resolve_thread_count(threads: int | None) -> int:
    """Validate `threads`. If it is None, return the number of cores available to this process."""
    if threads is None:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
    return check_integer("threads", threads, 1, MAX_THREADS)


def map_ordered(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, computed on `threads` threads.

    At most two items per thread are read ahead, which bounds memory. The pool ends with the call,
    so the library is safe in forked workers.
    """
    thread_count = resolve_thread_count(threads)
    remaining = iter(items)
    first_items = list(islice(remaining, 2 if thread_count > 1 else 0))
    if len(first_items) < 2:
        yield from map(function, chain(first_items, remaining))
        return
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first_items, remaining):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
