"""The configuration schema and its TOML files. `default.toml` documents each key."""

from vqspeech.config.loading import (
    NARROWBAND_RATE,
    ConfigSource,
    create_config,
    is_narrowband,
    load_config,
)
from vqspeech.config.schema import (
    FRONT_END_KEYS,
    MAX_CODEBOOK_SIZE,
    MAX_STAGES,
    Config,
    ModelConfig,
)

__all__ = [
    "FRONT_END_KEYS",
    "MAX_CODEBOOK_SIZE",
    "MAX_STAGES",
    "NARROWBAND_RATE",
    "Config",
    "ConfigSource",
    "ModelConfig",
    "create_config",
    "is_narrowband",
    "load_config",
]
