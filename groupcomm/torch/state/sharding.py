"""Turns DTensors into the pieces of a snapshot and back, and refuses those that cannot move."""

import torch
from torch import Tensor
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.state.snapshot import Shard, TensorSpec

SUBCLASS_CURE = (
    "Training cannot cut it anew when tasks come or go. Use a plain tensor and an optimizer with "
    "plain state, such as torch.optim.AdamW, or do not shard the model"
)


def local(tensor: Tensor) -> Tensor:
    """Return this task's part of a tensor, which is all of it unless it is sharded."""
    return private.local_part(tensor) if isinstance(tensor, DTensor) else tensor


def local_values(tensor: Tensor) -> Tensor:
    """Return this task's part of a tensor, or the values of a sparse one, with no graph."""
    tensor = local(tensor).detach()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def is_shard(value: object) -> bool:
    """Return whether this is a DTensor of which each task has only some rows."""
    return isinstance(value, DTensor) and value.placements[-1].is_shard()


def own_shard(mesh: DeviceMesh) -> Shard:
    """Return the shard that this task works on."""
    return Shard(mesh.get_local_rank("shard"), mesh.size(mesh.ndim - 1))


class Splitter:
    """A snapshot's `Split`, for the DTensors on one mesh. It works each one's spec out once."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._specs = mesh, dict[str, tuple[object, TensorSpec]]()

    def __call__(self, tensor: Tensor, path: str) -> tuple[TensorSpec, Tensor] | None:
        if not isinstance(tensor, DTensor):
            return None
        values, layout = _plain_values(private.local_part(tensor), path), private.layout_of(tensor)
        known = self._specs.get(path)
        if not (known and known[0] is layout and known[1].dtype == values.dtype):
            axis = self._find_axis(tensor, path.removeprefix("state."))
            spec = TensorSpec(path, tuple(tensor.shape), values.dtype, axis, True)
            known = self._specs[path] = layout, spec
        return known[1], values.detach() if values.requires_grad else values

    def _find_axis(self, tensor: DTensor, path: str) -> int | None:
        *outer, inner = tensor.placements
        kinds = distributed.Shard, distributed.Replicate
        is_plain = all(each.is_replicate() for each in outer) and type(inner) in kinds
        if not (is_plain and tensor.device_mesh == self._mesh):
            raise ConfigError(
                f"{path} is placed as {tensor.placements} on {tensor.device_mesh}, but Training "
                "can move only what is cut along the last dimension of the mesh that `build` was "
                "given, as fully_shard(module, mesh=mesh) does it"
            )
        return inner.dim if isinstance(inner, distributed.Shard) else None


def distribute(mesh: DeviceMesh, piece: Tensor, spec: TensorSpec) -> DTensor:
    """Undo `split`."""
    inner = distributed.Replicate() if spec.axis is None else distributed.Shard(spec.axis)
    whole = torch.empty(spec.shape, device="meta")
    placements = [*[distributed.Replicate()] * (mesh.ndim - 1), inner]
    return DTensor.from_local(piece, mesh, placements, shape=whole.shape, stride=whole.stride())


def _plain_values(part: Tensor, path: str) -> Tensor:
    """A subclass can be sharded only if it wraps one plain tensor, as float8 training's does."""
    if type(part) in (Tensor, torch.nn.Parameter):
        return part
    names = part.__tensor_flatten__()[0] if hasattr(part, "__tensor_flatten__") else ()
    inner: list[Tensor] = [each for name in names if (each := getattr(part, name)).dim()]
    if [(each.shape, each.dtype) for each in inner] != [(part.shape, part.dtype)]:
        path = path.removeprefix("state.")
        raise ConfigError(f"{path} is a sharded {type(part).__name__}: {SUBCLASS_CURE}")
    return _plain_values(inner[0], path)
