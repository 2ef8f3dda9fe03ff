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
from groupcomm.torch.state import sharding
from groupcomm.torch.state.sharding import local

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


def as_on_whole_tensors(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call one of torch's operators. All tasks do, as it may gather the tensors."""
    cut = next(filter(_is_cut, _list_leaves([*arguments, *keywords.values()])), None)
    if cut is None or _is_local(operator, cut.dtype, cut.is_cpu, keywords.get("alpha", 1) == 1):
        return operator(*arguments, **keywords)
    if not _name_of(operator).startswith("_foreach_"):
        return _call_on_wholes(operator, cut, arguments, keywords)
    results: list[Any] = []  # one tensor at a time, as the whole model may not fit
    for number in range(len(arguments[0])):
        own = [each[number : number + 1] if isinstance(each, list) else each for each in arguments]
        if any(isinstance(each, DTensor) for each in _list_leaves(own)):
            results += _call_on_wholes(operator, cut, own, keywords) or []
        else:
            results += operator(*own, **keywords) or []
    return results or None


def _list_leaves(values: list[Any]) -> Iterator[Any]:
    return (leaf for each in values for leaf in (each if isinstance(each, list) else [each]))


def _is_cut(value: Any) -> bool:
    return isinstance(value, DTensor) and not all(each.is_replicate() for each in value.placements)


def _name_of(operator: Any) -> str:
    return str(operator.overloadpacket.__name__).rstrip("_")


@functools.cache
def _is_local(operator: Any, dtype: torch.dtype, is_cpu: bool, is_unscaled: bool) -> bool:
    name = _name_of(operator).removeprefix("_foreach_")
    if operator.is_view or name in _MOVING or operator.namespace != "aten":
        return True
    if is_cpu:
        is_simple = name in SIMPLE or (name in ("add", "sub") and is_unscaled)
        is_tested = name in TESTED and dtype in (torch.float32, torch.float64)
        return is_tested or (is_simple and not dtype.is_complex)
    single = getattr(torch.ops.aten, name, None)
    kinds = [getattr(single, each) for each in single.overloads()] if single else []
    return name.startswith("_fused_") or any(torch.Tag.pointwise in each.tags for each in kinds)


def _call_on_wholes(operator: Any, like: DTensor, arguments: Any, keywords: Any) -> Any:
    """Return a new tensor as one that all tasks have whole."""
    mesh, wholes = like.device_mesh, dict[int, tuple[DTensor, Tensor]]()

    def gather(leaf: Any) -> Any:
        if isinstance(leaf, DTensor) and id(leaf) not in wholes:
            wholes[id(leaf)] = leaf, whole_of(leaf)
        return wholes[id(leaf)][1] if isinstance(leaf, DTensor) else leaf

    def spread(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        known = (tensor for tensor, whole in wholes.values() if whole is leaf)
        everywhere = DTensor.from_local(leaf, mesh, [Replicate()] * mesh.ndim, run_check=False)
        return next(known, everywhere)

    given, named = private.map_leaves(gather, (arguments, keywords))
    result = operator(*given, **named)
    for tensor in _list_leaves(private.list_written(operator, arguments, keywords)):
        if isinstance(tensor, DTensor):
            local(tensor).copy_(sharding.own_part(wholes[id(tensor)][1], tensor))
    return private.map_leaves(spread, result)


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
