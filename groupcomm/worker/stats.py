"""What a task has done in its group."""

from dataclasses import dataclass

from groupcomm.transport.switchboard import identity
from groupcomm.worker.caller import Caller


class _BytesByPeer(dict[str, int]):
    def __missing__(self, peer: str) -> int:
        return 0


@dataclass(frozen=True)
class Stats:
    """Bytes count values and their descriptions, by present member; one that had none reads 0."""

    bytes_sent: dict[str, int]
    bytes_received: dict[str, int]
    calls: int
    seconds_waited: float
    transports: dict[str, str]  # "shm" or "tcp", by peer
    algorithms: dict[str, str]  # the latest pick, by collective


def collect_stats(caller: Caller) -> Stats:
    membership, view = caller.membership, caller.view
    ledger, in_collectives = membership.ledger, membership.links.bytes_by_peer()
    sent, received, transports = _BytesByPeer(), _BytesByPeer(), {}
    for member in view.members:
        if member.name == ledger.task:
            continue
        transports[member.name] = "shm" if membership.switchboard.is_local(member.contact) else "tcp"
        in_letters = membership.mail.traffic(identity(view.group_id, member))
        for totals, *counts in zip((sent, received), in_collectives.get(member.name, (0, 0)), in_letters, strict=True):
            if sum(counts):
                totals[member.name] = sum(counts)
    assert ledger.welcome
    calls = ledger.returned - ledger.welcome.settled
    return Stats(sent, received, calls, membership.links.seconds_waited(), transports, dict(caller.conductor.routes.picks))
