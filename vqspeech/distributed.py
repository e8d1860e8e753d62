"""An ordered parallel `map` that runs on local threads or on a Dask cluster."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from vqspeech.errors import VQSpeechError
from vqspeech.utils.threads import Item, Result, map_ordered

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_TIMEOUT_SECONDS = 10.0
# Long enough for a killed worker to restart.
WORKER_TIMEOUT_SECONDS = 30.0
POLL_INTERVAL_SECONDS = 1.0
PENDING_TASKS_PER_THREAD = 3


def map_work(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    threads: int | None = None,
    scheduler: str | None = None,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, with a bounded number of pending tasks.

    The tasks run on `threads` local threads, or on the workers of the Dask `scheduler` address. On
    a cluster, `function` and `items` must be picklable, and paths must be absolute, since each
    worker has its own working directory. `function` and its data are sent only once.
    """
    if scheduler is None:
        return map_ordered(function, items, threads)
    return _map_on_cluster(function, items, scheduler)


def _map_on_cluster(
    function: Callable[[Item], Result], items: Iterable[Item], address: str
) -> Iterator[Result]:
    with _connect_client(address) as client:
        # Unlike scattered data, a task's result is recomputed if the worker that holds it dies.
        remote_function = client.submit(pickle.loads, pickle.dumps(function), pure=False)
        pending: deque[Future] = deque()
        for item in items:
            # Without pickling, Dask would interpret tuples and strings in the item as graph nodes.
            future = client.submit(_run_task, remote_function, pickle.dumps(item), pure=False)
            pending.append(future)
            while len(pending) > PENDING_TASKS_PER_THREAD * _count_worker_threads(client, address):
                yield _wait_for_result(pending.popleft(), client, address)
        while pending:
            yield _wait_for_result(pending.popleft(), client, address)


def _run_task(function: Callable[[Item], Result], pickled_item: bytes) -> Result:
    try:
        return function(pickle.loads(pickled_item))
    except VQSpeechError as error:
        # A file that the client can read may be missing from a worker's file system.
        raise VQSpeechError(f"on a Dask worker: {error}") from error


def _connect_client(address: str) -> "Client":
    try:
        from distributed import Client
    except ImportError:
        raise VQSpeechError(
            "a scheduler needs Dask: install vqspeech with its `dask` extra"
        ) from None
    try:
        if not address:
            raise ValueError("with an empty address, Dask would start a local cluster")
        return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise VQSpeechError(
            f"cannot connect to a Dask scheduler at {address!r}: "
            "start `dask scheduler` and pass the tcp://HOST:PORT that it prints"
        ) from error


def _count_worker_threads(client: "Client", address: str) -> int:
    """Return the cluster's thread count, after waiting up to the timeout if it has no worker."""
    if client.status != "running":
        raise _create_disconnection_error(address)
    try:
        if not (threads := client.nthreads()):
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise VQSpeechError(
            f"the Dask scheduler at {address} has no workers: start `dask worker {address}`"
        ) from None
    except OSError as error:
        raise _create_disconnection_error(address) from error
    return max(1, sum(threads.values()))


def _wait_for_result(future: "Future", client: "Client", address: str) -> Any:
    """Return the result of `future`, checking at each poll that the cluster still has workers."""
    from distributed import KilledWorker, wait

    try:
        while not future.done():
            try:
                with client.as_current():
                    wait(future, timeout=POLL_INTERVAL_SECONDS)
            except TimeoutError:
                _count_worker_threads(client, address)
        return future.result()
    except KilledWorker as error:
        raise VQSpeechError(
            "one task terminated every Dask worker that ran it: "
            "check the workers' logs, and increase their memory limit if they exceeded it"
        ) from error
    except CancelledError as error:
        raise _create_disconnection_error(address) from error


def _create_disconnection_error(address: str) -> VQSpeechError:
    return VQSpeechError(
        f"lost the connection to the Dask scheduler at {address}: restart it and run again"
    )
