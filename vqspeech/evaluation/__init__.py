"""Objective evaluation of coded speech: metrics, baseline codecs, and text and HTML reports."""

import lazy_loader

# Each name loads on first use, so that building the kernels needs none of the reports' libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
