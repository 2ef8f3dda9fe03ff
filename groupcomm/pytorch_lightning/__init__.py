"""`groupcomm.lightning` for the package `pytorch_lightning`: the same files, with other imports."""

import builtins
import importlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_SOURCE = Path(__file__).parent.with_name("lightning")
_NAMES = {
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
    "groupcomm.lightning": __name__,
}


def _import(name: str, *rest: Any) -> ModuleType:
    for old, new in _NAMES.items():
        if f"{name}.".startswith(f"{old}."):
            name = new + name.removeprefix(old)
    return builtins.__import__(name, *rest)


class _RenamingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


__path__ = [f"{_SOURCE}/."]  # spelt otherwise, so that it has a finder of its own
sys.path_importer_cache[__path__[0]] = importlib.machinery.FileFinder(
    __path__[0], (_RenamingLoader, [".py"])
)
Trainer: Any = importlib.import_module(f"{__name__}.trainer").Trainer

__all__ = ["Trainer"]
