"""The default process group of a newcomer that is still loading its model and its data."""

import functools
from typing import Any

import torch.distributed as dist

from _groupcomm_torch import NAME
from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.backend.work import Work


def skip_barriers(name: str) -> bool:
    """Pass over a barrier that the other tasks have long passed, and refuse any other call."""
    if name != "barrier":
        raise ConfigError(
            f"this newcomer calls {name} before its first step, where the other tasks cannot "
            "answer: let each task work the value out for itself, or read it from a file"
        )
    return True


class Placeholder(private.ProcessGroupBase):
    """Keeps a framework from making a group of its own, and keeps no member waiting."""

    def getBackendName(self) -> str:
        return NAME

    name = getBackendName

    def install(self) -> None:
        """Become the default group."""
        ranks = list(range(self.size()))
        private.list_process_group(self, "groupcomm.placeholder", NAME, dist.HashStore(), ranks)
        private.set_default_process_group(self)

    def remove(self) -> None:
        """Make way for a real group."""
        private.unlist_process_group(self)
        private.set_default_process_group(None)

    def _call(self, name: str, *_: Any, **__: Any) -> Work:
        skip_barriers(name)
        return Work([])


for _method in private.COLLECTIVE_METHODS:
    setattr(Placeholder, _method, functools.partialmethod(Placeholder._call, _method))
