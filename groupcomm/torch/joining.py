"""Turns torch's request for a process group into a place in a group."""

import hashlib
import os
import socket
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore

from groupcomm.core.names import listing, natural_key
from groupcomm.engine.conductor import Policy
from groupcomm.errors import AuthenticationError, ConfigError, MembershipChanged
from groupcomm.launch.sidecar import Sidecar
from groupcomm.torch import ddp
from groupcomm.torch.process_group import ProcessGroup, backend_of
from groupcomm.transport.addresses import Address
from groupcomm.transport.keys import new_secret, read_secret
from groupcomm.worker.caller import Caller
from groupcomm.worker.membership import Membership
from groupcomm.worker.settings import read_settings

_worlds = count()
_subgroups: Counter[str] = Counter()


def create_process_group(options: Any) -> ProcessGroup:
    ddp.install()
    policy = Policy(options.timeout.total_seconds())
    if not options.global_ranks_in_group:
        return _join_world(options, policy)
    if not isinstance(dist.group.WORLD, ProcessGroup):
        raise ConfigError('a "groupcomm" subgroup needs init_process_group("groupcomm")')
    return _join_subgroup(backend_of(), options.global_ranks_in_group, policy)


def rendezvous_alone(url: str) -> Iterator[tuple[Any, int, int]] | None:
    """A store for this process alone. None for another backend, which would wait on it forever."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    if not frame or frame.f_locals.get("backend") != "groupcomm":
        return None
    given = dict(parse_qsl(urlsplit(url).query))
    size = given.get("world_size") or os.environ.get("WORLD_SIZE", "1")
    rank = given.get("rank") or os.environ.get("RANK", "-1")
    return iter([(HashStore(), int(rank), int(size))])


def _join_world(options: Any, policy: Policy) -> ProcessGroup:
    rank, size = options.group_rank, options.group_size
    driver, secret, sidecar = os.environ.get("GROUPCOMM_DRIVER"), read_secret(), None
    if not driver:
        driver, secret, sidecar = _share_a_driver(options.store, rank, size, secret)
    try:
        # An earlier world of this process may still have members, and would take it for a newcomer.
        earlier = next(_worlds) if os.environ.get("GROUPCOMM_DRIVER") else 0
        settings = read_settings(
            driver,
            f"default.{earlier}" if earlier else "default",
            os.environ.get("GROUPCOMM_TASK") or (f"w{rank}" if rank >= 0 else None),
            None if os.environ.get("GROUPCOMM_MIN_TASKS") else size,
            policy,
            secret,
        )
        return ProcessGroup(Caller(Membership(settings)), None)
    finally:
        if sidecar:
            sidecar.release()


def _share_a_driver(
    store: Any, rank: int, size: int, secret: str | None
) -> tuple[str, str, Sidecar | None]:
    """With no secret set, one is made, and passed through torch's store."""
    # torchrun keeps its store across restarts, and a program may make one world after another.
    attempt = f"groupcomm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    turn = f"{attempt}/{store.add(f'{attempt}/turns/{rank}', 1)}"
    store.set(f"{turn}/{rank}", _network())
    if rank:
        address, _, made = store.get(f"{turn}/driver").decode().partition(" ")
        if not (made or secret):
            raise AuthenticationError("rank 0 has a secret, and this rank has no GROUPCOMM_SECRET")
        return address, secret or made, None
    one_host = all(store.get(f"{turn}/{other}").decode() == _network() for other in range(size))
    host = "127.0.0.1" if one_host else _host_of(store)
    made = "" if secret else new_secret()
    sidecar = Sidecar(host if one_host else "[::]" if ":" in host else "*", secret or made)
    address = str(Address(host, sidecar.port))
    store.set(f"{turn}/driver", f"{address} {made}")
    return address, secret or made, sidecar


def _network() -> str:
    """The same for processes that share a loopback interface."""
    namespace = "/proc/self/ns/net"
    return f"{socket.gethostname()} {os.path.exists(namespace) and os.readlink(namespace)}"


def _host_of(store: Any) -> str:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return str(getattr(store, "host", None) or socket.gethostname())


def _join_subgroup(world: ProcessGroup, ranks: list[int], policy: Policy) -> ProcessGroup:
    view, task = world.caller.view, world.group.task
    names = [view.names[rank] for rank in ranks]
    # First ranks follow the names, so an order of torch's own must be spelt out in them.
    in_order = names == sorted(names, key=natural_key)
    aliases = {name: name if in_order else f"{i}.{name}" for i, name in enumerate(names)}
    key = hashlib.blake2b(repr((view.group_id, view.version, names)).encode(), digest_size=6)
    _subgroups[key.hexdigest()] += 1
    name = f"torch.{key.hexdigest()}.{_subgroups[key.hexdigest()]}"
    above = world.caller.membership.settings

    def check_nobody_is_lost() -> None:
        staying = world.caller.membership.ledger.newest.ranks
        if lost := tuple(name for name in names if name not in staying):
            raise MembershipChanged(f"new_group cannot wait for {listing(lost)}: lost", lost)

    settings = read_settings(above.driver, name, aliases[task], len(names), policy, above.secret)
    caller = Caller(Membership(settings, check_nobody_is_lost))
    return ProcessGroup(caller, {alias: name for name, alias in aliases.items()})
