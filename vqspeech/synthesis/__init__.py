"""Synthesis of samples from decoded parameters."""
