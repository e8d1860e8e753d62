"""The analysis front end, which measures level, pitch and spectral envelope from samples."""
