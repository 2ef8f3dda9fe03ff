"""Encodes control messages and stored records as protobuf, and data with no schema as msgpack.

The dataclasses in `messages` and `records` have the same names and fields as the schema in
`proto/control.proto`, so one generic conversion serves them all.
"""

import dataclasses
import math
import typing
from functools import cache
from importlib import resources
from typing import Any, NamedTuple, TypeVar

import msgpack
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from groupcomm.errors import ConfigError
from groupcomm.protocol import messages
from groupcomm.protocol.records import GroupRecord
from groupcomm.protocol.task_state import Dismissal, TaskState

T = TypeVar("T")

# Generated code would tie users to a recent protobuf, and would put its file's name in the pool
# that the whole program shares. So the compiled schema is loaded into a pool of its own.
_SCHEMA = resources.files(__package__).joinpath("control.binpb").read_bytes()
_pool = descriptor_pool.DescriptorPool()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(_SCHEMA).file[0])


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"groupcomm.v1.{name}"))


Envelope, _Record = _message_class("Envelope"), _message_class("GroupRecord")

_BODIES = {
    kind.__name__.lower(): kind for kind in typing.get_args(messages.ToDriver | messages.ToTask)
}
_BIG_INTEGER = 0  # a msgpack extension type, as its own integers end at 64 bits


class Garbled(ValueError):
    """The bytes are not a message of this protocol."""


class _Field(NamedTuple):
    """How to convert one field of a dataclass."""

    name: str
    repeated: bool
    optional: bool
    nested: Any  # the dataclass inside, if there is one


@cache
def _fields(kind: Any) -> list[_Field]:
    fields = []
    for name, hint in typing.get_type_hints(kind).items():
        inner = typing.get_args(hint)
        nested = next((t for t in (hint, *inner) if dataclasses.is_dataclass(t)), None)
        fields.append(_Field(name, typing.get_origin(hint) is tuple, type(None) in inner, nested))
    return fields


def _to_fields(message: Any) -> dict[str, Any]:
    fields = {}
    for name, repeated, _, nested in _fields(message.__class__):
        value = getattr(message, name)
        if nested and value is not None:
            value = [_to_fields(item) for item in value] if repeated else _to_fields(value)
        fields[name] = value
    return fields


def _from_proto(kind: type[T], proto: Any) -> T:
    fields = {}
    for name, repeated, optional, nested in _fields(typing.cast(Any, kind)):
        value = getattr(proto, name)
        if repeated:
            value = tuple(_from_proto(nested, item) for item in value) if nested else tuple(value)
        elif nested:
            value = None if optional and not proto.HasField(name) else _from_proto(nested, value)
        elif isinstance(value, float) and not math.isfinite(value):
            raise Garbled(f"a {name} that is not finite")
        fields[name] = value
    return kind(**fields)


def encode(message: messages.ToDriver | messages.ToTask) -> bytes:
    """Return the bytes that carry this message."""
    body: dict[str, Any] = {type(message).__name__.lower(): _to_fields(message)}
    data: bytes = Envelope(**body).SerializeToString()
    return data


def decode(data: bytes) -> Any:
    """Return the message in these bytes, or raise `Garbled`."""
    try:
        envelope = Envelope.FromString(data)
        body = envelope.WhichOneof("body")
        if body is None:
            raise Garbled("a message of no known kind")
        return _from_proto(_BODIES[body], getattr(envelope, body))
    except (DecodeError, ConfigError) as error:
        raise Garbled(f"bytes that are no message ({error})") from error


def pack(plain: object) -> bytes:
    """Encode None, numbers, text and bytes, in any lists, tuples and dicts with text keys."""
    data: bytes = msgpack.packb(plain, default=_pack_big_integer, unicode_errors="surrogatepass")
    return data


def unpack(data: bytes | memoryview) -> Any:
    """Return what `pack` encoded, with tuples as lists, or raise `Garbled`."""
    try:
        # msgpack allocates each list at its declared length, so first check that the items exist.
        checker = msgpack.Unpacker(max_buffer_size=len(data))
        checker.feed(data)
        checker.skip()
        return msgpack.unpackb(data, ext_hook=_unpack_big_integer, unicode_errors="surrogatepass")
    except (ValueError, msgpack.UnpackException) as error:
        raise Garbled(f"bytes that are not msgpack ({str(error) or repr(error)})") from error


def _pack_big_integer(number: object) -> Any:
    if not isinstance(number, int):
        raise TypeError(f"cannot pack a {type(number).__name__}")
    return msgpack.ExtType(_BIG_INTEGER, number.to_bytes(number.bit_length() // 8 + 1, signed=True))


def _unpack_big_integer(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension type {code}")
    return int.from_bytes(data, signed=True)


def encode_record(record: GroupRecord) -> bytes:
    """Return the bytes under which a group's record is stored."""
    data: bytes = _Record(**_to_fields(record)).SerializeToString()
    return data


def decode_record(data: bytes) -> GroupRecord:
    """Return the record in these bytes, or raise `Garbled`."""
    try:
        record = _from_proto(GroupRecord, _Record.FromString(data))
    except (DecodeError, ConfigError) as error:
        raise Garbled(str(error)) from error
    states = {task.state for task in record.tasks}
    dismissals = {record.ending, *(task.dismissal for task in record.tasks)}
    if unknown := (states - {*TaskState}) | (dismissals - {"", *Dismissal}):
        raise Garbled(f"it has the unknown state {min(unknown)!r:.200}")
    return record
