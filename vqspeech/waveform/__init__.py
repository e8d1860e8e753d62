"""The waveform layer: MDCT coefficients that are coded with the base layer as their model."""
