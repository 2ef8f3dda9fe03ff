"""Notices a change to any of many dicts, such as those of a model's modules."""

import itertools
from collections.abc import Iterable
from typing import Any

from groupcomm.integration import have_items


class DictWatch:
    """Remembers what the dicts hold now, but for the values of the key `ignored`."""

    def __init__(self, dicts: Iterable[Any], ignored: str | None = None) -> None:
        self._dicts, self._ignored = tuple(dicts), ignored
        pairs = (dict.items(each) if isinstance(each, dict) else () for each in self._dicts)
        self._items = tuple(tuple(itertools.chain.from_iterable(each)) for each in pairs)

    def is_unchanged(self) -> bool:
        """Return whether all have the very same keys and values. One that is no dict never does."""
        return have_items(self._dicts, self._items, self._ignored)
