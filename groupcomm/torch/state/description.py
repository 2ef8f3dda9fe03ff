"""Encodes a snapshot's skeleton and specs with msgpack, for another task. No piece is in them."""

import io
from collections import OrderedDict
from dataclasses import fields
from enum import IntEnum
from typing import Any

import msgpack
import torch
from torch import Tensor

from groupcomm.torch.state.portable import Encoder, Relocation, decode
from groupcomm.torch.state.snapshot import Slot, Snapshot, TensorSpec

# The bytes, and the tensors that lie deeper than a snapshot looks, as NumPy's arrays do.
Description = tuple[bytes, list[Tensor]]
_TEXT = "surrogatepass"  # a file's name may have lone surrogates

torch.serialization.add_safe_globals([Slot])  # it may lie in an object that only torch can encode


class _Extension(IntEnum):
    """What msgpack has no type for. `OTHER` is saved by torch, and loaded with `weights_only`."""

    TUPLE, ORDERED_DICT, DTYPE, SLOT, TENSOR, OTHER = range(6)


class _SkeletonEncoder(Encoder):
    def _encode(self, value: Any, path: str) -> Any:
        if type(value) is bytearray:  # which msgpack would turn into bytes
            return self._tag("bytearray", bytes(value))
        return value if type(value) is Slot else super()._encode(value, path)


def describe(snapshot: Snapshot) -> Description:
    """Return all of a snapshot but its pieces, or raise `ArgumentError` if it cannot be sent."""
    encoder, tensors = _SkeletonEncoder(), []

    def pack(value: Any) -> bytes:
        packed: bytes = msgpack.packb(
            value, default=extend, strict_types=True, unicode_errors=_TEXT
        )
        return packed

    def extend(value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            return msgpack.ExtType(_Extension.TUPLE, pack(list(value)))
        if kind is OrderedDict:
            return msgpack.ExtType(_Extension.ORDERED_DICT, pack([dict(value), vars(value)]))
        if kind is torch.dtype:
            return msgpack.ExtType(_Extension.DTYPE, str(value).removeprefix("torch.").encode())
        if kind is Slot:
            parts = [getattr(value, each.name) for each in fields(Slot)]
            return msgpack.ExtType(_Extension.SLOT, pack(encoder.encode(parts, "a tensor")))
        if kind is Tensor and _is_bytes(value):
            tensors.append(value)
            return msgpack.ExtType(_Extension.TENSOR, pack(len(tensors) - 1))
        torch.save(value, file := io.BytesIO())
        return msgpack.ExtType(_Extension.OTHER, file.getvalue())

    entries = {
        name: encoder.encode(part, name) for name, part in snapshot.skeleton["state"].items()
    }
    header = encoder.encode(snapshot.skeleton | {"state": None}, "the state")
    return pack([header, entries, list(map(list, snapshot.specs))]), tensors


def read_description(description: Description, device: torch.device) -> Snapshot:
    """Undo `describe`, with pieces on the meta device. `device` is this task's accelerator."""
    data, tensors = description

    def unpack(data: bytes) -> Any:
        return msgpack.unpackb(data, ext_hook=revive, strict_map_key=False, unicode_errors=_TEXT)

    def revive(code: int, data: bytes) -> Any:
        match _Extension(code):
            case _Extension.TUPLE:
                return tuple(unpack(data))
            case _Extension.ORDERED_DICT:
                items, attributes = unpack(data)
                vars(ordered := OrderedDict(items)).update(attributes)
                return ordered
            case _Extension.DTYPE:
                return getattr(torch, data.decode())
            case _Extension.SLOT:
                return Slot(*decode(unpack(data)))
            case _Extension.TENSOR:
                return tensors[unpack(data)].clone()  # small ones arrive in one shared buffer
            case _Extension.OTHER:
                return torch.load(io.BytesIO(data), Relocation(device), weights_only=True)

    header, entries, specs = unpack(data)
    skeleton = decode(header) | {"state": {name: decode(part) for name, part in entries.items()}}
    specs = [TensorSpec(*spec) for spec in specs]
    return Snapshot(skeleton, specs, [torch.empty(0, device="meta")] * len(specs))


def _is_bytes(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not vars(tensor)
    return is_dense and tensor.is_cpu and tensor.dtype == torch.uint8
