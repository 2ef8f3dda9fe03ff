"""Shards a trainer's model with FSDP2, in place, and again for each new set of tasks."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from groupcomm.errors import ConfigError, StateLost
from groupcomm.torch import private
from groupcomm.torch.state import sharding
from groupcomm.torch.state.entries import load_into
from groupcomm.torch.state.snapshot import TensorSpec
from groupcomm.torch.state.tensors import map_tensors
from groupcomm.torch.training import passes
from groupcomm.torch.training.generation import Generation
from groupcomm.transformers import loading

# Each of their updates reads only one element of a parameter and of its state.
_ELEMENTWISE = "SGD", "Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "RMSprop"


def check_settings(args: Any) -> None:
    """Refuse what the sharding cannot do."""
    config = args.fsdp_config
    refused = {
        "fp16, whose overflows each shard would judge alone: use bf16": args.fp16,
        "cpu_offload": config.get("cpu_offload"),
        "precompute_ref_log_probs": getattr(args, "precompute_ref_log_probs", False),
        "xla": config.get("xla"),
        "fp16_full_eval or bf16_full_eval": args.fp16_full_eval or args.bf16_full_eval,
    }
    if problem := next((name for name, is_used in refused.items() if is_used), ""):
        raise ConfigError(f"groupcomm's Trainer cannot shard a model with {problem}")


class ShardedModel:
    """The `modules` and the optimizer stay the same objects. Only parameters are replaced."""

    def __init__(
        self, modules: dict[str, nn.Module], optimizer: Any, config: dict[str, Any], saved: Any
    ) -> None:
        if type(optimizer) not in [getattr(torch.optim, name) for name in _ELEMENTWISE]:
            raise ConfigError(
                f"groupcomm's Trainer cannot shard the state of {type(optimizer).__name__}: use "
                f"one of torch's {', '.join(_ELEMENTWISE)}"
            )
        self._modules, self._optimizer, self._config = modules, optimizer, config
        self._saved = saved or optimizer.state_dict()  # whole, and mapped from a checkpoint's file
        self._whole = private.list_parameters(modules.values())
        numbers = {id(parameter): number for number, parameter in enumerate(self._whole)}
        self._forms = [(each.shape, each.dtype, each.requires_grad) for each in self._whole]
        self._tables = {
            module: {name: numbers.get(id(p)) for name, p in private.parameters_of(module).items()}
            for module in private.walk_modules(modules.values())
        }
        self._groups = [[numbers[id(p)] for p in g["params"]] for g in optimizer.param_groups]
        self._has_weights = all(map(loading.has_weights, modules.values()))

    def build(self, mesh: DeviceMesh) -> None:
        """Give the modules and the optimizer empty shards on this mesh."""
        empty = [
            nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)
            for shape, dtype, requires_grad in self._forms
        ]
        for module, table in self._tables.items():
            private.forget_fsdp(module, (loading.__name__, passes.__name__).__contains__)
            (own := private.parameters_of(module)).clear()
            own.update({name: None if n is None else empty[n] for name, n in table.items()})
        reshards = str(self._config.get("reshard_after_forward", True)).lower()
        keeps = reshards in ("false", "shard_grad_op", "hybrid_shard_zero2", "no_shard")
        for root in self._modules.values():
            for unit in self._list_units(root):
                fully_shard(unit, mesh=mesh, reshard_after_forward=not keeps)
            fully_shard(root, mesh=mesh, reshard_after_forward=False)
            if hasattr(root, "generate"):  # which may call the root's parts, and not the root
                vars(root).pop("generate", None)
                register_fsdp_forward_method(root, "generate")
        self._optimizer.state.clear()
        shards = self._list_shards()
        for group, numbers in zip(self._optimizer.param_groups, self._groups, strict=True):
            group["params"] = [shards[number] for number in numbers]

    def _list_units(self, root: nn.Module) -> list[nn.Module]:
        """Return the modules whose weights are gathered together, the inner ones first."""
        config, found = self._config, list(root.modules())[:0:-1]
        policy = config.get("auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
        if policy == "SIZE_BASED_WRAP":
            least = config.get("min_num_params") or 0
            has_call = (m for m in found if type(m).forward is not nn.Module.forward)
            units = [m for m in has_call if sum(p.numel() for p in m.parameters()) > least]
            units = [m for m in units if any(m.children())]  # a parent may read a leaf's weights
        else:
            named = config.get("transformer_layer_cls_to_wrap") or ()
            classes = {name for each in named for name in each.split(",")}
            if unknown := classes - {type(module).__name__ for module in found}:
                raise ConfigError(
                    f"fsdp_config names {min(unknown)}, which the model does not have"
                )
            classes = classes or set(getattr(root, "_no_split_modules", None) or ())
            units = [m for m in found if type(m).__name__ in classes and policy != "NO_WRAP"]
        uses = [id(p) for _, p in root.named_parameters(remove_duplicate=False)]

        def is_closed(unit: nn.Module) -> bool:  # a tied weight must lie in one unit
            own = [id(p) for _, p in unit.named_parameters(remove_duplicate=False)]
            return sum(map(set(own).__contains__, uses)) == len(own)

        return list(filter(is_closed, units))

    def _list_shards(self) -> dict[int, Any]:
        return {
            number: private.parameters_of(module)[name]
            for module, table in self._tables.items()
            for name, number in table.items()
            if number is not None
        }

    @torch.no_grad()
    def fill(self, generation: Generation) -> None:
        """Take the weights from the first task that has them, one tensor at a time."""
        group, shards = generation.world.group, self._list_shards()
        if True not in (holders := group.allgather(self._has_weights)):
            raise StateLost("the only task that had loaded the weights was lost: start again")
        root = holders.index(True)

        def share(own: Tensor) -> Any:
            return group.broadcast(own.detach().cpu() if group.rank == root else None, root=root)

        for number, whole in enumerate(self._whole):
            sharding.local(shards[number]).copy_(_rows(share(whole), generation.mesh))
        for buffer in (each for module in self._modules.values() for each in module.buffers()):
            buffer.copy_(share(buffer))
        shapes = [self._forms[number][0] for numbers in self._groups for number in numbers]
        state = {
            key: {name: _cut(each, shapes[key], generation) for name, each in own.items()}
            for key, own in self._saved["state"].items()
        }
        load_into(self._optimizer, self._saved | {"state": state})

    def let_go(self) -> None:
        """Free the whole weights, once the shards have committed."""
        self._whole, self._saved, self._has_weights = [], None, False

    def reshard(self) -> None:
        """Free the whole weights that a forward pass has left."""
        for module in self._tables:
            if isinstance(module, FSDPModule):
                module.reshard()

    def gather_weights(self, generation: Generation) -> dict[str, Tensor]:
        """Return the model's `state_dict` on the first task. Of adapters, only what PEFT saves."""
        model: Any = self._modules["model"]
        self.reshard()
        state, known = model.state_dict(keep_vars=True), dict[int, Any]()
        if adapters := getattr(model, "peft_config", None):
            tables = model.get_input_embeddings(), model.get_output_embeddings()
            kept = {id(p) for each in tables if each is not None for p in each.parameters()}
            state = {
                key: each
                for key, each in state.items()
                if each.requires_grad or id(each) in kept or adapters.keys() & key.split(".")
            }
        for tensor in state.values():
            if id(tensor) not in known:
                known[id(tensor)] = _gather(tensor, generation)
        return {key: known[id(tensor)] for key, tensor in state.items()}

    def save_optimizer(self, generation: Generation, path: Path) -> None:
        """Write the file that a replicated run would, on the first task, a tensor at a time."""
        waiting: dict[int, Tensor] = {}

        def reserve(tensor: Tensor, _: str) -> Tensor:
            if not (isinstance(tensor, DTensor) and tensor.numel()):
                return sharding.local(tensor)
            room = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")  # never touched
            waiting[room.data_ptr() if is_writer else len(waiting)] = tensor
            return room

        def fetch(address: int) -> Any:
            if address not in waiting:
                return None
            assert address == next(iter(waiting)), "the other tasks send in this order"
            return _gather(waiting.pop(address), generation)

        is_writer = generation.rank == 0
        state = map_tensors(self._optimizer.state_dict(), reserve)
        if is_writer:
            with path.open("wb") as file:
                private.save_in_parts(state, file, fetch)
        for tensor in waiting.values():
            _gather(tensor, generation)

    @contextlib.contextmanager
    def loading_whole_weights(self, generation: Generation) -> Iterator[None]:
        """Let `load_state_dict` take whole tensors, of which each task keeps its rows."""

        def cut(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
            for key, own in module.named_parameters(
                prefix.removesuffix("."), remove_duplicate=False
            ):
                if key in state:
                    state[key] = _cut(state[key], own.shape, generation)

        self.reshard()
        hook: Callable[..., Any] = self._modules["model"].register_load_state_dict_pre_hook
        with hook(cut):
            yield


def _rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    rows = sharding.own_shard(mesh).rows(len(whole))
    return whole[rows.start : rows.stop]


def _cut(value: Any, shape: torch.Size, generation: Generation) -> Any:
    """Return this task's shard of a tensor that has a parameter's shape, or else the value."""
    if isinstance(value, DTensor) or not isinstance(value, Tensor):
        return value
    if value.shape != shape or not shape.numel():
        return value.clone()  # or it would be a view of the checkpoint's file
    piece = _rows(value, generation.mesh).to(generation.device, copy=True)
    return sharding.distribute(generation.mesh, piece, TensorSpec("", (*shape,), value.dtype, 0))


def _gather(tensor: Tensor, generation: Generation) -> Any:
    own = sharding.local(tensor).detach().cpu()
    if not isinstance(tensor, DTensor):
        return own
    parts = generation.world.group.gather(own, root=0)
    return torch.cat(parts) if generation.rank == 0 else None
