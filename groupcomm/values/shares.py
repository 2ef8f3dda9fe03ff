"""Cutting a value into contiguous shares along its first axis."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from groupcomm.errors import ArgumentError
from groupcomm.values.leaves import as_array


def length(items: Any) -> int:
    """A dict is a table: its entries, of one length, are cut alike."""
    if isinstance(items, Mapping):
        lengths = {key: length(column) for key, column in items.items()}
        if len(set(lengths.values())) != 1:
            raise ArgumentError(
                f"a dict is cut entry by entry, and needs one length, not {lengths}"
            )
        return next(iter(lengths.values()))
    found = as_array(items)
    if not (found[1].ndim if found else isinstance(items, Sequence)):
        what = "an array with no axes" if found else f"a value of type {type(items).__name__}"
        raise ArgumentError(f"{what} cannot be cut into shares: pass a list, an array or a tensor")
    return len(items)


def cut(items: Any, counts: Sequence[int]) -> list[Any]:
    return [_share(items, slice(*ends)) for ends in pairwise(accumulate(counts, initial=0))]


def _share(items: Any, part: slice) -> Any:
    if isinstance(items, Mapping):
        return {key: _share(column, part) for key, column in items.items()}
    return list(items[part]) if isinstance(items, range) else items[part]
