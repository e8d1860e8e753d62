"""A very-low-bit-rate speech codec and toolkit.

>>> data = vqspeech.encode(samples, sample_rate, bitrate=600)
>>> samples, sample_rate = vqspeech.decode(data)
"""

from functools import cache as _cache
from importlib import import_module
from typing import Any

from vqspeech.utils.fork_safety import register_fork_handlers as _register_fork_handlers

_register_fork_handlers()


@_cache
def _attach_stub() -> Any:
    """Return the `__getattr__`, `__dir__` and `__all__` for the public names in __init__.pyi.

    The stub is parsed, and each name imported, on first use. That keeps start-up fast.
    """
    import lazy_loader

    return lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("vqspeech")
    get_attribute, _, names = _attach_stub()
    if name == "__all__":
        return [each for each in names if each not in ("audio", "mce", "study")]
    return get_attribute(name)


def __dir__() -> list[str]:
    return _attach_stub()[1]()
