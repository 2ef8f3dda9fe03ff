"""The C extension's interface in plain Python, for where the extension cannot be imported.

It sends the same bytes and computes the same bits, so one group can have tasks of both kinds. It
has no shared memory and no fast paths: the executor runs every call.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "description": ("describe", "read"),
    "dicts": ("have_items",),
    "engine": ("Engine", "Guard"),
    "event": ("Event",),
    "messages": ("Inbox", "Outbox"),
    "position": ("Position",),
    "progress": ("Program",),
    "tree": ("array_at", "set_hooks", "tree_map"),
}


def __getattr__(name: str) -> Any:
    """Import each part when it is first used, since the engine imports modules that import this."""
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
