"""Loading of a config by name, from a TOML file, or from a codebook's header."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vqspeech.config.schema import Config
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import is_number

BUILT_IN = ("default", "narrowband", "classic", "speaker")
# Audio at this sample rate or lower gains nothing from a wideband codebook.
NARROWBAND_RATE = 8000
MAX_FILE_BYTES = 1 << 16

ConfigSource = str | os.PathLike[str] | Config


def is_narrowband(source_rate: Any) -> bool:
    return is_number(source_rate) and source_rate <= NARROWBAND_RATE


def load_config(source: ConfigSource = "default", source_rate: int | None = None) -> Config:
    """Load a built-in config by name, or a TOML file whose keys override those of its `base`.

    "default" means "narrowband" if `source_rate`, or the file's own `sample_rate`, is 8 kHz or
    less.
    """
    if isinstance(source, Config):
        return source
    if not isinstance(source, str | os.PathLike):
        raise VQSpeechError(f"config must be a name, a path or a Config, not {source!r}")
    try:
        return create_config(_resolve_settings(source, source_rate))
    except VQSpeechError as error:
        raise VQSpeechError(f"config {source}: {error}") from None


def create_config(settings: Mapping[str, Any]) -> Config:
    """Return a Config from `settings`, which must contain every key that has no default."""
    defaults = {setting.name: setting.default for setting in dataclasses.fields(Config)}
    for key, value in settings.items():
        if isinstance(value, dict):
            raise VQSpeechError(f"there is no section {key!r}: put its keys at the top level")
        if key not in defaults:
            import difflib

            similar_keys = difflib.get_close_matches(key.lower(), defaults, n=1)
            hint = (
                f"did you mean {similar_keys[0]}?"
                if similar_keys
                else f"the keys are {', '.join(defaults)}"
            )
            raise VQSpeechError(f"unknown key {key!r}: {hint}")
    values = defaults | dict(settings)
    if missing_keys := [key for key, value in values.items() if value is dataclasses.MISSING]:
        raise VQSpeechError(f"no value for {', '.join(missing_keys)}")
    return Config(**settings)


def _resolve_settings(source: str | os.PathLike[str], source_rate: int | None) -> dict[str, Any]:
    """Return the keys of the config `source`, merged over those of its base configs."""
    if source == "default" and is_narrowband(source_rate):
        source = "narrowband"
    if source in BUILT_IN:
        settings = _read_toml(Path(__file__).with_name(f"{source}.toml"))
        if source == "default":
            return settings
        source_rate = None
    else:
        settings = _read_toml(Path(source))
        source_rate = settings.get("sample_rate", source_rate)
    base = settings.pop("base", "default")
    if base not in BUILT_IN:
        raise VQSpeechError(f"base must be one of {', '.join(BUILT_IN)}, not {base!r}")
    return _resolve_settings(base, source_rate) | settings


def _read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise VQSpeechError(f"larger than {MAX_FILE_BYTES} bytes, so it is not a config file")
        return tomllib.loads(text)
    except OSError as error:
        names = ", ".join(BUILT_IN)
        raise VQSpeechError(f"{error.strerror}: specify a TOML file, or one of {names}") from None
    except UnicodeDecodeError:
        raise VQSpeechError("not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise VQSpeechError(f"not valid TOML: {error}") from None
