"""Adaptation of a trained variable-rate codebook to other speech."""
