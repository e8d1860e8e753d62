"""The process of the `vqspeech` command, and of `python -m vqspeech`."""

import atexit
import gc
import os
import sys
from typing import NoReturn

_GC_THRESHOLD_OBJECTS = 100_000


def run_process() -> NoReturn:
    """Run the command in `sys.argv`, with interpreter settings that shorten a brief run."""
    # Imports create many objects and no garbage, so frequent collections would only slow them.
    gc.set_threshold(_GC_THRESHOLD_OBJECTS)
    # Handlers run in reverse order, so this one follows those of the libraries imported below.
    atexit.register(_exit_without_teardown)
    status = None
    try:
        from vqspeech.cli import main

        main()
    except SystemExit as exit_request:
        status = exit_request.code
        raise
    finally:
        # After a failure, destructors may still have to close files.
        if status != 0:
            atexit.unregister(_exit_without_teardown)


def _exit_without_teardown() -> NoReturn:
    """Exit with status 0, without freeing the modules and their objects one by one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    run_process()
