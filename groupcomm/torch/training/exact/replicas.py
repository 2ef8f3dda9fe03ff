"""What the replicas of an exact run compare before each commit."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from groupcomm.torch import private
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.tensors import digest_all, tensors_in
from groupcomm.torch.training.state import RunState


def digest_weights(state: RunState, *, with_buffers: bool, with_shards: bool) -> tuple[int, int]:
    """Return a hash of the whole weights, moments and saved buffers, and one of the shards."""
    tensors: list[Tensor] = [*state.contents().parameters]
    for optimizer in state.optimizers.values():
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            moments = tensors_in(getattr(optimizer, "state", {}).get(parameter))
            tensors += (moments[path] for path in sorted(moments))
    buffers = state.contents().buffers.items() if with_buffers else ()
    for path, (module, key, buffer) in buffers:
        if private.is_persistent(module, key) and path not in state.attributes.caches:
            tensors.append(buffer)
    wholes = [each for each in tensors if not isinstance(each, DTensor)]
    shards = [local(each) for each in tensors if with_shards and isinstance(each, DTensor)]
    return digest_all(wholes), digest_all(shards)
