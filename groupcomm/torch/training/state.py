"""What `build` returns, as state: its checks, its first values and the parts that it is made of."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.torch import private
from groupcomm.torch.state.entries import Collected, TrainingState
from groupcomm.torch.training.tensors import local, map_tensors


def sharded_axis(tensor: DTensor, mesh: DeviceMesh, path: str) -> int | None:
    """Return the axis along which a DTensor is cut, or None if each task has all of it."""
    *outer, inner = tensor.placements
    is_plain = all(p.is_replicate() for p in outer) and type(inner) in (Shard, Replicate)
    if not (is_plain and tensor.device_mesh == mesh):
        raise ConfigError(
            f"{path} is placed as {tensor.placements} on {tensor.device_mesh}, but Training can "
            "move only what is cut along the last dimension of the mesh that `build` was given, "
            "as fully_shard(module, mesh=mesh) does it"
        )
    return inner.dim if isinstance(inner, Shard) else None


def rows_of(length: int, count: int, index: int) -> range:
    """Return the rows of one of `count` shards, as `torch.chunk` cuts them."""
    each = -(-length // count)
    return range(min(index * each, length), min((index + 1) * each, length))


class RunState(TrainingState):
    """The entries that `build` returned, with what a module's `state_dict` leaves out."""

    def __init__(self, built: object, mesh: DeviceMesh, device: torch.device) -> None:
        if not (isinstance(built, Mapping) and isinstance(built.get("model"), nn.Module)):
            raise ArgumentError(
                f'build must return a dict whose "model" is a module, not {built!r:.200}'
            )
        super().__init__(dict(built))
        self.under_way, self.mesh, self.device = True, mesh, device
        self.notes: tuple[Any, ...] = ()  # what a checkpoint tells the run that resumes from it
        self.is_filled = False  # by `init`, here or on another task
        self.modules = {n: part for n, part in built.items() if isinstance(part, nn.Module)}
        self.optimizers = {n: part for n, part in built.items() if isinstance(part, Optimizer)}
        if any(isinstance(each, DistributedDataParallel) for each in self.submodules()):
            raise ArgumentError("build must return the bare model: Training averages its gradients")
        tensors = dict(self._tensors())
        self.is_sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())
        self.unfilled = [path for path, tensor in tensors.items() if tensor.is_meta]
        for path, tensor in tensors.items():
            if isinstance(tensor, DTensor):
                sharded_axis(tensor, mesh, path)
            if tensor.is_meta:
                _materialize(tensor, device)
            elif tensor.is_cpu and device.type != "cpu" and not isinstance(tensor, DTensor):
                tensor.data = tensor.data.to(device)
        self.parameters()
        self.check()

    def submodules(self) -> list[nn.Module]:
        """Return every module in the entries, once each."""
        return list(dict.fromkeys(each for m in self.modules.values() for each in m.modules()))

    def parameters(self) -> list[nn.Parameter]:
        """Return every parameter, once each, in an order that is the same on all tasks."""
        found = {id(p): p for module in self.modules.values() for p in module.parameters()}
        for name, optimizer in self.optimizers.items():
            if any(id(p) not in found for group in optimizer.param_groups for p in group["params"]):
                raise ArgumentError(
                    f"{name} has a parameter that is in none of the modules that build returned, "
                    "so it would be neither averaged nor saved. Put it in a module, and make the "
                    "optimizer after fully_shard, which replaces the parameters"
                )
        return list(found.values())

    def buffers(self) -> dict[str, Tensor]:
        """Return every buffer, by its entry's name and its own."""
        return {
            f"{name}.{key}": buffer
            for name, module in self.modules.items()
            for key, buffer in module.named_buffers(remove_duplicate=False)
        }

    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        """Make these the buffers. A forward pass may have replaced some, or filled a cache."""
        own = self.buffers()
        for path in own.keys() | values.keys():
            old, new = own.get(path), values.get(path)
            if (
                old is not None
                and new is not None
                and (old.shape, old.dtype) == (new.shape, new.dtype)
            ):
                old.data.copy_(new)
                continue
            name = max((n for n in self.modules if path.startswith(f"{n}.")), key=len)
            owner, _, key = path[len(name) + 1 :].rpartition(".")
            moved = None if new is None else new.to(self.device, copy=True)
            setattr(self.modules[name].get_submodule(owner), key, moved)

    def learning_rates(self) -> str:
        """Return the learning rates, but for those that are tensors and would need a copy."""
        groups = (group for each in self.optimizers.values() for group in each.param_groups)
        return repr([float(g["lr"]) for g in groups if isinstance(g.get("lr"), int | float)])

    def outline(self) -> list[str]:
        """Return lines that must be the same on every task, and after every new build."""
        lines = [f"{name}, a {type(part).__name__}" for name, part in self.parts.items()]
        for name, module in self.modules.items():
            for key, parameter in module.named_parameters():
                kind = "sharded " * isinstance(parameter, DTensor)
                lines.append(f"{name}.{key}, {kind}{parameter.dtype} {list(parameter.shape)}")
        return lines + [f"{path}, {b.dtype} {list(b.shape)}" for path, b in self.buffers().items()]

    def collect(self) -> Collected:
        collected = super().collect()
        saved = {f"{n}.{key}" for n in self.modules for key in collected["state"][n]}
        unsaved = {path: b.detach() for path, b in self.buffers().items() if path not in saved}
        modes = [module.training for module in self.submodules()]
        numbers = {id(parameter): number for number, parameter in enumerate(self.parameters())}
        groups = {
            name: [[numbers[id(p)] for p in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in self.optimizers.items()
        }
        extras = {"buffers": unsaved, "modes": modes, "groups": groups, "training": self.notes}
        return collected | extras

    def apply(self, saved: Collected) -> None:
        if "buffers" in saved:  # `Elastic`'s checkpoints have none
            states = ((name, saved["state"].get(name, {})) for name in self.modules)
            listed = {f"{name}.{key}": value for name, own in states for key, value in own.items()}
            persistent = {path: listed[path] for path in self.buffers() if path in listed}
            self.set_buffers(persistent | saved["buffers"])
        parameters = self.parameters()
        for name, groups in saved.get("groups", {}).items():
            if optimizer := self.optimizers.get(name):  # it may have got more groups since `build`
                optimizer.param_groups[:] = [{"params": [parameters[n] for n in g]} for g in groups]
        super().apply(saved)
        for module, mode in zip(self.submodules(), saved.get("modes", ()), strict=False):
            module.training = mode

    def initialize(self, init: Callable[[Any], object] | None) -> None:
        """Give the modules their first values, as they would get them in one process."""
        if self.unfilled and not init:
            raise ArgumentError(
                f"{self.unfilled[0]} is on the meta device: give Training an init= "
                "function that fills the model"
            )
        if self.is_filled or not init:
            return
        self.is_filled = True
        with torch.no_grad(), private.around_operators(_draw_whole):
            for name, module in self.modules.items():
                if name == "model" or any(path.startswith(f"{name}.") for path in self.unfilled):
                    init(module)
        for path, tensor in self._tensors():
            if path in self.unfilled and local(tensor).isnan().any():
                raise ConfigError(f"init left {path} unfilled, which was built on the meta device")

    def dismantle(self) -> None:
        """Free a sharded model's tensors now. Collecting FSDP's cycles would take half a second."""
        for optimizer in self.optimizers.values():
            optimizer.state.clear()
            for group in optimizer.param_groups:
                group["params"] = [p for p in group["params"] if not isinstance(p, DTensor)]
        for module in self.submodules():
            if isinstance(module, FSDPModule):
                private.strip_fsdp_module(module)
        self.parts, self.modules, self.optimizers = {}, {}, {}

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, module in self.modules.items():
            yield from module.named_parameters(name)
            yield from module.named_buffers(name)

    def _sendable(self, name: str) -> Any:
        state = super()._sendable(name)
        return map_tensors(state, lambda tensor, _: local(tensor)) if self.is_sharded else state


def _materialize(tensor: Tensor, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps the very objects that optimizers and tied weights refer to."""
    filled = torch.empty_like(tensor.detach(), device=device)
    local(filled).fill_(torch.nan if filled.is_floating_point() else 0)
    if isinstance(tensor, nn.Parameter):
        filled = nn.Parameter(filled, tensor.requires_grad)
    vars(filled).update(vars(tensor))
    torch.utils.swap_tensors(tensor, filled)  # type: ignore[no-untyped-call]


def _draw_whole(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Fill a shard with its part of a draw for the whole tensor, which no size of mesh changes."""
    target = arguments[0] if arguments else None
    if not (isinstance(target, DTensor) and torch.Tag.nondeterministic_seeded in operator.tags):
        return operator(*arguments, **keywords)
    mesh, axis = target.device_mesh, sharded_axis(target, target.device_mesh, "a tensor in init")
    whole = torch.empty(target.shape, dtype=target.dtype, device=target.device)
    drawn = operator(whole, *arguments[1:], **keywords)
    result = target if drawn is whole else torch.empty_like(target, dtype=drawn.dtype)
    if axis is not None:
        rows = rows_of(target.shape[axis], mesh.size(mesh.ndim - 1), mesh.get_local_rank("shard"))
        drawn = drawn.narrow(axis, rows.start, len(rows))
    local(result).copy_(drawn)
    return result
