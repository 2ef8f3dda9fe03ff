"""Takes an object's methods over for a while, ahead of whatever its subclasses override."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def shadowed(owner: object, **attributes: Any) -> Iterator[None]:
    """Give the object these attributes of its own, for the length of the block."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
