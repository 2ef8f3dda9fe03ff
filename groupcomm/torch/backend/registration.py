"""Hooks the backend into torch, the first time that a program names it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from _groupcomm_torch import NAME
from groupcomm.errors import ConfigError
from groupcomm.runtime.schedulers import read_placement
from groupcomm.torch import private
from groupcomm.torch.backend import ddp, helpers, joining, loaders
from groupcomm.torch.backend.process_group import ProcessGroup


def init_process_group(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call torch's `init_process_group`, with the driver as the meeting point where there is one.

    torch's own store waits for every first rank and dies with rank 0, so it can serve neither a
    newcomer nor the survivors of a loss.
    """
    call = inspect.signature(usual).bind(*arguments, **keywords)
    given = call.arguments
    dist.BackendConfig(given["backend"].lower())  # refuse a mixture before anybody is waited for
    url = (given.get("init_method") or "env://") if given.get("store") is None else ""
    if joining.find_driver(url, given.get("world_size", -1)):
        given["init_method"] = f"{NAME}://?{urlsplit(url).query}"
    elif url == "env://" and (placement := read_placement()).tasks:
        # torch reads only RANK and WORLD_SIZE, which srun and mpirun do not set.
        given.setdefault("rank", -1 if placement.number is None else placement.number)
        given.setdefault("world_size", placement.tasks)
    return usual(*call.args, **call.kwargs)


def prepare(backend: object, by_device: Mapping[str, str]) -> None:
    """Check a backend string that names groupcomm, before torch makes a group of it."""
    if others := sorted(set(by_device.values()) - {NAME}):
        raise ConfigError(
            f"the backend {str(backend)!r} cannot be made, as torch cannot combine {NAME} with "
            f'{others[0]} in one process group: use "{NAME}", and for the other devices '
            f'dist.new_group(backend="{others[0]}")'
        )
    _install()


@functools.cache
def _install() -> None:
    private.register_backend(NAME, joining.create_process_group)
    dist.register_rendezvous_handler(NAME, joining.rendezvous)  # type: ignore[no-untyped-call]
    private.on_mesh_group(_notice_mesh_group)
    ddp.install()
    helpers.install()
    loaders.install()


def _notice_mesh_group(group: dist.ProcessGroup) -> None:
    if isinstance(group, ProcessGroup):
        group.hold_shards()
