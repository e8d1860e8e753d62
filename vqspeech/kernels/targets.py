"""The instruction sets that kernels are compiled for."""

import os
import platform
from functools import cache
from typing import NamedTuple

from vqspeech.errors import VQSpeechError

CHECKED = "checked"
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_AVX2_FEATURES = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512_FEATURES = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_WEBASSEMBLY_FEATURES = ("simd128", "bulk-memory", "nontrapping-fptoint", "sign-ext")


class Target(NamedTuple):
    """An instruction set, as LLVM names its `cpu` and the `features` that a processor must have."""

    name: str
    architecture: str
    cpu: str
    features: tuple[str, ...] = ()
    checks_bounds: bool = False

    def qualify_symbol(self, symbol: str) -> str:
        """Return a kernel's `symbol` for this target, so that one library can hold several."""
        return f"{symbol}_{self.name.replace('-', '_')}"


# Each architecture's targets are in order of increasing speed.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64", "x86_64", "x86-64"),
        Target("avx2", "x86_64", "x86-64-v3", _AVX2_FEATURES),
        Target("avx512", "x86_64", "x86-64-v4", _AVX2_FEATURES + _AVX512_FEATURES),
        Target("arm64", "aarch64", "generic"),
        Target("wasm32", "wasm32", "generic", _WEBASSEMBLY_FEATURES),
    )
}


def list_architecture_targets() -> list[Target]:
    """Return the targets of this machine's architecture, whether or not it can run them."""
    if (architecture := _ARCHITECTURES.get(platform.machine().lower())) is None:
        raise VQSpeechError(f"the processor must be x86-64 or ARM64, not {platform.machine()}")
    return [target for target in TARGETS.values() if target.architecture == architecture]


def list_supported_targets() -> list[Target]:
    """Return the targets that this processor runs, with the fastest last."""
    from llvmlite.binding import get_host_cpu_features

    return [
        target
        for target in list_architecture_targets()
        if not target.features or all(map(get_host_cpu_features().get, target.features))
    ]


@cache
def get_host_target() -> Target:
    """Return the target that `VQSPEECH_TARGET` names, or the fastest that this processor runs."""
    supported = {target.name: target for target in list_supported_targets()}
    *_, fastest = supported.values()
    supported[CHECKED] = fastest._replace(name=f"{fastest.name}-{CHECKED}", checks_bounds=True)
    name = os.environ.get("VQSPEECH_TARGET") or fastest.name
    if name not in supported:
        raise VQSpeechError(
            f"VQSPEECH_TARGET is {name!r}, but on this processor it must be one of: "
            + ", ".join(supported)
        )
    return supported[name]
