"""Work that waits for a module's import, so that `import vlachunk` need not pay for that module."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, work: Callable[[], None]) -> None:
    """Do it now if the module is imported already, or else as soon as it is."""
    if sys.modules.get(name):
        work()
    else:
        sys.meta_path.insert(0, _Finder(name, work))


@dataclass(frozen=True)
class _Finder:
    name: str
    work: Callable[[], None]

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # an archive's loader serves other modules too
                    self.work()

            spec.loader.exec_module = exec_module
        return spec
