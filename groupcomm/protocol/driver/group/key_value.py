"""A group's key-value store, with which torch sets up process groups of other backends."""

from groupcomm.config.limits import MAX_STORE_BYTES
from groupcomm.config.units import show_bytes
from groupcomm.errors import ConfigError
from groupcomm.protocol.messages import StoreRequest

_ENTRY_BYTES = 128  # what an entry costs beyond its key and value


class KeyValueStore:
    """The operations of `torch.distributed.Store`, on a dict whose size is bounded."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._bytes = 0

    def put_back(self, key: str, value: bytes | None) -> None:
        """Restore a key, whatever the limit: a later entry may be about to delete another."""
        self._bytes += _cost(key, value) - _cost(key, self._values.pop(key, None))
        if value is not None:
            self._values[key] = value

    def apply(self, request: StoreRequest) -> bytes | int | None:
        """Carry out the request. Returns the key's value, or a number, or None for no value."""
        key, value = request.key, request.value
        old = self._values.get(key)
        match request.operation:
            case "get":
                return old
            case "check":
                return old is not None
            case "count":
                return len(self._values)
            case "delete":
                self._bytes -= _cost(key, self._values.pop(key, None))
                return old is not None
            case "set":
                self._put(key, value)
                return None
            case "append":
                self._put(key, (old or b"") + value)
                return None
            case "add":
                try:
                    total = int(old or 0) + int(value)
                    self._put(key, b"%d" % total)
                except ValueError:
                    raise ConfigError(f"the store's key {key!r:.200} holds no number") from None
                return total
            case "compare_set":
                if (old or b"") == request.expected:
                    self._put(key, value)
                return self._values.get(key, request.expected)
        raise ConfigError(f"the store has no operation {request.operation!r:.200}")

    def _put(self, key: str, value: bytes) -> None:
        total = self._bytes + _cost(key, value) - _cost(key, self._values.get(key))
        if total > MAX_STORE_BYTES:
            raise ConfigError(f"a group's store can hold at most {show_bytes(MAX_STORE_BYTES)}")
        self._values[key], self._bytes = value, total


def _cost(key: str, value: bytes | None) -> int:
    return 0 if value is None else _ENTRY_BYTES + len(key) + len(value)
