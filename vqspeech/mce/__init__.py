"""Minimum cross-entropy and maximum entropy. `docs/theory.md` maps each equation to a function.

Equation numbers are those of J. E. Shore, NRL Report 8707 (1983). Logarithms are natural.
"""

import lazy_loader

# The names in `__init__.pyi` load on first use, so that the codec does not import SciPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
