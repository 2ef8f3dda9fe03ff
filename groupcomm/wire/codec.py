"""Turns the core's dataclasses into protobuf and back. Their fields have the same names."""

import dataclasses
import math
import typing
from functools import cache
from typing import Any, NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from groupcomm.core import messages
from groupcomm.core.actions import GroupRecord
from groupcomm.errors import ConfigError
from groupcomm.wire import control_pb2

T = TypeVar("T")

_BODIES = {
    kind.__name__.lower(): kind for kind in typing.get_args(messages.ToDriver | messages.ToTask)
}


class Garbled(ValueError):
    """The bytes are not a message of this protocol."""


class _Field(NamedTuple):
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
    body: dict[str, Any] = {type(message).__name__.lower(): _to_fields(message)}
    return control_pb2.Envelope(**body).SerializeToString()


def decode(data: bytes) -> Any:
    try:
        envelope = control_pb2.Envelope.FromString(data)
        body = envelope.WhichOneof("body")
        if body is None:
            raise Garbled("a message of no known kind")
        return _from_proto(_BODIES[body], getattr(envelope, body))
    except (DecodeError, ConfigError) as error:
        raise Garbled(f"bytes that are no message ({error})") from error


def encode_record(record: GroupRecord) -> bytes:
    return control_pb2.GroupRecord(**_to_fields(record)).SerializeToString()


def decode_record(data: bytes) -> GroupRecord:
    try:
        return _from_proto(GroupRecord, control_pb2.GroupRecord.FromString(data))
    except (DecodeError, ConfigError) as error:
        raise Garbled(str(error)) from error
