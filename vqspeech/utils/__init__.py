"""Utilities with no slow imports: atomic files, threads, fork safety, progress and validation."""
