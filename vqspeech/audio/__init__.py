"""Conversion between audio files or arrays and mono float32 samples."""

import lazy_loader

# Each name loads on first use, so that coding an array does not import the file formats.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
