"""Runs `on_train_batch_start` for the batches that the stock loop never sees, if it may edit them.

Each such call starts from the attributes that the stock loop's call had, and leaves no trace.
"""

import contextlib
import copy
import dis
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from groupcomm.errors import ConfigError
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.state.tensors import Fingerprint

_HOOK = "on_train_batch_start"
_FRAMEWORKS = "lightning", "pytorch_lightning"
_OF_EVERY_MODULE = vars(nn.Module()).keys()


class BatchStartHooks:
    """Lasts for one call of `fit`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        owners = [*trainer.callbacks, self._module]
        self._owners = [each for each in owners if _mentions(each, _HOOK, range(1))]
        self.is_batch_used_at_end = any(
            _mentions(o, "on_train_batch_end", range(2)) for o in owners
        )
        self._before: dict[int, list[dict[str, Any]]] = {}  # by the numbers of the step's batches

    def begin_step(self) -> None:
        """Forget the last step."""
        self._before = {}

    def note_start(self, number: int) -> None:
        """The stock loop is about to call the hooks for the batch with this number."""
        self._before[number] = [_copy_attributes(owner) for owner in self._owners]

    @contextlib.contextmanager
    def applied_to(self, batch: Any, number: int) -> Iterator[None]:
        """Run the hooks. The block sees the plain attributes that they set, as a step would."""
        with contextlib.ExitStack() as stack:
            for owner, before in zip(self._owners, self._before[number], strict=True):
                stack.enter_context(shadowed(owner, **self._run(owner, before, batch, number)))
            yield

    def _run(self, owner: Any, before: dict[str, Any], batch: Any, number: int) -> dict[str, Any]:
        """Return the attributes that the hook has replaced."""
        trainer, module, own, now = self._trainer, self._module, vars(owner), dict(vars(owner))
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        settings, weights = list(map(dict, groups)), Fingerprint((), module.parameters())
        own.update(start := {name: _copy(value) for name, value in before.items()})
        try:
            with shadowed(module, log=_ignore, log_dict=_ignore):
                leading = () if owner is module else (trainer, module)
                getattr(owner, _HOOK)(*leading, batch, number)
            changed = {k: v for k, v in own.items() if v is not start.get(k, now.get(k, own))}
        finally:
            own.clear()
            own.update(now)
            for group, saved in zip(groups, settings, strict=True):
                group.update(saved)
        if not Fingerprint((), module.parameters()).matches(weights):
            raise ConfigError(
                f"{type(owner).__name__}.{_HOOK} both reads its batch and changes the weights, so "
                "it cannot run for another rank's batch: edit batches in on_after_batch_transfer"
            )
        return changed


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for `self.log`."""


def _copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _copy_attributes(owner: Any) -> dict[str, Any]:
    own = vars(owner).items()
    return {name: _copy(value) for name, value in own if name not in _OF_EVERY_MODULE}


def _mentions(owner: Any, name: str, places: range) -> bool:
    """Return whether the script's own hook so much as reads one of these arguments."""
    hook = inspect.unwrap(getattr(owner, name))
    if (getattr(hook, "__module__", None) or "").partition(".")[0] in _FRAMEWORKS:
        return False
    if not (code := getattr(hook, "__code__", None)):
        return True
    first = 2 * (not hasattr(owner, "training_step")) + inspect.ismethod(getattr(owner, name))
    # Past the named ones comes `*arguments`.
    wanted = {code.co_varnames[min(first + place, code.co_argcount)] for place in places}
    loads = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    read = {name for each in loads for name in (each if isinstance(each, tuple) else [each])}
    return not wanted.isdisjoint({*read, *code.co_cellvars})
