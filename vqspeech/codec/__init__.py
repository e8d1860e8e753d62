"""The complete codec: samples to files, packets or bare frames, and back."""

import lazy_loader

# Each name loads on first use, so that decoding does not import the encoder.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
