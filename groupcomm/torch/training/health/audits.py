"""Chooses the micro-batches that a second task computes too, and judges the results. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from groupcomm.torch.training.layout import Host

MOST_WITNESSES = 5  # of one batch. If no two of so many agree, the program is at fault.


class Claim(NamedTuple):
    """The digest of the gradient that one task has got for one micro-batch."""

    batch: int
    task: str
    digest: int


def choose_auditor(owner: str, tasks: Sequence[str], hosts: Mapping[str, Host], turn: int) -> str:
    """Return a task on another machine, or else on another host. All get a `turn` alike."""
    place = tasks.index(owner)
    others = [*tasks[place + 1 :], *tasks[:place]]
    on_machines = [task for task in others if hosts[task][0] != hosts[owner][0]]
    chosen = on_machines or [task for task in others if hosts[task] != hosts[owner]] or others
    return chosen[turn % len(chosen)]


def find_dispute(claims: Sequence[Claim]) -> tuple[Claim, ...]:
    """Return the claims for the first batch that has different ones, each once."""
    first: dict[int, int] = {}
    disputed = {c.batch for c in claims if first.setdefault(c.batch, c.digest) != c.digest}
    batch = next((each for each in first if each in disputed), None)
    return tuple(dict.fromkeys(claim for claim in claims if claim.batch == batch))


def find_faulty(dispute: Sequence[Claim]) -> tuple[str, ...]:
    """Return the tasks that differ from two or more others, if three tasks have had a say."""
    (right, votes), (_, next_votes) = Counter(claim.digest for claim in dispute).most_common(2)
    faulty = {claim.task for claim in dispute if claim.digest != right}
    is_settled = votes > next_votes and len({claim.task for claim in dispute} - faulty) > 1
    return tuple(sorted(faulty)) if is_settled else ()
