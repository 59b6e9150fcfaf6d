"""A build hook. A lone module cannot carry py.typed, so the wheel has it again as a stub package.

force-include alone will not do: it moves a file, and this has to be a copy.
"""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WheelTypes(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        copy = shutil.copy(Path(self.root, "mutex.py"), self._folder.name)
        build_data["force_include"][copy] = "mutex-stubs/__init__.pyi"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
