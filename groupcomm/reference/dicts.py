"""Tells whether many dicts are as they were."""

from typing import Any


def have_items(
    dicts: tuple[Any, ...], items: tuple[tuple[Any, ...], ...], ignored: str | None
) -> bool:
    """Return whether each dict has the very keys and values that alternate in its tuple.

    The value of the key `ignored` may differ. What is no dict always counts as changed.
    """
    return all(
        isinstance(each, dict)
        and 2 * len(each) == len(own)
        and all(
            key is old_key and (value is old_value or (isinstance(key, str) and key == ignored))
            for (key, value), old_key, old_value in zip(
                dict.items(each), own[::2], own[1::2], strict=False
            )
        )
        for each, own in zip(dicts, items, strict=True)
    )
