"""The top-level kernels that Python, C and WebAssembly share, with state that the caller owns."""
