"""A later release, with a new model key and a new codebook version, must read every frozen file.

As a script, this module simulates that release. It runs in its own process, because it replaces
definitions before the modules that use them are imported.
"""

import json
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib import import_module

import pytest

import vqspeech

FUTURE_VERSION = 9


def replace_definition(original, replacement):
    """Rebind every name for `original` in the package's imported modules to `replacement`."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "vqspeech":
            for name, value in list(vars(module).items()):
                if value is original:
                    setattr(module, name, replacement)


def simulate_later_release():
    from vqspeech.config import Config, ModelConfig

    @dataclass(frozen=True, kw_only=True)
    class FutureModelConfig(ModelConfig):
        future_key: bool = False

    @dataclass(frozen=True, kw_only=True)
    class FutureConfig(Config, FutureModelConfig):
        pass

    replace_definition(ModelConfig, FutureModelConfig)
    replace_definition(Config, FutureConfig)

    from vqspeech.codebook import vqb

    vqb.VERSIONS[FUTURE_VERSION] = vqb.VERSIONS[2]


def describe_later_release():
    """Return what the simulated release writes, and its result in each frozen check."""
    simulate_later_release()
    codebook = replace(vqspeech.Codebook.load("narrowband-1"))
    changed = replace(codebook, config=replace(codebook.config, future_key=True))
    return {
        "codebook_version": codebook.to_bytes()[4],
        "identity": codebook.identity.hex(),
        "key_changes_identity": changed.identity != codebook.identity,
        "checks": import_module("frozen").run_checks(),
    }


@pytest.mark.slow
def test_new_model_key_and_codebook_version_keep_frozen_files_readable():
    from . import frozen

    output = subprocess.check_output([sys.executable, __file__], timeout=600)
    assert json.loads(output) == {
        "codebook_version": FUTURE_VERSION,
        "identity": frozen.BUNDLED["narrowband-1"][0],
        "key_changes_identity": True,
        "checks": dict.fromkeys(frozen.CHECKS, "passed"),
    }


if __name__ == "__main__":
    print(json.dumps(describe_later_release()))
