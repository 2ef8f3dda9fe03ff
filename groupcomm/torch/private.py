"""Keeps every use of torch's private names in one place, behind functions that say its purpose.

When a release of torch breaks the backend, the cause is most likely here. `make test-torch` runs
the tests on the oldest and the newest release that the project declares.
"""

import collections
import contextlib
import functools
import importlib
import operator
import os
import pickle
import signal
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import nn
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import distributed as ddp_module
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

# Takes the function that it stands in for, and then that function's arguments.
Around = Callable[..., Any]
_c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d
_DDP: Any = ddp_module.DistributedDataParallel


def _wrap(owner: Any, name: str, around: Around) -> None:
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return around(usual, *arguments, **keywords)

    setattr(owner, name, wrapper)


def accelerator_in_use() -> Any:
    """Return torch's module for the accelerator, such as `torch.cuda`, if it has been started."""
    accelerator = torch.accelerator.current_accelerator()
    module = torch.get_device_module(accelerator) if accelerator else None
    return module if getattr(module, "is_initialized", bool)() else None


# Process groups


class ProcessGroupBase(dist.ProcessGroup):
    """What torch asks of a process group, beyond its public methods."""

    supports_splitting = supports_coalescing = supports_time_estimate = False
    _name = _description = ""
    device = torch.device("cpu")  # where torch puts the bytes of pickled objects

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        return self._name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    @property
    def group_desc(self) -> str:
        return self._description

    @property
    def _device_types(self) -> list[torch.device]:
        return [self.device]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _allgather_base(self, *arguments: Any, **keywords: Any) -> Any:
        return self.all_gather_single(*arguments, **keywords)

    def _reduce_scatter_base(self, *arguments: Any, **keywords: Any) -> Any:
        return self.reduce_scatter_single(*arguments, **keywords)


class WorkBase(dist.Work):
    """What torch asks of a call's handle, beyond its public methods."""

    def _source_rank(self) -> int:
        return self.source_rank()


def register_backend(name: str, create: Callable[..., Any]) -> None:
    """Register a plugin, and hide it from the test that decides a group's default backend."""

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return [key for key in self if key != name.upper()]

    dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])
    dist.Backend._plugins = Plugins(dist.Backend._plugins.items())


def rank_tables() -> dict[dist.ProcessGroup, dict[int, int]]:
    """Return torch's table for each process group, from the world's ranks to the group's."""
    tables: dict[dist.ProcessGroup, dict[int, int]] = _c10d._world.pg_group_ranks
    return tables


# The methods through which torch's functions reach a process group, in any supported release.
COLLECTIVE_METHODS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)


def make_process_group(
    backend: str,
    store: dist.Store,
    name: str,
    rank: int,
    size: int,
    timeout: timedelta,
    **more: Any,
) -> Any:
    """Return a process group of any backend, which torch's tables do not list."""
    if options := more.get("backend_options"):
        options._timeout = timeout  # or torch warns that it does so
    made, _ = _c10d._new_process_group_helper(
        size, rank, [], dist.Backend(backend), store, name, timeout=timeout, **more
    )
    unlist_process_group(made)
    return made


def backend_error(group: Any, device: torch.device) -> str:
    """Return the kind of error that a group's backend has met in the background, or nothing."""
    try:
        kind: str = group._get_backend(device).get_error().name
    except (RuntimeError, AttributeError):  # few backends but NCCL keep such a record
        return ""
    return "" if kind == "SUCCESS" else kind


def list_process_group(
    group: Any, name: str, backend: str, store: dist.Store, world_ranks: list[int]
) -> None:
    """Enter a process group in torch's tables, as `new_group` would."""
    tables = _c10d._world
    group._set_group_name(name)
    group._set_group_desc(name)
    tables.pg_map[group], tables.pg_names[group] = (dist.Backend(backend), store), name
    tables.pg_group_ranks[group] = {outer: inner for inner, outer in enumerate(world_ranks)}
    tables.pg_backend_config[group] = f"cpu:{backend},cuda:{backend}"
    tables.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        tables.tags_to_pg.setdefault(tag, []).append(group)
    _native._register_process_group(name, group)


