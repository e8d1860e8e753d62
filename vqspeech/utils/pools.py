"""Reuse of large workspaces, which cost more to create than a short recording costs to encode."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

# These limits bound the memory that is retained between calls.
_MAX_POOL_COUNT, _MAX_IDLE_WORKSPACES = 6, 4

_Workspace = TypeVar("_Workspace")


@contextmanager
def borrow_workspace(
    create: Callable[..., _Workspace], *arguments: Hashable
) -> Iterator[_Workspace]:
    """Yield an earlier result of `create(*arguments)` that is not in use, or else a new one.

    The workspace keeps the contents that its last user left.
    """
    pool = _get_pool(create, arguments)
    try:
        workspace = pool.pop()
    except IndexError:
        workspace = create(*arguments)
    yield workspace
    pool.append(workspace)


@lru_cache(maxsize=_MAX_POOL_COUNT)
def _get_pool(create: Callable[..., Any], arguments: tuple[Hashable, ...]) -> deque[Any]:
    # A deque is thread-safe without a lock, which a fork could leave held.
    return deque(maxlen=_MAX_IDLE_WORKSPACES)
