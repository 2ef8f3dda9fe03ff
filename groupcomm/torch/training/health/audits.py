"""Chooses the micro-batches that a second task computes too, and judges the results. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from groupcomm.torch.training.layout import Host

_MOST_HEARD = 5  # tasks, on one batch. If so many cannot settle it, more are unlikely to.


class BatchDigest(NamedTuple):
    """The digest of the gradient that one task has got for one micro-batch."""

    batch: int
    task: str
    digest: int


def list_places(tasks: Sequence[str], hosts: Mapping[str, Host]) -> dict[str, object]:
    """Return what each task may share a fault with: its machine, its host, or only itself."""
    for places in [hosts[task][0] for task in tasks], [hosts[task] for task in tasks]:
        if len(set(places)) > 1:
            return dict(zip(tasks, places, strict=True))
    return {task: task for task in tasks}


def choose_auditor(owner: str, places: Mapping[str, object], turn: int) -> str:
    """Return a task in another place. All such get a `turn` alike."""
    tasks = list(places)
    start = tasks.index(owner)
    others = [task for task in tasks[start:] + tasks[:start] if places[task] != places[owner]]
    return others[turn % len(others)]


def choose_arbiter(dispute: Sequence[BatchDigest], places: Mapping[str, object]) -> str:
    """Return a task that has yet to compute the batch, in the place that has been heard least."""
    heard = {claim.task for claim in dispute}
    counts = Counter(places.get(task) for task in heard)
    unheard = [task for task in places if task not in heard] if len(heard) < _MOST_HEARD else []
    return min(unheard, key=lambda task: counts[places[task]], default="")


def find_dispute(claims: Sequence[BatchDigest]) -> tuple[BatchDigest, ...]:
    """Return the claims for the first batch that has different ones, each once."""
    first: dict[int, int] = {}
    disputed = {c.batch for c in claims if first.setdefault(c.batch, c.digest) != c.digest}
    batch = next((each for each in first if each in disputed), None)
    return tuple(dict.fromkeys(claim for claim in claims if claim.batch == batch))


def find_faulty(dispute: Sequence[BatchDigest], places: Mapping[str, object]) -> tuple[str, ...]:
    """Return the tasks that differ from two or more others, which must be in different places.

    Neighbours may be wrong alike, so they decide only once the others' places are fully heard.
    """
    heard = places.keys() & {claim.task for claim in dispute}  # and still there
    unheard = {places[task] for task in places.keys() - heard}
    for voters in places, {task: task for task in places}:
        votes = Counter(digest for digest, _ in {(c.digest, voters.get(c.task)) for c in dispute})
        (right, most), (_, next_most) = votes.most_common(2)
        faulty = {claim.task for claim in dispute if claim.digest != right}
        sound = {voters[task] for task in heard - faulty}
        is_fair = voters is places or unheard.isdisjoint(map(places.get, faulty))
        if most > next_most and len(sound) > 1 and is_fair:
            return tuple(sorted(faulty))
    return ()
