"""Compiles caravan/kernels into every wheel, editable ones too."""

import os
import runpy
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        build = runpy.run_path(str(Path(self.root, "caravan/kernels/build.py")))
        if not build["is_supported_platform"]():
            return
        library = Path(self._folder.name, f"{build['LIBRARY']}.so")
        flags = shlex.split(os.environ.get("CARAVAN_CXXFLAGS", ""))
        try:
            build["compile_library"](library, flags)
        except (OSError, subprocess.CalledProcessError) as error:
            if "-Werror" in flags:
                raise
            # Caravan then runs on llama.cpp's kernels, and `caravan doctor` says so.
            self.app.display_warning(f"Caravan's kernels could not be built: {error}")
            return
        build_data["force_include"][str(library)] = library.name
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
