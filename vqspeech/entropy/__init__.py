"""Entropy coding with integer symbol frequencies."""
