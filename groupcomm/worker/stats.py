"""What a task has done in its group."""

from dataclasses import dataclass

from groupcomm.transport.switchboard import identity
from groupcomm.worker.caller import Caller


class _BytesByPeer(dict[str, int]):
    def __missing__(self, peer: str) -> int:
        return 0


@dataclass(frozen=True)
class Stats:
    """Bytes count values and their descriptions, by peer. A peer that had none reads as 0."""

    bytes_sent: dict[str, int]
    bytes_received: dict[str, int]
    calls: int
    seconds_waited: float
    transports: dict[str, str]  # "shm" or "tcp", by peer
    algorithms: dict[str, str]  # the latest pick, by collective


def collect_stats(caller: Caller) -> Stats:
    membership, view = caller.membership, caller.view
    ledger, links = membership.ledger, membership.links
    traffic = list(links.bytes_by_peer().items())
    for member in {*view.members, *membership.departed.copy()}:
        traffic.append((member.name, membership.mail.traffic(identity(view.group_id, member))))
    sent, received = _BytesByPeer(), _BytesByPeer()
    for name, counts in traffic:
        for totals, count in zip((sent, received), counts, strict=True):
            if count and name != ledger.task:
                totals[name] += count
    transports = {
        member.name: "shm" if membership.switchboard.is_local(member.contact) else "tcp"
        for member in view.members
        if member.name != ledger.task
    }
    assert ledger.welcome
    calls = ledger.returned - ledger.welcome.settled
    picks = dict(caller.conductor.routes.picks)
    return Stats(sent, received, calls, links.seconds_waited(), transports, picks)
