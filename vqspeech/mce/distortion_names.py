"""Names of the distortion measures, in a module of their own so that configs load quickly."""

from vqspeech.errors import VQSpeechError

ITAKURA_SAITO, CEPSTRAL, WEIGHTED_LSF = "itakura-saito", "cepstral", "weighted-lsf"
DISTORTION_NAMES = (ITAKURA_SAITO, "likelihood-ratio", CEPSTRAL, WEIGHTED_LSF)


def check_distortion(name: object) -> str:
    """Return `name` if it is one of `DISTORTION_NAMES`."""
    if not isinstance(name, str) or name not in DISTORTION_NAMES:
        raise VQSpeechError(
            f"distortion must be one of {', '.join(DISTORTION_NAMES)}, not {name!r}"
        )
    return name
