"""The checksum by which two runs' models can be compared."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from groupcomm.errors import ArgumentError
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.tensors import as_bytes


def digest(model: nn.Module | Mapping[str, Any]) -> str:
    """Return the SHA-256 of a model that is not sharded, or of its `state_dict`, in hex.

    It covers each entry's name, type, shape and bytes, in the order of the names.
    """
    state = model.state_dict() if isinstance(model, nn.Module) else model
    if not isinstance(state, Mapping):
        raise ArgumentError(f"digest takes a module or its state_dict, not {model!r:.200}")
    if any(hasattr(each, "device_mesh") for each in state.values()):
        raise ArgumentError("digest needs whole tensors: for a sharded model, use Training.digest")
    if any(isinstance(each, Tensor) and each.is_meta for each in state.values()):
        raise ArgumentError("digest needs the values, and this model is on the meta device")
    dense = {key: _to_dense(each) for key, each in state.items()}
    checksum = hashlib.sha256()
    for path, leaf in sorted(Snapshot.take(dense).leaves(sharded=False).items()):
        if isinstance(leaf, Tensor):
            checksum.update(f"{path} {leaf.dtype} {list(leaf.shape)}\n".encode())
            checksum.update(as_bytes(leaf).cpu().numpy().data)
        else:
            checksum.update(f"{path} {leaf!r}\n".encode())
    return checksum.hexdigest()


def _to_dense(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.dequantize() if value.is_quantized else value.to_dense()
