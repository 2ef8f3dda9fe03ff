"""Makes work on sharded tensors give the bits that it gives on whole ones.

A norm or a matrix product depends on where the shards end. On the CPU so do many elementwise
operators, which round the last few elements of a tensor in another way than the rest.
"""

import functools
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from groupcomm.torch import private
from groupcomm.torch.state.sharding import is_shard, local, own_shard

_MOVING = {
    *("clone", "copy", "_to_copy", "detach", "fill", "zero", "_local_scalar_dense", "is_pinned"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty_strided"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
    "_amp_foreach_non_finite_check_and_unscale",
}
# These round at most once, so they are alike everywhere.
SIMPLE = {
    *("mul", "div", "sqrt", "reciprocal", "neg", "abs", "sign", "where", "isnan", "isinf"),
    *("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "eq", "ne", "lt", "le", "gt", "ge"),
}
# A test shows these to be alike on x86-64. They are what the usual optimizers spend their time in.
TESTED = {"add", "sub", "lerp", "addcmul", "addcdiv"} if platform.machine() == "x86_64" else set()
_DRAWS = {"uniform", "normal", "bernoulli", "random", "exponential", "rand_like", "randn_like"}
_OPTIMIZERS = "_fused_adam", "_fused_adagrad", "_fused_sgd"
_PLACE_OF_AXIS = {"select": 1, "slice": 1, "unbind": 1, "split": 2, "split_with_sizes": 2}
_ORIGIN = "groupcomm_origin"  # on a gathered copy's storage: the DTensor that its views stand for


def as_on_whole_tensors(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call one of torch's operators. If it `gathers`, all tasks must."""
    tensors = [t for t in list_leaves([*arguments, *keywords.values()]) if isinstance(t, DTensor)]
    cut = next(filter(_is_cut, tensors), None)
    if cut is not None and _takes_rows(operator, cut, arguments):
        return _view_whole(operator, cut, arguments[1:], keywords)
    if not operator.is_view and any(_origin_of(each) is not None for each in tensors):
        return _call_on_wholes(operator, arguments, keywords)
    if cut is None or is_local(operator, cut, keywords):
        return operator(*arguments, **keywords)
    return _call_on_each(operator, arguments, keywords)


def gathers(operator: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
    """Return whether the result needs other tasks' shards, and is no view of them."""
    cut = next(filter(_is_cut, list_leaves([*arguments, *keywords.values()])), None)
    if cut is None or is_local(operator, cut, keywords):
        return False
    return not (_is_elementwise(operator) and is_shard(cut))


def _takes_rows(operator: Any, tensor: DTensor, arguments: Any) -> bool:
    if not (operator.is_view and isinstance(inner := tensor.placements[-1], Shard)):
        return False
    if (name := _name_of(operator)) not in _PLACE_OF_AXIS:
        return name in ("diagonal", "as_strided", "unfold")
    axis = arguments[_PLACE_OF_AXIS[name]] if len(arguments) > _PLACE_OF_AXIS[name] else 0
    return bool(axis % tensor.dim() == inner.dim)


def _view_whole(operator: Any, tensor: DTensor, rest: Any, keywords: dict[str, Any]) -> Any:
    """DTensor would give a view of a gathered copy too, but lose what is written to it."""
    whole, mesh = _make_room(tensor).copy_(whole_of(tensor)), tensor.device_mesh
    setattr(whole.untyped_storage(), _ORIGIN, tensor)
    views = operator(whole, *rest, **keywords)
    return private.map_leaves(
        lambda v: DTensor.from_local(v, mesh, [Replicate()] * mesh.ndim), views
    )


def _origin_of(tensor: DTensor) -> DTensor | None:
    is_plain = not _is_cut(tensor) and type(local(tensor)) is Tensor
    return getattr(local(tensor).untyped_storage(), _ORIGIN, None) if is_plain else None


def _copy_of(origin: DTensor, view: DTensor) -> Tensor:
    return local(view).as_strided(origin.shape, _make_room(origin, "meta").stride(), 0)


def _make_room(like: DTensor, device: str | None = None) -> Tensor:
    """It has the strides of an unsharded tensor, as the order of draws follows them."""
    room = torch.empty(0, dtype=like.dtype, device=device or like.device)
    is_expanded = 0 in like.stride()
    return (
        room.new_empty(like.shape)
        if is_expanded
        else room.new_empty_strided(like.shape, like.stride())
    )


def _call_on_each(operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if not _name_of(operator).startswith(("_foreach_", *_OPTIMIZERS)):
        return _call_on_wholes(operator, arguments, keywords)
    results: list[Any] = []  # one tensor at a time, as the whole model may not fit
    for number in range(len(arguments[0])):
        own = [each[number : number + 1] if isinstance(each, list) else each for each in arguments]
        results += _call_on_wholes(operator, own, keywords) or []
    return results or None


def list_leaves(values: list[Any]) -> Iterator[Any]:
    """Return an operator's arguments or results, with those in lists one by one."""
    return (
        leaf for each in values for leaf in (each if isinstance(each, list | tuple) else [each])
    )


def is_local(operator: Any, shard: Tensor, keywords: dict[str, Any]) -> bool:
    """Return whether the operator gives a shard the bits that its part of the whole would get."""
    return _is_local(operator, shard.dtype, shard.is_cpu, keywords.get("alpha", 1) == 1)


@functools.cache
def _is_local(operator: Any, dtype: torch.dtype, is_cpu: bool, is_unscaled: bool) -> bool:
    name = _name_of(operator).removeprefix("_foreach_")
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _MOVING:
        return True
    if not is_cpu:
        return _is_elementwise(operator) and name not in _DRAWS
    is_simple = name in SIMPLE or (name in ("add", "sub") and is_unscaled)
    is_tested = name in TESTED and dtype in (torch.float32, torch.float64)
    return operator.namespace == "aten" and (is_tested or (is_simple and not dtype.is_complex))


@functools.cache
def _is_elementwise(operator: Any) -> bool:
    name = _name_of(operator).removeprefix("_foreach_")
    if torch.Tag.pointwise in operator.tags:
        return torch.Tag.data_dependent_output not in operator.tags  # as `equal` has
    if operator.namespace != "aten" or name in ("max", "min"):  # which may also take two tensors
        return False
    single = getattr(torch.ops.aten, name, None)
    kinds = [getattr(single, each) for each in single.overloads()] if single else []
    is_listed = name in _DRAWS or name.startswith(_OPTIMIZERS)
    return is_listed or any(torch.Tag.pointwise in each.tags for each in kinds)


def _is_cut(value: Any) -> bool:
    return isinstance(value, DTensor) and not all(each.is_replicate() for each in value.placements)


def _name_of(operator: Any) -> str:
    return str(operator.overloadpacket.__name__).rstrip("_")


def _call_on_wholes(operator: Any, arguments: Any, keywords: Any) -> Any:
    leaves = list(list_leaves([*arguments, *keywords.values()]))
    if not (given := {id(each): each for each in leaves if isinstance(each, DTensor)}):
        return operator(*arguments, **keywords)
    cut = list(filter(_is_cut, given.values()))
    like, forms = [*cut, *given.values()][0], {(each.shape, each.placements) for each in cut}
    for view in given.values():
        if (origin := _origin_of(view)) is not None:  # which may have changed since
            _copy_of(origin, view).copy_(whole_of(origin))
    # An elementwise operator needs only this task's values, in their places.
    is_own = len(forms) == 1 and is_shard(like) and _is_elementwise(operator)
    is_own &= all(each.dim() <= like.dim() for each in leaves if isinstance(each, Tensor))
    make = _pad_to_whole if is_own else whole_of
    wholes = {key: make(each) if _is_cut(each) else local(each) for key, each in given.items()}

    def wrap(leaf: Any) -> Any:
        if known := [given[key] for key, whole in wholes.items() if whole is leaf]:
            return known[0]
        if not isinstance(leaf, Tensor):
            return leaf
        mesh = like.device_mesh
        if is_own:
            own, place = _own_part(leaf, like).clone(), like.placements
            return DTensor.from_local(own, mesh, place, shape=leaf.shape, stride=leaf.stride())
        return DTensor.from_local(leaf, mesh, [Replicate()] * mesh.ndim)

    plain, named = private.map_leaves(lambda v: wholes.get(id(v), v), (arguments, keywords))
    result = operator(*plain, **named)
    for tensor in list_leaves(private.list_written(operator, arguments, keywords)):
        if _is_cut(tensor):
            local(tensor).copy_(_own_part(wholes[id(tensor)], tensor))
        elif isinstance(tensor, DTensor) and (origin := _origin_of(tensor)) is not None:
            local(origin).detach().copy_(_own_part(_copy_of(origin, tensor), origin))
    return private.map_leaves(wrap, result)


def _own_part(whole: Tensor, like: DTensor) -> Tensor:
    if not isinstance(inner := like.placements[-1], Shard):
        return whole
    rows = own_shard(like.device_mesh).rows(like.shape[inner.dim])
    return whole.narrow(inner.dim - like.dim(), rows.start, len(rows))


def _pad_to_whole(tensor: DTensor) -> Tensor:
    whole = _make_room(tensor).fill_(1)
    _own_part(whole, tensor).copy_(local(tensor).detach())
    return whole


def whole_of(tensor: Tensor) -> Tensor:
    """Return all of a tensor, in memory of its own if it is sharded."""
    if not (isinstance(tensor, DTensor) and isinstance(inner := tensor.placements[-1], Shard)):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    # torch's own `full_tensor` would bypass the wrapper by which a loss ends the backend's waits.
    own, length = local(tensor).detach().movedim(inner.dim, 0), tensor.shape[inner.dim]
    mesh, shards = tensor.device_mesh, tensor.device_mesh.shape[-1]
    whole = own.new_empty(shards * (rows := -(-length // shards)), *own.shape[1:])
    if len(own) < rows:
        own = torch.cat([own, own.new_zeros(rows - len(own), *own.shape[1:])])
    private.all_gather_rows(whole, own.contiguous(), mesh.get_group("shard"))
    return whole[:length].movedim(0, inner.dim).contiguous()
