"""The build step that compiles the kernels. Everything else is declared in pyproject.toml."""

import compileall
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

SOURCE_DIRECTORY = Path(__file__).resolve().parent


class BuildWithKernels(build_py):
    """Compiles for every processor of this architecture, or in editable mode only for this one."""

    def run(self) -> None:
        super().run()
        sys.path.insert(0, str(SOURCE_DIRECTORY))
        from vqspeech.kernels.object_files import (
            PACKAGE_OBJECT_DIRECTORY,
            Variant,
            build_objects,
            import_all_kernels,
        )
        from vqspeech.kernels.targets import get_host_target, list_architecture_targets

        targets = [get_host_target()] if self.editable_mode else list_architecture_targets()
        paths = build_objects(import_all_kernels(), list(map(Variant, targets)))
        if self.editable_mode:
            # pip byte-compiles only the files that it copies. With PYTHONDONTWRITEBYTECODE set,
            # every run would otherwise compile each module again.
            compileall.compile_dir(SOURCE_DIRECTORY / "vqspeech", quiet=1)
        else:
            directory = self.build_lib / PACKAGE_OBJECT_DIRECTORY.relative_to(SOURCE_DIRECTORY)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            for path in paths:
                shutil.copy(path, directory)


class PlatformDistribution(Distribution):
    """Tags the wheel with the platform, on which its object files depend."""

    def has_ext_modules(self) -> bool:
        return True


setup(cmdclass={"build_py": BuildWithKernels}, distclass=PlatformDistribution)
