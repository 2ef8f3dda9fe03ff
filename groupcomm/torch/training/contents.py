"""Lists what a model and its optimizers hold, and knows cheaply whether that is still the same.

A step needs these lists several times, and walking the modules for each would add a few percent.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from groupcomm.torch import private
from groupcomm.torch.state.dict_watch import DictWatch
from groupcomm.torch.state.entries import state_of
from groupcomm.torch.state.files import Collected
from groupcomm.torch.state.optimizers import with_extras
from groupcomm.torch.state.snapshot import Prepared, Snapshot
from groupcomm.torch.state.tensors import are_same, tensors_in


class ModuleContents:
    """The `modules` and the `parameters` once each, and by its path each buffer with its place."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.modules = private.walk_modules(roots.values())
        self.parameters = private.list_parameters(roots.values())
        self.ids = set(map(id, self.parameters))
        self.sharded: list[nn.Parameter] = [p for p in self.parameters if isinstance(p, DTensor)]
        self.plain = [p for p in self.parameters if not isinstance(p, DTensor)]
        has_buffers = any(map(private.buffers_of, self.modules))
        self.buffers: dict[str, tuple[nn.Module, str, Tensor]] = {
            f"{path}.{key}": (module, key, buffer)
            for name, root in (roots.items() if has_buffers else ())
            for path, module in root.named_modules(prefix=name, remove_duplicate=False)
            for key, buffer in private.buffers_of(module).items()
            if buffer is not None
        }
        # TorchScript's are no dicts, and so never count as current.
        self._registries = DictWatch(
            r for each in self.modules for r in private.registries_of(each)
        )

    def modes(self) -> list[bool]:
        """Return whether each module is in training mode."""
        return [module.training for module in self.modules]

    def is_current(self) -> bool:
        """Return whether no module, parameter or buffer has been added, removed or replaced."""
        return self._registries.is_unchanged()


class OptimizerContents:
    """The tensors in an optimizer's state, which `is_flat` if it has only dicts of tensors."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._state = optimizer, getattr(optimizer, "state", {})
        self.moments, states = list_moments(optimizer), self._state.values()
        self.is_flat = all(
            type(each) is dict and all(isinstance(value, Tensor) for value in each.values())
            for each in states
        )
        self._dicts = DictWatch([self._state, *states] if self.is_flat else ())

    def is_current(self) -> bool:
        """Return whether the state is flat, and no tensor has been added, removed or replaced."""
        is_same = getattr(self._optimizer, "state", None) is self._state
        return self.is_flat and is_same and self._dicts.is_unchanged()


def list_moments(optimizer: Optimizer) -> list[Tensor]:
    """Return the tensors in an optimizer's state."""
    states = getattr(optimizer, "state", {}).values()
    if set(map(type, states)) <= {dict}:
        values = list(itertools.chain.from_iterable(map(dict.values, states)))
    else:
        values = list(states)
    if set(map(type, values)) <= {Tensor, DTensor}:
        return values
    return list(tensors_in(values).values())


class Template:
    """Takes snapshots that leave the large tensors out, without visiting those again each time.

    `collected` is the present state of the `parts`. `leaves_out` must go by nothing that changes.
    """

    def __init__(
        self,
        parts: Mapping[str, Any],
        contents: ModuleContents,
        optimizers: Mapping[str, OptimizerContents],
        collected: Collected,
        leaves_out: Callable[[Tensor, str], bool],
    ) -> None:
        self._parts, self._contents, self._leaves_out = parts, contents, leaves_out
        self._optimizers = [part for part in parts.values() if isinstance(part, Optimizer)]
        ready = {key: Prepared(collected[key], {}) for key in ("requires_grad", "groups")}
        buffers = {path: contents.buffers[path][-1] for path in collected["buffers"]}
        self._header = collected | ready | {"state": {}, "buffers": buffers}
        self._modules: dict[str, Any] = {}
        self._optimizer_contents = {n: each for n, each in optimizers.items() if each.is_flat}
        self._moments: dict[str, tuple[Prepared, list[Prepared]]] = {}
        for name, part in parts.items():
            state = collected["state"][name]
            if isinstance(part, nn.Module) and all(
                map(private.has_plain_state_dict, part.modules())
            ):
                taken = Snapshot.take({"state": {name: state}}, leaves_out=leaves_out)
                is_all_out = len(taken.left_out) == len(state)
                prepared = Prepared(taken.skeleton["state"][name], taken.left_out)
                self._modules[name] = prepared if is_all_out else state
            elif name in self._optimizer_contents and private.has_plain_state_dict(part):
                taken = Snapshot.take({"state": {name: state}}, leaves_out=leaves_out)
                own = f"state.{name}.state."
                moments = {p: t for p, t in taken.left_out.items() if p.startswith(own)}
                numbers = [Prepared(group["params"], {}) for group in state["param_groups"]]
                skeleton = taken.skeleton["state"][name]["state"]
                self._moments[name] = Prepared(skeleton, moments), numbers
        self._inputs = self._list_inputs()

    def _list_inputs(self) -> list[Any]:
        found: list[Any] = [each.requires_grad for each in self._contents.parameters]
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                found += *group["params"], None
        return found

    def fits(self, contents: ModuleContents) -> bool:
        """Return whether `take` gives what a new template's would."""
        is_same = contents is self._contents and are_same(self._list_inputs(), self._inputs)
        return is_same and all(each.is_current() for each in self._optimizer_contents.values())

    def take(self, flags: Collected) -> Snapshot:
        """Return the present state, with these further keys."""
        state = {name: self._state_of(name, part) for name, part in self._parts.items()}
        return Snapshot.take(self._header | flags | {"state": state}, leaves_out=self._leaves_out)

    def _state_of(self, name: str, part: Any) -> Any:
        if name in self._modules:
            return self._modules[name]
        if name not in self._moments:
            return state_of(part, keeps_parameters=True)
        moments, numbers = self._moments[name]
        pairs = zip(part.param_groups, numbers, strict=True)
        groups = [group | {"params": n} for group, n in pairs]
        return with_extras(part, {"state": moments, "param_groups": groups}, is_prepared=True)
