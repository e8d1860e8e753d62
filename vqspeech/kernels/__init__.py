"""Python functions that are compiled ahead of time, and their building blocks: see kernels.md."""

from vqspeech.kernels.decorators import Kernel, inline, kernel, strict_kernel
from vqspeech.kernels.structs import Struct

__all__ = ["Kernel", "Struct", "inline", "kernel", "strict_kernel"]
