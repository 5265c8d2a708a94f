"""Compiles the executors' inner loops. Where that fails, Stoker runs slower ones in Python."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import numpy
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = "*/stoker_*/*.c"


class Compile(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        in_place = version == "editable"
        for source in sorted(Path(self.root).glob(SOURCES)):
            name = source.stem + sysconfig.get_config_var("EXT_SUFFIX")
            library = source.with_name(name) if in_place else Path(self._folder.name, name)
            if self._compile(source, library) and not in_place:
                build_data["force_include"][str(library)] = f"{source.parent.name}/{name}"
                build_data.update(pure_python=False, infer_tag=True)

    def _compile(self, source: Path, library: Path) -> bool:
        library.unlink(missing_ok=True)
        includes = [f"-I{folder}" for folder in (sysconfig.get_path("include"), numpy.get_include())]
        command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-shared", "-fPIC", *includes]
        try:
            subprocess.run([*command, source, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"{source.name} was not compiled, so small samples are slower: {error}")
            return False
        return True

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
