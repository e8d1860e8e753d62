"""The compiler, from kernels to object files. It runs in a process of its own: see `__main__`."""
