import ast
import shutil
import subprocess
import sys
from pathlib import Path

import vqspeech

PACKAGE = Path(vqspeech.__file__).parent
# Each imports only from those before it.
IMPORT_ORDER = [
    *("errors", "arrays", "utils", "kernels", "distributed", "mce", "entropy", "config", "dsp"),
    *("audio", "analysis", "payload", "quantization", "synthesis", "waveform", "container"),
    *("codebook", "core", "codec", "batch", "training", "evaluation", "classification", "study"),
    "cli",
]
# The error codes import nothing, and the kernels of any package may return them.
STATUS_MODULE = "vqspeech.core.status"


def test_packages_import_in_one_direction():
    for path in PACKAGE.rglob("*.py"):
        package = Path(path.relative_to(PACKAGE).parts[0]).stem
        if package.startswith("__"):
            continue
        if path == PACKAGE / "core" / "status.py":
            package = IMPORT_ORDER[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vqspeech":
                if node.module == STATUS_MODULE:
                    continue
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert IMPORT_ORDER.index(name) <= IMPORT_ORDER.index(package), (
                        f"{path} imports {name}"
                    )


def test_package_imports_from_a_copy_of_its_directory(tmp_path):
    """Python that starts in a clone imports that copy, and not the installed one."""
    shutil.copytree(PACKAGE, tmp_path / "vqspeech", ignore=shutil.ignore_patterns("__pycache__"))
    program = "import vqspeech; print(vqspeech.__file__, vqspeech.load_config('classic').order)"
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=120
    )
    assert output.split() == [str(tmp_path / "vqspeech" / "__init__.py"), "10"]
