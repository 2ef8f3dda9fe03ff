"""A run's named entries, such as its model and its optimizer: takes and restores their snapshot."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.torch import private
from groupcomm.torch.state.description import Description, describe, read_description
from groupcomm.torch.state.files import Collected, read_state
from groupcomm.torch.state.optimizers import EXTRAS, adopt, load_with_extras, with_extras
from groupcomm.torch.state.portable import Encoder
from groupcomm.torch.state.snapshot import CPU, LeftOut, Snapshot, TensorSpec

_CHECKED_EACH_STEP = 200  # values of one dict, on average


class Entries:
    """The step count and the named parts of a run, of which one is "model"."""

    def __init__(self, parts: dict[str, Any]) -> None:
        for name, part in parts.items():
            if not isinstance(part, dict) and not hasattr(part, "load_state_dict"):
                raise ArgumentError(
                    f"{name} must be a dict, or have state_dict and load_state_dict, "
                    f"not {part!r:.200}"
                )
        self.parts = parts
        self.modules = {n: part for n, part in parts.items() if isinstance(part, nn.Module)}
        self.optimizers = {n: part for n, part in parts.items() if isinstance(part, Optimizer)}
        for optimizer in self.optimizers.values():
            adopt(optimizer)
        self.step = 0
        self.settled = 0  # the last step that ended with the replicas alike
        self.under_way = False  # the founders have looked for a checkpoint
        self._checks = 0
        self._next_check = dict.fromkeys(parts, 0)

    @property
    def accelerator(self) -> torch.device:
        """Where this task puts tensors that were on another task's accelerator."""
        own = (p.device for p in self.parts["model"].parameters() if not p.is_cpu)
        return next(own, None) or torch.accelerator.current_accelerator(True) or CPU

    def check(self) -> None:
        """Refuse state that could not be sent, long before a newcomer or a checkpoint needs it.

        This is called after every step, so it looks at large dicts less often, and at objects,
        whose `state_dict` may be slow, at intervals that double.
        """
        for name, part in self.parts.items():
            if self._checks >= self._next_check[name]:
                by_size = 1 + self.check_entry(name) // _CHECKED_EACH_STEP
                self._next_check[name] += by_size if isinstance(part, dict) else self._checks or 1
        self._checks += 1

    def check_entry(self, name: str) -> int:
        """Raise if an entry could not be loaded again, and else return how many values it has."""
        encoder = Encoder()
        encoder.encode(self._storable(name), name)
        return encoder.visited

    def collect(self, *, keeps_parameters: bool = False) -> Collected:
        """Return the nested state. Its tensors are the parts' own, and no copies.

        With `keeps_parameters`, modules give their parameters as they are, which is quicker.
        """
        # This comes first, as FSDP then puts its sharded parameters back in their modules.
        parts = {name: state_of(part, keeps_parameters) for name, part in self.parts.items()}
        trainable = {
            name: {key: parameter.requires_grad for key, parameter in module.named_parameters()}
            for name, module in self.modules.items()
        }
        header = {"step": self.step, "under_way": self.under_way}
        return {**header, "state": parts, "requires_grad": trainable, "groups": self._list_groups()}

    def parameters(self) -> list[nn.Parameter]:
        """Return every module's parameters, once each, in an order that is alike on all tasks."""
        return private.list_parameters(self.modules.values())

    def _list_groups(self) -> dict[str, list[list[int]]]:
        """Return the optimizers' groups as parameters' numbers, since a script may add some."""
        parameters = private.list_parameters(self.modules.values())
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        found = {
            name: [[numbers.get(id(p), -1) for p in group["params"]] for group in each.param_groups]
            for name, each in self.optimizers.items()
        }
        return {name: groups for name, groups in found.items() if not any(-1 in g for g in groups)}

    def snapshot(self) -> Snapshot:
        """Return a snapshot whose pieces are the parts' own memory."""
        return Snapshot.take(self.collect())

    def read_file(self, file: Path | IO[bytes]) -> Snapshot:
        """Return the snapshot that a checkpoint file holds."""
        return Snapshot.take(read_state(file, self.accelerator, set(self.modules)))

    def restore(
        self, snapshot: Snapshot, *, keeps_snapshot: bool = False, left_out: LeftOut | None = None
    ) -> None:
        """Load a snapshot into the parts. Unless it is kept, they may adopt its pieces.

        `left_out` has, by their paths, the live tensors that the snapshot lacks.
        """
        accelerator, copiers = self.accelerator, self._paths(self.modules)
        adopters = self._paths(self.parts.keys() - self.modules.keys())

        @functools.cache
        def placed(number: int, is_adopted: bool) -> Tensor:
            spec, piece = snapshot.specs[number], snapshot.pieces[number]
            moves = is_adopted and spec.is_on_accelerator and piece.is_cpu
            device = accelerator if moves else piece.device
            return self._place(spec, piece, device, is_adopted and keeps_snapshot)

        def place(number: int, path: str) -> Tensor:
            # A module copies what it loads, so its pieces need no second copy on the device.
            is_copied = path.startswith(copiers) and "_extra_state" not in path
            return placed(number, not is_copied or path.startswith(adopters))

        self._apply(snapshot.assemble(place, left_out))

    def state_dict(self) -> tuple[Description, list[Tensor]]:
        """Return the state as `Group.sync` sends it to a newcomer."""
        return export(self.snapshot())

    def load_state_dict(self, exported: tuple[Description, list[Tensor]]) -> None:
        """Load what `state_dict` or `export` has given."""
        snapshot = read_description(exported[0], self.accelerator)
        snapshot.pieces[:] = map(TensorSpec.from_memory_order, snapshot.specs, exported[1])
        self.restore(snapshot)

    @staticmethod
    def _paths(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(f"state.{name}." for name in names)

    def _place(self, spec: TensorSpec, piece: Tensor, device: torch.device, copy: bool) -> Tensor:
        return piece.to(device, copy=copy)

    def _apply(self, saved: Collected) -> None:
        if saved["state"].keys() != self.parts.keys():
            raise ConfigError(
                f"the state has {', '.join(saved['state'])}, "
                f"but this task was given {', '.join(self.parts)}"
            )
        parameters, own = self.parameters(), self._list_groups()
        for name, groups in saved.get("groups", {}).items():  # older files of Elastic have none
            if name in self.optimizers and groups != own.get(name):
                made = [{"params": [parameters[number] for number in group]} for group in groups]
                self.optimizers[name].param_groups[:] = made
        for name, part in self.parts.items():
            load_into(part, saved["state"][name])
        for name, module in self.modules.items() if saved["under_way"] else ():
            flags = saved.get("requires_grad", {}).get(name, {})  # older files have none
            for key, parameter in module.named_parameters():
                parameter.requires_grad_(flags.get(key, parameter.requires_grad))
        self.step = self.settled = saved["step"]
        self.under_way = saved["under_way"]

    def _storable(self, name: str) -> Any:
        return state_of(self.parts[name])


def export(snapshot: Snapshot) -> tuple[Description, list[Tensor]]:
    """Return a whole snapshot as one value for a collective call."""
    pairs = zip(snapshot.specs, snapshot.pieces, strict=True)
    return describe(snapshot), [spec.in_memory_order(piece).cpu() for spec, piece in pairs]


def state_of(part: Any, keeps_parameters: bool = False) -> Any:
    """Return one entry's state."""
    if keeps_parameters and getattr(type(part), "state_dict", None) is nn.Module.state_dict:
        return part.state_dict(keep_vars=True)
    if isinstance(part, dict):  # it is filled in place, so its own class does not matter
        return part if type(part) is dict else dict(part)
    state = part.state_dict()
    return with_extras(part, state) if isinstance(part, Optimizer) else state


def load_into(part: Any, state: Any) -> None:
    """Undo `state_of`, in place."""
    if isinstance(part, dict):
        part.clear()
        part.update(state)
    elif isinstance(part, Optimizer):
        load_with_extras(part, state)
        _keep_dtypes(part, state)
    else:
        part.load_state_dict(state)


def _keep_dtypes(optimizer: Optimizer, saved: Any) -> None:
    """torch rounds what it loads to the parameter's type, even float32 moments of 16-bit ones."""
    if not (isinstance(saved, dict) and saved.keys() - {EXTRAS} == {"state", "param_groups"}):
        return
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(numbers, parameters, strict=True):
        for key, value in saved["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if key != "step" and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)