def unlist_process_group(group: Any) -> None:
    """Take a process group out of torch's tables, without waiting for it to shut down."""
    tables = _c10d._world
    if (name := tables.pg_names.pop(group, None)) is not None:
        _native._unregister_process_group(name)
    for table in (tables.pg_map, tables.pg_group_ranks, tables.pg_backend_config, tables.pg_to_tag):
        table.pop(group, None)
    for tag, groups in list(tables.tags_to_pg.items()):
        groups[:] = [other for other in groups if other is not group]
        if not groups:
            del tables.tags_to_pg[tag]


def set_default_process_group(group: Any) -> None:
    """Make a listed process group the one that torch's functions use when they are given none."""
    _c10d._update_default_pg(group)


def intercept(function: Any, around: Around) -> None:
    """Route one of torch.distributed's logged functions through `around`.

    The function is changed inside its logging wrapper, so that a name which a program has already
    imported is affected too.
    """
    usual = function.__wrapped__
    (cell,) = (cell for cell in function.__closure__ if cell.cell_contents is usual)
    cell.cell_contents = functools.wraps(usual)(functools.partial(around, usual))


def around_rank_lookup(around: Around) -> None:
    """Wrap the lookup with which torch's collectives turn a rank in the world into the group's."""
    _wrap(_c10d, "get_group_rank", around)


def around_monitored_barrier(around: Around) -> None:
    """Wrap `monitored_barrier`, which torch itself allows only on Gloo."""
    _wrap(dist, "monitored_barrier", around)


