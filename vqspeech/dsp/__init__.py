"""Signal processing and parameter types that analysis, quantization and synthesis share."""
