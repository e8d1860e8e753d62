"""Noise suppression: a causal recurrent network gives each band of each STFT frame a gain."""
