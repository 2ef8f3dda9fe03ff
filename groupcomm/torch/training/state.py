"""What `build` returns, as state: its checks, its first values and the parts that it is made of."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.torch import private
from groupcomm.torch.devices import host_memory
from groupcomm.torch.state import sharding
from groupcomm.torch.state.entries import Entries, state_of
from groupcomm.torch.state.files import Collected
from groupcomm.torch.state.pruning import prune_alike
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.snapshot import CPU, WHOLE, Snapshot, TensorSpec
from groupcomm.torch.state.tensors import map_tensors
from groupcomm.torch.training import placement, resuming
from groupcomm.torch.training.attributes import Attributes
from groupcomm.torch.training.contents import ModuleContents, OptimizerContents, Template
from groupcomm.torch.training.seeds import GENERATORS
from groupcomm.torch.training.whole_tensors import as_on_whole_tensors

LARGE_BYTES = 1 << 20


class RunState(Entries):
    """The entries that `build` returned, with what a module's `state_dict` leaves out."""

    def __init__(
        self, built: object, mesh: DeviceMesh, device: torch.device, in_framework: bool
    ) -> None:
        if not (isinstance(built, Mapping) and isinstance(built.get("model"), nn.Module)):
            raise ArgumentError(
                f'build must return a dict whose "model" is a module, not {built!r:.200}'
            )
        self.generators = {n: part for n, part in built.items() if isinstance(part, GENERATORS)}
        super().__init__({n: part for n, part in built.items() if n not in self.generators})
        self.under_way, self.mesh, self.device = True, mesh, device
        self._contents: ModuleContents | None = None
        self._optimizer_contents: dict[str, OptimizerContents] = {}
        self._template: Template | None = None
        self._splitter = sharding.Splitter(mesh)
        self.optimizer_paths = self._paths(self.optimizers)
        self.moment_paths = tuple(f"{path}state." for path in self.optimizer_paths)
        self._reserved: dict[int, list[Tensor]] = {}  # by size
        self._is_filled = False  # by `init`, here or on another task
        self._unchecked = set(self.optimizers)  # most make their state only in their first step
        if any(isinstance(each, DistributedDataParallel) for each in self.submodules()):
            raise ArgumentError("build must return the bare model: Training averages its gradients")
        tensors = dict(self._tensors())
        self.is_sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())
        # Once its groups are closed, a mesh no longer knows this task's place.
        self._shard = sharding.own_shard(mesh) if self.is_sharded else WHOLE
        self._unfilled = [path for path, tensor in tensors.items() if tensor.is_meta]
        for path, tensor in tensors.items():
            self._splitter(tensor, path)
        self.parameters()
        self._refuse_other_layouts(tensors)
        self._refuse_sharded_quantization()
        placement.move_to_device(self.parts, tensors.values(), device)
        self.check()
        self.attributes = Attributes(self.modules, only_simple=in_framework)
        # The second stays with the state, through every rebuild and checkpoint.
        self._own_settings = self._first_settings = resuming.list_settings(self.parts)

    def name_overrides(self) -> str:
        """Return a warning if the state was first built with other settings than this task's."""
        return resuming.name_overrides(self._first_settings, self._own_settings)

    @property
    def accelerator(self) -> torch.device:
        return super().accelerator if self.device == CPU else self.device

    def _refuse_other_layouts(self, tensors: Mapping[str, Tensor]) -> None:
        """Each task has other examples, and only FSDP2 adds up what they give for a shard."""
        sharded = (each for each in self.submodules() if isinstance(each, FSDPModule))
        managed = {id(p) for each in sharded for p in private.fsdp_parameters(each)}
        for path, tensor in tensors.items():
            if isinstance(tensor, DTensor) and tensor.requires_grad and id(tensor) not in managed:
                raise ConfigError(
                    f"{path} is a DTensor that fully_shard has not made, as in tensor or expert "
                    "parallelism, which Training does not support: shard with fully_shard alone, "
                    "or run the script with `groupcomm run --max-restarts N`"
                )

    def _refuse_sharded_quantization(self) -> None:
        """torchao's optimizers would show what their state is only after their first step."""
        for name, optimizer in self.optimizers.items():
            is_torchao = any(k.__module__.startswith("torchao.") for k in type(optimizer).__mro__)
            held = (p for group in optimizer.param_groups for p in group["params"])
            is_sharded = any(isinstance(parameter, DTensor) for parameter in held)
            if is_torchao and is_sharded and getattr(optimizer, "block_size", math.inf) < math.inf:
                raise ConfigError(
                    f"{name} is a {type(optimizer).__name__}, which quantizes each shard of its "
                    f"state in blocks: {sharding.SUBCLASS_CURE}"
                )

    @property
    def optimizers_without_state(self) -> int:
        """How many had no state yet at the last `check_new_optimizer_states`."""
        return len(self._unchecked)

    def check_new_optimizer_states(self) -> None:
        """Refuse an optimizer's state that could not be loaded again, as soon as it has one."""
        for name in [
            name for name in self._unchecked if getattr(self.optimizers[name], "state", 1)
        ]:
            self._unchecked.remove(name)
            self.check_entry(name)

    def contents(self) -> ModuleContents:
        """Return what the modules hold now."""
        if not (self._contents and self._contents.is_current()):
            self._contents = ModuleContents(self.modules)
        return self._contents

    def optimizer_contents(self, name: str) -> OptimizerContents:
        """Return what an optimizer holds now."""
        if not ((known := self._optimizer_contents.get(name)) and known.is_current()):
            known = self._optimizer_contents[name] = OptimizerContents(self.parts[name])
        return known

    def forget_moments(self) -> None:
        """Drop the lists that would keep the optimizers' present tensors alive."""
        self._template, self._optimizer_contents = None, {}

    def submodules(self) -> list[nn.Module]:
        """Return every module in the entries, once each."""
        return self.contents().modules

    def parameters(self) -> list[nn.Parameter]:
        return self.checked_contents().parameters

    def checked_contents(self) -> ModuleContents:
        """As `contents`, but raise if an optimizer has a parameter that those lack."""
        contents = self.contents()
        for name, optimizer in self.optimizers.items():
            if not all(
                contents.ids.issuperset(map(id, g["params"])) for g in optimizer.param_groups
            ):
                raise ArgumentError(
                    f"{name} has a parameter that is in none of the modules that build returned, "
                    "so it would be neither averaged nor saved. Put it in a module, and make the "
                    "optimizer after fully_shard, which replaces the parameters"
                )
        return contents

    def buffers(self) -> dict[str, Tensor]:
        """Return every buffer, by its entry's name and its own."""
        return {path: buffer for path, (*_, buffer) in self.contents().buffers.items()}

    def modes(self) -> list[bool]:
        """Return whether each module is in training mode."""
        return self.contents().modes()

    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        """Make these the buffers. A forward pass may have replaced some, or filled a cache."""
        own = self.buffers()
        for path in own.keys() | values.keys():
            if (old := own.get(path)) is (new := values.get(path)):
                continue
            if (
                old is not None
                and new is not None
                and (old.shape, old.dtype) == (new.shape, new.dtype)
                and 0 not in old.stride()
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

    def collect(self, *, keeps_parameters: bool = False) -> Collected:
        collected = super().collect(keeps_parameters=keeps_parameters)
        saved = {f"{n}.{key}" for n in self.modules for key in collected["state"][n]}
        unsaved = {path: b.detach() for path, b in self.buffers().items() if path not in saved}
        flags = self._list_flags(self.contents())
        return collected | {"buffers": unsaved, "built": self._first_settings} | flags

    def _list_flags(self, contents: ModuleContents) -> Collected:
        return {"modes": contents.modes(), "attributes": self.attributes.collect()}

    def snapshot(self) -> Snapshot:
        if not self.is_sharded:
            return super().snapshot()
        # Detaching a DTensor is slow, and its piece has no graph in any case.
        collected = self.collect(keeps_parameters=True)
        for entry in map(collected["state"].get, self.modules):
            entry.update({k: v.detach() for k, v in entry.items() if type(v) is nn.Parameter})
        return Snapshot.take(collected, self._shard, self._splitter)

    def small_snapshot(self, is_large: Callable[[Tensor, str], bool]) -> Snapshot:
        """Leave out what is sharded, the optimizers' tensors, and whatever else `is_large`."""
        moments = self.moment_paths

        def leaves_out(tensor: Tensor, path: str) -> bool:
            return path.startswith(moments) or isinstance(tensor, DTensor) or is_large(tensor, path)

        # Each step takes one, and most of it is the same as in the step before.
        contents = self.contents()
        if not (self._template and self._template.fits(contents)):
            collected = self.collect(keeps_parameters=True)
            optimizers = {name: self.optimizer_contents(name) for name in self.optimizers}
            self._template = Template(self.parts, contents, optimizers, collected, leaves_out)
        return self._template.take(self._list_flags(contents))

    def frozen_shards(self) -> set[int]:
        """Return the addresses of this task's pieces of the sharded parameters that are frozen."""
        frozen = (p for p in self.parameters() if isinstance(p, DTensor) and not p.requires_grad)
        return {local(parameter).data_ptr() for parameter in frozen}

    def move_entries_to_device(self) -> None:
        """Place the entries as after `build`, since a checkpoint may be from another device."""
        placement.move_to_device(self.parts, (), self.device)

    def sizes_outside_modules(self) -> list[int]:
        """Return the sizes of the large pieces on the host that a newcomer's `build` lacks."""
        live, of_modules = self.snapshot(), self._paths(self.modules)
        return [
            piece.nbytes
            for spec, piece in zip(live.specs, live.pieces, strict=True)
            if piece.is_cpu and piece.nbytes >= LARGE_BYTES and not spec.path.startswith(of_modules)
        ]

    def reserve(self, sizes: list[int]) -> None:
        """Take and touch memory for the next `rooms`, as page faults cost more than a transfer."""
        for nbytes in sizes:
            self._reserved.setdefault(nbytes, []).append(host_memory(nbytes, CPU).zero_())

    def rooms(self, *, in_place: bool) -> Callable[[TensorSpec], Tensor]:
        """Return what gives the memory for an arriving piece: with `in_place`, a weight's own."""
        own: dict[tuple[Any, ...], Tensor] = {}
        if in_place:
            detached = Snapshot.take([parameter.detach() for parameter in self.parameters()])
            weights = {piece.data_ptr() for piece in detached.pieces}
            live = Snapshot.take({"state": {n: m.state_dict() for n, m in self.modules.items()}})
            for spec, piece in zip(live.specs, live.pieces, strict=True):
                if piece.data_ptr() in weights and spec.in_memory_order(piece).is_contiguous():
                    own[spec._replace(is_on_accelerator=False)] = piece
        of_modules, accelerator = self._paths(self.modules), self.accelerator
        reserved, self._reserved = self._reserved, {}

        def room_for(spec: TensorSpec) -> Tensor:
            if (piece := own.get(spec._replace(is_on_accelerator=False))) is not None:
                return piece
            if not spec.is_on_accelerator and (spare := reserved.get(spec.nbytes)):
                return spec.view_of(spare.pop())
            is_adopted = spec.is_on_accelerator and not spec.path.startswith(of_modules)
            return spec.allocate(accelerator if is_adopted else CPU)

        return room_for

    def _place(self, spec: TensorSpec, piece: Tensor, device: torch.device, copy: bool) -> Tensor:
        if spec.is_distributed:
            return sharding.distribute(self.mesh, piece.to(self.device, copy=copy), spec)
        return super()._place(spec, piece, device, copy)

    def _apply(self, saved: Collected) -> None:
        self._is_filled = True
        self.forget_moments()
        self._first_settings = saved.get("built", self._first_settings)
        for name, module in self.modules.items() if not self.is_sharded else ():
            prune_alike(module, saved["state"].get(name, ()))
        if "buffers" in saved:  # `Elastic`'s checkpoints have none
            states = ((name, saved["state"].get(name, {})) for name in self.modules)
            listed = {f"{name}.{key}": value for name, own in states for key, value in own.items()}
            persistent = {path: listed[path] for path in self.buffers() if path in listed}
            self.set_buffers(persistent | saved["buffers"])
        super()._apply(saved)
        for module, mode in zip(self.submodules(), saved.get("modes", ()), strict=False):
            module.training = mode
        self.attributes.apply(saved.get("attributes", {}))

    def initialize(self, init: Callable[[Any], object] | None) -> None:
        """Give the modules their first values, as they would get them in one process."""
        if self._unfilled and not init:
            raise ArgumentError(
                f"{self._unfilled[0]} is on the meta device: give Training an init= "
                "function that fills the model"
            )
        if self._is_filled or not init:
            return
        self._is_filled = True
        with torch.no_grad(), private.AroundOperators(as_on_whole_tensors):
            for name, module in self.modules.items():
                if name == "model" or any(path.startswith(f"{name}.") for path in self._unfilled):
                    init(module)
        for path, tensor in self._tensors():
            if path in self._unfilled and local(tensor).isnan().any():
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
        self.parts, self.modules, self.optimizers, self._unchecked = {}, {}, {}, set()
        self.attributes = Attributes({}, only_simple=False)
        self._contents = None
        self.forget_moments()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, module in self.modules.items():
            yield from module.named_parameters(name)
            yield from module.named_buffers(name)

    def _storable(self, name: str) -> Any:
        state = state_of(self.parts[name])
        return map_tensors(state, lambda tensor, _: local(tensor)) if self.is_sharded else state
