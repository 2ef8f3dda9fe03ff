"""`groupcomm run --patch`: puts groupcomm's Trainers in the frameworks' places, at their import."""

import functools
import importlib
import importlib.abc
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from groupcomm.errors import ConfigError
from groupcomm.log import warn_once

SITE = os.path.join(os.path.dirname(__file__), "site")  # for PYTHONPATH
_LAUNCHERS = {
    "accelerate.commands.launch": ("launch_command", "accelerate launch"),
    "accelerate.launchers": ("notebook_launcher", "notebook_launcher"),
    "deepspeed.launcher.runner": ("main", "deepspeed"),
    "torch.distributed.launcher.api": ("launch_agent", "torchrun"),
    "torch.multiprocessing.spawn": ("start_processes", "torch.multiprocessing.spawn"),
    "lightning.fabric.cli": ("main", "fabric run"),
}
# By our package: the module that must have been imported, and those that offer its class.
_TRAINERS = {
    "groupcomm.transformers": ("transformers.trainer", "transformers"),
    "groupcomm.lightning": (
        *("lightning", "lightning.pytorch"),
        *("lightning.pytorch.trainer", "lightning.pytorch.trainer.trainer"),
    ),
    "groupcomm.pytorch_lightning": (
        *("pytorch_lightning", "pytorch_lightning.trainer", "pytorch_lightning.trainer.trainer"),
    ),
}
_replaced: list[str] = []


class Mixin(type):
    """Lets `class Mine(Trainer, SFTTrainer)` stand, though a patched `SFTTrainer` has that base."""

    def __new__(cls, name: str, bases: tuple[type, ...], *rest: Any, **keywords: Any) -> "Mixin":
        inherited = {each for base in bases for each in base.__mro__[1:] if isinstance(each, Mixin)}
        own = tuple(base for base in dict.fromkeys(bases) if base not in inherited)
        return super().__new__(cls, name, own, *rest, **keywords)


def announce(name: str) -> None:
    """Say that the class has been replaced, if it has: once in the job."""
    if _replaced and importlib.import_module("groupcomm.torch.frameworks.job").the_job().is_main:
        warn_once(f"--patch has put groupcomm's Trainer in the place of {name}")


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            usual = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                usual(module)
                self._actions[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Patch each framework when it is imported, and import none."""
    actions: dict[str, Callable[[ModuleType], None]] = {
        "accelerate.state": _join_before_accelerate,
        "accelerate.accelerator": _refuse_bare_loops,
        "lightning.fabric.fabric": _refuse_fabric,
        "lightning_fabric.fabric": _refuse_fabric,
    }
    for module, launcher in _LAUNCHERS.items():
        actions[module] = functools.partial(_refuse_launcher, *launcher)
    for package, (first, *_) in _TRAINERS.items():
        actions[package] = actions[first] = functools.partial(_replace_trainer, package)
    sys.meta_path.insert(0, _AfterImport(actions))


def _replace_trainer(package: str, _: ModuleType) -> None:
    # If our package is what has imported the framework, this is called again when that has ended.
    if trainer := getattr(importlib.import_module(package), "Trainer", None):
        for name in _TRAINERS[package]:
            vars(sys.modules[name])["Trainer"] = trainer
        _replaced.append(package)


def _join_before_accelerate(module: ModuleType) -> None:
    """A script may make its TrainingArguments first, for which Accelerate would set Gloo up."""

    def wrap(kind: Any) -> None:
        usual = kind.__init__

        @functools.wraps(usual)
        def start(state: Any, *arguments: Any, **keywords: Any) -> None:
            if "groupcomm.transformers" in sys.modules or "transformers" not in sys.modules:
                return usual(state, *arguments, **keywords)  # type: ignore[no-any-return]
            importlib.import_module("groupcomm.transformers")
            return kind.__init__(state, *arguments, **keywords)  # type: ignore[no-any-return]

        kind.__init__ = start

    wrap(module.PartialState)
    wrap(module.AcceleratorState)


def _refuse_loop(what: str) -> NoReturn:
    raise ConfigError(
        f"this script has a training loop of its own with {what}, and --patch replaces only the "
        "Trainers. Write the loop with groupcomm.torch.Training, or run it as it is with restarts: "
        "`groupcomm run -n N --max-restarts 3 SCRIPT`, with ACCELERATE_USE_CPU=1 if there is no GPU"
    )


def _refuse_bare_loops(module: ModuleType) -> None:
    usual = module.Accelerator.prepare_optimizer

    @functools.wraps(usual)
    def prepare_optimizer(accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
        if not getattr(accelerator, "is_groupcomms", False):
            _refuse_loop("Accelerate")
        return usual(accelerator, *arguments, **keywords)

    module.Accelerator.prepare_optimizer = prepare_optimizer


def _refuse_fabric(module: ModuleType) -> None:
    module.Fabric.launch = lambda *_, **__: _refuse_loop("Fabric")


def _refuse_launcher(function: str, name: str, module: ModuleType) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            f"this command starts processes of its own with {name}, but groupcomm run has started "
            "the tasks already. Give it the script that those would run, as in "
            "`groupcomm run -n N --patch train.py`, or with `-m trl.scripts.sft` for `trl sft`"
        )

    setattr(module, function, refuse)
