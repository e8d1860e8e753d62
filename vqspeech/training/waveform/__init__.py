"""Training of the waveform layer's two networks and its symbol frequencies."""