def on_mesh_group(notice: Callable[[dist.ProcessGroup], None]) -> None:
    """Call `notice` with each process group that becomes a dimension of a DeviceMesh."""

    def set_attribute(usual: Any, mesh: DeviceMesh, name: str, value: Any) -> None:
        usual(mesh, name, value)
        if name == "_dim_group_names":
            for group, group_name in list(_c10d._world.pg_names.items()):
                if group_name in value:
                    notice(group)

    _wrap(DeviceMesh, "__setattr__", set_attribute)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` called when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    """Return a number that tells the current backward pass from all others."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    """Return whether this thread is inside a backward pass."""
    return backward_id() != -1


def begin_profiled(name: str) -> Any:
    """Begin a range of the profiler's, and return what has its `__exit__`."""
    return torch.profiler.record_function(name).__enter__()  # type: ignore[no-untyped-call]


def is_profiling() -> bool:
    """Return whether torch's profiler is recording."""
    return profiler._is_profiler_enabled


# DistributedDataParallel


def around_ddp(
    wanted: Callable[[Any], bool],
    *,
    new_reducer: Callable[[Any], None],
    own_calls: Around,
    forward: Around,
    shadow_step: Around,
    final_sync: Around,
) -> None:
    """Wrap the parts of DDP that communicate, for the wrappers that `wanted` picks.

    `own_calls` goes round construction and `join()`'s head count, `forward` round the calls before
    a forward pass, `shadow_step` round what a rank that has joined does in each step of the others,
    and `final_sync` round the broadcast that ends `join()`.
    """

    def if_wanted(around: Around) -> Around:
        untraced = _disable_dynamo(around)  # it cannot trace a process group written in Python
        return lambda usual, ddp, *a, **k: (
            untraced(usual, ddp, *a, **k) if wanted(ddp) else usual(ddp, *a, **k)
        )

    def make_reducer(usual: Any, ddp: Any, *arguments: Any, **keywords: Any) -> None:
        usual(ddp, *arguments, **keywords)
        if not ddp._use_python_reducer:
            new_reducer(ddp)

    def pre_forward(usual: Any, ddp: Any, *inputs: Any, **keywords: Any) -> Any:
        # Otherwise the reducer reads the head count from a handle, which C++ cannot do with ours.
        chosen, ddp._divide_by_initial_world_size = divides_by_all(ddp), True
        try:
            return forward(usual, ddp, *inputs, **keywords)
        finally:
            ddp._divide_by_initial_world_size = chosen

    def main_hook(usual: Any, hook: Any) -> None:
        if_wanted(shadow_step)(lambda _: usual(hook), hook.ddp)

    def traced_pre_forward(usual: Any, ddp: Any, *inputs: Any, **keywords: Any) -> Any:
        if ddp._use_python_reducer:
            return usual(ddp, *inputs, **keywords)
        return untraced_pre_forward(usual, ddp, *inputs, **keywords)

    untraced_pre_forward = if_wanted(pre_forward)
    _wrap(_DDP, "__init__", own_calls)
    _wrap(_DDP, "_ddp_init_helper", if_wanted(make_reducer))
    _wrap(_DDP, "_pre_forward", traced_pre_forward)
    _wrap(_DDP, "_sync_final_model", if_wanted(final_sync))
    _wrap(ddp_module._DDPJoinHook, "main_hook", main_hook)
    _wrap(Join, "_get_num_nonjoined_procs", own_calls)
    _wrap(Join, "_notify_procs_to_terminate", own_calls)


def usage_counts(ddp: Any) -> torch.Tensor:
    """Return how many ranks used each parameter, which DDP sums in place to find unused ones."""
    counts = ddp.reducer._get_local_used_map()
    return torch.zeros(0) if counts is None else counts


def divides_by_all(ddp: Any) -> bool:
    """Return False if `join()` is to average over only the ranks that still have inputs."""
    config = ddp._join_config
    counted = config.enable and config.is_first_joinable
    return not counted or bool(ddp._divide_by_initial_world_size)


def register_comm_hook(ddp: Any, state: object, hook: Callable[..., Any]) -> None:
    """Give the reducer a hook, with none of the records that DDP keeps of a user's."""
    _native._register_comm_hook(ddp.reducer, state, hook)


def on_comm_hook(take: Callable[[Any, object, Callable[..., Any]], bool]) -> None:
    """Offer `take` each reducer, state and hook that is registered. True means that it is taken."""
    builtin = {
        "ALLREDUCE": default_hooks.allreduce_hook,
        "FP16_COMPRESS": default_hooks.fp16_compress_hook,
    }

    def register(usual: Any, reducer: Any, state: object, hook: Any) -> None:
        if not take(reducer, state, hook):
            usual(reducer, state, hook)

    def register_builtin(usual: Any, ddp: Any, kind: Any) -> None:
        if not take(ddp.reducer, ddp.process_group, builtin[kind.name]):
            usual(ddp, kind)

    _wrap(dist, "_register_comm_hook", register)
    _wrap(_DDP, "_register_builtin_comm_hook", register_builtin)


# Modules. Each step walks them, and torch's nested generators take several times as long.


def walk_modules(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Return these modules and all within them, once each, in the order of `modules()`."""
    found: dict[int, nn.Module] = {}
    waiting: list[Any] = [*roots][::-1]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            if module._modules:
                waiting += [*module._modules.values()][::-1]
    return list(found.values())


def list_parameters(roots: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Return what these modules' `parameters()` give, once each."""
    found: dict[int, nn.Parameter] = {}
    for root in roots:
        own: Iterable[Any] = (p for each in walk_modules([root]) for p in each._parameters.values())
        methods = type(root).parameters, type(root).named_parameters
        is_usual = methods == (nn.Module.parameters, nn.Module.named_parameters)
        found |= {id(p): p for p in (own if is_usual else root.parameters()) if p is not None}
    return list(found.values())


_NORMS = "BatchNorm", "InstanceNorm"
NORM_COUNTER = "num_batches_tracked"
NORM_BUFFERS = "running_mean", "running_var", NORM_COUNTER


def is_norm(module: nn.Module) -> bool:
    """Return whether this is a batch norm or an instance norm, scripted or not."""
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    name = str(module.original_name) if is_scripted else ""
    return isinstance(module, nn.modules.batchnorm._NormBase) or name.startswith(_NORMS)


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """Return the very dict of a module's own buffers."""
    return module._buffers


def parameters_of(module: nn.Module) -> Any:
    """Return the module's own table of parameters, to read or to change."""
    return module._parameters


def is_persistent(module: nn.Module, key: str) -> bool:
    """Return whether a module's buffer is in its `state_dict`."""
    return key not in module._non_persistent_buffers_set


def registries_of(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    """Return the very dicts of a module's own submodules, parameters, buffers and saving hooks."""
    return module._modules, module._parameters, module._buffers, module._state_dict_hooks


_OPTIMIZER_HOOKS = [
    f"_optimizer_{kind}_{when}_hooks"
    for kind in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
]
# What torch's optimizers, schedulers and scalers set on an optimizer, but for its state and groups.
OPTIMIZER_ATTRIBUTES = {
    *_OPTIMIZER_HOOKS,
    *("defaults", "step", "grad_scale", "found_inf", "_opt_called", "_step_supports_amp_scaling"),
    *("_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"),
}


def enable_step_hooks(optimizer: Any) -> None:
    """Make up for `Optimizer.__init__`, which wrappers such as Lookahead do not call."""
    own, usual = vars(optimizer), optimizer.step
    hooks = getattr(optimizer, name := _OPTIMIZER_HOOKS[0], None)
    wrapped = (each for each in own.values() if isinstance(each, torch.optim.Optimizer))
    if hooks is not None and any(hooks is vars(each).get(name) for each in wrapped):
        return  # they are those of the optimizer that it wraps, whose step calls them
    for name in _OPTIMIZER_HOOKS:
        own.setdefault(name, collections.OrderedDict())
    if not (hasattr(type(optimizer).step, "hooked") or hasattr(usual, "hooked")):
        # Not on the class, whose function a scheduler may have taken already.
        unbound = getattr(usual, "__func__", lambda _, *args, **keywords: usual(*args, **keywords))
        step: Any = torch.optim.Optimizer.profile_hook_step(unbound)
        vars(step).update(vars(usual), hooked=True)
        optimizer.step = types.MethodType(step, optimizer)


def has_plain_state_dict(part: nn.Module | torch.optim.Optimizer) -> bool:
    """Return whether no code of the program's has a say in this very object's `state_dict`."""
    if not isinstance(part, nn.Module):
        hooks = "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"
        is_usual = type(part).state_dict is torch.optim.Optimizer.state_dict
        return is_usual and not any(vars(part).get(name) for name in ("state_dict", *hooks))
    names = "state_dict", "_save_to_state_dict", "get_extra_state"
    is_usual = all(getattr(type(part), name) is getattr(nn.Module, name) for name in names)
    hooks_ = (hook.__module__ for hook in part._state_dict_pre_hooks.values())
    is_hooked = part._state_dict_hooks or not all(each.startswith("torch.") for each in hooks_)
    return is_usual and not is_hooked and "state_dict" not in vars(part)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy many tensors, with few kernels."""
    torch._foreach_copy_(targets, sources)


def add_each(targets: list[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    """Add many tensors to others, with few kernels."""
    torch._foreach_add_(targets, list(sources))


def gradient_type(parameter: torch.Tensor) -> torch.dtype:
    """Return the type of a parameter's gradient, which newer releases let a program choose."""
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def all_gather_rows(rows: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    """Fill a row from each task. torch has renamed this function."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(rows, own, group)


# Sharded models


def tell_mesh_apart(mesh: Any, rank: int) -> None:
    """Keep DTensor's caches from handing out an earlier mesh on which this task had another rank.

    Meshes compare equal whatever the task's place in them, and the wrong place cuts wrong shards.
    """
    mesh._thread_id, mesh._hash = rank, None  # the id is only ever compared
    # That does not reach the slices of a mesh, so this thread's cache goes too.
    debug = importlib.import_module("torch.distributed.tensor.debug")
    getattr(debug, "_clear_sharding_prop_cache", lambda: None)()


def track_random_draws(mesh: DeviceMesh, device: torch.device) -> None:
    """Make DTensor's tracker of an accelerator's generator, before a random operator does.

    That would broadcast the generator's state, once in each process, so a newcomer would do it
    alone. It would also take the task's device to be the one of its rank, which changes.
    """
    random: Any = importlib.import_module("torch.distributed.tensor._random")
    if hasattr(torch.get_device_module(device), "set_rng_state"):
        if random._rng_tracker is None:
            usual, random._resolve_device = random._resolve_device, lambda **_: device
            try:
                random._rng_tracker = random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
            finally:
                random._resolve_device = usual
        random._rng_tracker._device = device


def launch_kernels_without_gil() -> None:
    """Turn off Inductor's static launcher, which holds the GIL while CUDA's queue is full.

    Behind a collective that waits for a lost task, no thread could then abort that collective.
    """
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    if config := sys.modules.get("torch._inductor.config"):
        config.use_static_cuda_launcher = False  # type: ignore[attr-defined]


def local_part(tensor: Any) -> torch.Tensor:
    """Return a DTensor's own local tensor, with none of `to_local`'s bookkeeping."""
    local: torch.Tensor = tensor._local_tensor
    return local


def layout_of(tensor: Any) -> object:
    """Return the object that has a DTensor's mesh, placements and shape."""
    return tensor._spec


def write_count(tensor: torch.Tensor) -> int:
    """Return a number that rises when the tensor is changed in place, unless through `.data`."""
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0


def write_counts(tensors: list[torch.Tensor]) -> list[int]:
    """As `write_count` of each, in half the time."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(write_count, tensors))


def gradients_write_counts(parameters: list[torch.nn.Parameter]) -> list[int | None]:
    """Return the `write_count` of each one's gradient, or None where it has none."""
    return [None if (grad := each.grad) is None else grad._version for each in parameters]


def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_resharder(modules: Iterable[Any]) -> Callable[[], None]:
    """Return a function that does each module's `reshard`, and is quick where none needs it."""
    groups = [group for module in modules for group in _fsdp_groups(module)]

    def reshard() -> None:
        for group in groups:
            if not group.is_sharded:
                group.reshard()

    return reshard


def fsdp_parameters(module: Any) -> list[torch.Tensor]:
    """Return the sharded parameters whose gradients this module reduces."""
    return [each.sharded_param for group in _fsdp_groups(module) for each in group.fsdp_params]


def strip_fsdp_module(module: Any) -> None:
    """Take a sharded module's parameters away, for good."""
    for group in _fsdp_groups(module):
        while group.fsdp_params:
            managed = group.fsdp_params.pop()
            where = managed._module_info
            owners = where.module, *where.shared_modules
            for owner, name in zip(
                owners, (where.param_name, *where.shared_param_names), strict=True
            ):
                del owner._parameters[name]
            vars(managed).clear()


def forget_fsdp(module: nn.Module, is_stale: Callable[[str], bool]) -> None:
    """Undo what `fully_shard` has done to a module, but to its parameters, so that it can again.

    `is_stale` picks further hooks to remove, by the name of the Python module that defines them.
    """
    own, states = vars(module), importlib.import_module("torch.distributed._composable_state")
    if type(module).__bases__[0].__name__ == "FSDPModule":
        module.__class__ = type(module).__bases__[1]
    states._module_state_mapping.pop(module, None)
    for name in [name for name in own if name.startswith("__composable_api_")]:
        del own[name]
    for kind in (
        "forward_pre",
        "forward",
        "state_dict_pre",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        for key, hook in list((hooks := own[f"_{kind}_hooks"]).items()):
            origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if origin.startswith("torch.distributed.fsdp") or is_stale(origin):
                del hooks[key]


def save_in_parts(state: Any, file: IO[bytes], fetch: Callable[[int], torch.Tensor | None]) -> None:
    """As `torch.save`, but `fetch` may give the values for the storage at an address."""
    writer: Any = torch._C.PyTorchFileWriter(file)

    def write_record(name: str, data: Any, nbytes: int) -> None:
        values = fetch(data.data_ptr()) if isinstance(data, torch.UntypedStorage) else None
        writer.write_record(name, data if values is None else values.untyped_storage(), nbytes)

    records = types.SimpleNamespace(write_record=write_record)
    torch.serialization._save(state, records, pickle, 2, False)  # type: ignore[no-untyped-call]
    writer.write_end_of_file()


def before_fsdp_reduces(
    module: Any, callback: Callable[[list[tuple[torch.Tensor, torch.Tensor]]], None]
) -> None:
    """Call back with each sharded parameter and its whole, when FSDP is about to reduce these.

    It then does so in every backward pass, whatever `set_requires_gradient_sync` was told.
    """
    for group in _fsdp_groups(module):
        if "post_backward" not in vars(group):

            def around(usual: Any, *arguments: Any, group: Any = group) -> None:
                gathered = (p for p in group.fsdp_params if hasattr(p, "_unsharded_param"))
                group.reduce_grads = group.all_reduce_grads = True
                if group._training_state.name != "POST_BACKWARD":
                    callback([(p.sharded_param, p._unsharded_param) for p in gathered])
                usual(*arguments)

            _wrap(group, "post_backward", around)


def around_fsdp_calls(module: Any, around: Around) -> None:
    """Wrap the methods in which FSDP makes a sharded module's collective calls."""
    for group in _fsdp_groups(module):
        if "unshard" not in vars(group):
            _wrap(group, "unshard", around)
            _wrap(group, "post_backward", around)


class AroundOperators(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Wraps each of torch's operators on this thread, ahead of any tensor subclass."""

    def __init__(self, around: Around) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(func, *args, **(kwargs or {}))

    def add(self) -> None:
        """Enter beneath the program's own modes, so that those can be left at any time."""
        _set_dispatch_modes([self, *_pop_dispatch_modes()])

    def remove(self) -> None:
        """Undo `add`."""
        _set_dispatch_modes([each for each in _pop_dispatch_modes() if each is not self])


def _pop_dispatch_modes() -> list[Any]:
    count = torch._C._len_torch_dispatch_stack()
    return [_python_dispatch._pop_mode() for _ in range(count)][::-1]


def _set_dispatch_modes(modes: list[Any]) -> None:
    for mode in modes:
        _python_dispatch._push_mode(mode)


map_leaves: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map


def list_written(operator: Any, arguments: Any, keywords: dict[str, Any]) -> list[Any]:
    """Return those of an operator's arguments that it changes."""
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | keywords
    names = (each.name for each in declared if each.alias_info and each.alias_info.is_write)
    return [given.get(name) for name in names]


def add_function_mode(mode: TorchFunctionMode) -> None:
    """Enter a mode beneath the program's own, so that those can be left at any time."""
    modes = _pop_function_modes()
    modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), mode)  # which is first
    _push_function_modes(modes)


def remove_function_modes(matches: Callable[[TorchFunctionMode], bool]) -> None:
    """Undo `add_function_mode` for those of this thread's modes that match."""
    _push_function_modes([each for each in _pop_function_modes() if not matches(each)])


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Keep the program's `vmap`, `grad` and inference mode from the block's new tensors."""
    with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.no_grad():
        yield


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """Turn autocast off for all devices."""
    return torch._C._DisableAutocast()


def _pop_function_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def _push_function_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


# Optimizers and loaders


class UnscalingOptimizer:
    """A base for optimizers whose `step` GradScaler must call even after an overflow.

    GradScaler sets `grad_scale` and `found_inf` for the length of the call, and does no more.
    """

    _step_supports_amp_scaling = True


def forget_unscaling(scaler: Any) -> None:
    """Undo a GradScaler's note that it has unscaled or stepped since its last `update`."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def around_loader_start(around: Callable[[DataLoader[Any], Callable[[], Any]], Any]) -> None:
    """Wrap the start of a loader's workers. `around` gets the loader and the starting function."""

    def start(usual: Any, loader: DataLoader[Any]) -> Any:
        return around(loader, lambda: usual(loader)) if loader.num_workers else usual(loader)

    _wrap(DataLoader, "_get_iterator", start)


def terminate_by_sigkill(iterator: Any) -> None:
    """Let torch and multiprocessing still end an iterator's workers, if they ignore SIGTERM."""
    owner = weakref.ref(iterator)

    def terminate(pid: int) -> None:
        if (alive := owner()) is not None and alive._worker_pids_set:
            # Otherwise torch would report the death as a crash.
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(alive))  # type: ignore[attr-defined]
            alive._worker_pids_set = False
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    for worker in iterator._workers:
        worker._popen.terminate = functools.partial(terminate, worker.pid)


def checkpoint_extents(metadata: Any) -> dict[str, int]:
    """Return the files of a distributed checkpoint, with the least length that each must have."""
    places = metadata.storage_data.values()
    return dict(sorted((at.relative_path, at.offset + at.length) for at in places))


def checkpoint_place(file: str, offset: int, length: int) -> Any:
    """Return what a distributed checkpoint's metadata holds for the place of one piece."""
    files = importlib.import_module("torch.distributed.checkpoint.filesystem")
    return files._StorageInfo(file, offset, length)
