"""Starts the drivers of a torch job that names none, and makes them known through torch's store."""

import os
import socket
from typing import Any

import torch.distributed as dist

from groupcomm.errors import AuthenticationError, ConfigError
from groupcomm.launch.sidecar import HOSTS_FOR_STANDBYS, Sidecar
from groupcomm.runtime.settings import STANDBYS, read_switch
from groupcomm.transport.addresses import Address, own_hosts
from groupcomm.transport.keys import new_secret, read_secret


def start_drivers(store: Any, rank: int, size: int) -> tuple[str, str | None, Sidecar | None]:
    """Return the drivers' addresses, the secret, and the driver that this rank has started.

    Rank 0 starts one, and with standbys so do the first ranks of two more hosts. With no secret
    set, rank 0 makes one, and encrypts it for a fresh public key of each other rank.
    """
    secret, sidecar = read_secret(), None
    # torchrun keeps its store across restarts, and a program may make one world after another.
    attempt = f"groupcomm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    turn = f"{attempt}/{store.add(f'{attempt}/turns/{rank}', 1)}"
    store.set(f"{turn}/{rank}", network_name())
    if not rank:
        firsts = {store.get(f"{turn}/{other}"): other for other in reversed(range(size))}
        wanted = HOSTS_FOR_STANDBYS if read_switch(STANDBYS) else 1
        ranks = ",".join(map(str, sorted(firsts.values())[:wanted]))
        store.set(f"{turn}/plan", f"{ranks} {wanted} {len(firsts)} {'' if secret else 'made'}")
    ranks, needed, hosts, made = store.get(f"{turn}/plan").decode().split(" ")
    if int(hosts) < int(needed):
        raise ConfigError(f"{STANDBYS} needs tasks on {needed} hosts, and these are on {hosts}")
    if not (made or secret):
        raise AuthenticationError("rank 0 has a secret, and this rank has no GROUPCOMM_SECRET")
    if made:
        made = _fetch_secret(store, turn, rank) if rank else _deal_secret(store, turn, size)
    if str(rank) in ranks.split(","):
        host = "127.0.0.1" if hosts == "1" else _own_host(store, rank)
        sidecar = Sidecar(host if hosts == "1" else "[::]" if ":" in host else "*", secret or made)
        store.set(f"{turn}/driver/{rank}", str(Address(host, sidecar.port)))
    drivers = (store.get(f"{turn}/driver/{each}").decode() for each in ranks.split(","))
    return ",".join(drivers), secret or made, sidecar


def _deal_secret(store: Any, turn: str, size: int) -> str:
    from cryptography.hazmat.primitives.serialization import load_der_public_key

    secret = new_secret()
    for rank in range(1, size):
        key: Any = load_der_public_key(store.get(f"{turn}/key/{rank}"))
        store.set(f"{turn}/secret/{rank}", key.encrypt(secret.encode(), _oaep()))
    return secret


def _fetch_secret(store: Any, turn: str, rank: int) -> str:
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    public = key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    store.set(f"{turn}/key/{rank}", public)
    return key.decrypt(store.get(f"{turn}/secret/{rank}"), _oaep()).decode()


def _oaep() -> Any:
    """`cryptography` is imported late, as most jobs never come here."""
    from cryptography.hazmat.primitives.asymmetric.padding import MGF1, OAEP
    from cryptography.hazmat.primitives.hashes import SHA256

    return OAEP(MGF1(SHA256()), SHA256(), label=None)


def _own_host(store: Any, rank: int) -> str:
    """Return the name under which the other hosts can reach this one."""
    master = Address(getattr(innermost(store), "host", ""), 1)
    if not (master.host and rank):
        return master.host or socket.gethostname()
    return own_hosts(master, master.resolve(), guarded=True)[1] or master.host


def network_name() -> str:
    """The same for processes that share a loopback interface."""
    namespace = "/proc/self/ns/net"
    return f"{socket.gethostname()} {os.path.exists(namespace) and os.readlink(namespace)}"


def innermost(store: Any) -> Any:
    """Return the store under all of its prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
