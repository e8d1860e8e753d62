"""The names, identities and bytes of the codebook files in the package."""

import mmap
from functools import cache
from pathlib import Path

from vqspeech.codebook.delta import expand_delta, is_delta
from vqspeech.errors import VQSpeechError

DEFAULT_NAME, NARROWBAND_DEFAULT_NAME = "wideband-2", "narrowband-2"
# A released codebook is never removed, since users' files refer to it.
BUNDLED_IDENTITIES = {
    DEFAULT_NAME: bytes.fromhex("694b474448b59e195032d2871f6daa35"),
    NARROWBAND_DEFAULT_NAME: bytes.fromhex("6da07dfddcc2306b7621c36ce6e10bd3"),
    "wideband-1": bytes.fromhex("3e7fbd0c252959ecce11dccf4cf18089"),
    "narrowband-1": bytes.fromhex("b3e42fb796bcae8fce641ec7eb0613d3"),
    "speech-1": bytes.fromhex("01df541f99b48f141d6c96ef9cb79718"),
    "realtime-1": bytes.fromhex("a48e93094c66639953b66fdfd0a0fd45"),
    "tokens-1": bytes.fromhex("cdcf3cd5ae458167a950cf16a0bf92b8"),
}
BUNDLED_NAMES = ("default", *BUNDLED_IDENTITIES)


@cache
def read_bundled_file(name: str) -> memoryview:
    """Map a file of the package into memory, and expand it if it is a delta."""
    if name not in BUNDLED_IDENTITIES:
        raise VQSpeechError(f"the base {name!r} is not one of {', '.join(BUNDLED_IDENTITIES)}")
    with Path(__file__).with_name(f"{name}.vqb").open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return memoryview(expand_delta(data, read_base_file)) if is_delta(data) else data


def find_bundled_name(identity_prefix: bytes) -> str | None:
    """Return the name of the bundled codebook whose identity starts with `identity_prefix`."""
    names = (name for name, each in BUNDLED_IDENTITIES.items() if each.startswith(identity_prefix))
    return next(names, None)


def read_base_file(identity: bytes) -> memoryview:
    """Return the bundled file with `identity`, which a delta names as its base."""
    if not (name := find_bundled_name(identity)):
        raise VQSpeechError(
            f"the codebook is derived from the codebook {identity.hex()}, which this release does "
            "not bundle: upgrade vqspeech"
        )
    return read_bundled_file(name)
