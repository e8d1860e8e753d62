"""Traversal of a directory tree that may contain symbolic links."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import HIDDEN_PREFIX

# Symbolic links inside linked directories can double the number of paths to a file at each level.
MAX_VISITS_PER_LINK = 16


def walk_files(directory: Path, *, skip_visited: bool = False) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, except vqspeech's own hidden files.

    Symbolic links are followed unless they form a cycle. A directory is traversed under each of
    its paths, or with `skip_visited` only under the first.
    """

    def raise_walk_error(error: OSError) -> None:
        raise VQSpeechError(f"{error.filename}: cannot be searched ({error.strerror})") from error

    visited: set[str] = set()
    link_visit_counts: Counter[tuple[str, str]] = Counter()
    # Maps each pending directory to the real paths of the directories above it.
    ancestors_by_path: dict[str, tuple[str, ...]] = {}
    for parent, subdirectories, names in os.walk(
        directory, onerror=raise_walk_error, followlinks=True
    ):
        real_path, ancestors = os.path.realpath(parent), ancestors_by_path.pop(parent, ())
        is_pruned = real_path in (visited if skip_visited else ancestors)
        if not is_pruned and ancestors and os.path.islink(parent):
            link = ancestors[-1], os.path.basename(parent)
            link_visit_counts[link] += 1
            is_pruned = link_visit_counts[link] > MAX_VISITS_PER_LINK
            if link_visit_counts[link] == MAX_VISITS_PER_LINK + 1:
                warnings.warn(
                    f"{parent}: this link was already followed through {MAX_VISITS_PER_LINK} "
                    "other paths, and is skipped from now on",
                    stacklevel=1,
                )
        if is_pruned:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = _sort_user_names(subdirectories)
        ancestors_by_path |= {
            os.path.join(parent, name): (*ancestors, real_path) for name in subdirectories
        }
        yield from (Path(parent, name) for name in _sort_user_names(names))


def _sort_user_names(names: list[str]) -> list[str]:
    """Return `names` sorted, without those that start with `HIDDEN_PREFIX`."""
    return sorted(name for name in names if not name.startswith(HIDDEN_PREFIX))
