"""Runs on a host. The action plugins pipe this file to its Python, followed by one call of `run_request`."""

from __future__ import annotations

import json
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


class SourceImporter:
    """Imports modules from their source text. An empty text is a package."""

    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        return ModuleSpec(name, self, is_package=not self.sources[name])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.sources[module.__name__], module.__name__, "exec"), vars(module))


def run_request(request: str) -> None:
    sources, parameters, check_mode = json.loads(request)
    sys.meta_path.insert(0, SourceImporter(sources))
    call_task = import_module("plugins.module_utils.entry_point").call_task
    print("\n" + json.dumps(call_task(import_module("plugins.modules.main").execute_task, parameters, check_mode)))
