"""Deals each example of an epoch to exactly one task whose work counts.

Every task keeps the same books, so no message is needed: a batch is dealt to each member, and goes
back on the pile if its member was not among those whose gradients were averaged.
"""

from collections.abc import Collection, Iterator, Sequence, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch.distributed as dist

from groupcomm.algorithms.schedule import even_counts
from groupcomm.config.names import check_count
from groupcomm.errors import ConfigError
from groupcomm.runtime.schedulers import read_placement
from groupcomm.values.leaves import Array


class ElasticSampler:
    """Shares a dataset among members that come and go, in place of a `DistributedSampler`.

    Give it to a DataLoader as its `batch_sampler`, and loop over `Elastic.batches`. `batch_size`
    is for each task.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._length = check_count("the dataset's length", len(dataset))
        self._batch_size = check_count("batch_size", batch_size)
        self._shuffle, self._seed, self._drop_last = shuffle, seed, drop_last
        self._dealt: dict[str, list[int]] = {}  # and not yet averaged, perhaps since the last epoch
        self.indices: list[int] = []  # of this task's current batch; none for a stand-in
        self._seat: tuple[int, int] | None = None
        self._begin(0)

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        shuffler = np.random.default_rng([self._seed, epoch])
        self._order = (
            shuffler.permutation(self._length) if self._shuffle else np.arange(self._length)
        )
        self._taken = 0
        self._returned: list[int] = []

    def _hands(self, size: int) -> Iterator[list[list[int]]]:
        """Each coming step's batches, by rank. A short last step is spread evenly."""
        returned, taken, wanted = list(self._returned), self._taken, size * self._batch_size
        order: Array = self._order
        while len(returned) + self._length - taken >= (wanted if self._drop_last else 1):
            step, returned = returned[:wanted], returned[wanted:]
            fresh = order[taken : taken + wanted - len(step)].tolist()
            taken += len(fresh)
            step += fresh
            ends = np.cumsum([0, *even_counts(len(step), size)]).tolist()
            yield [step[ends[rank] : ends[rank + 1]] for rank in range(size)]

    def __iter__(self) -> Iterator[list[int]]:
        """Yield this task's batches for as long as the members stay. A loader may read ahead."""
        if self._seat is None:
            raise ConfigError(
                "iterate over an ElasticSampler's loader with Elastic.batches(loader)"
            )
        rank, size = self._seat
        # A task with no example must still take part, so it gets a stand-in that has no weight.
        return (hands[rank] or hands[0] for hands in self._hands(size))

    def __len__(self) -> int:
        """Return the steps of a whole epoch, with as many tasks as there are now."""
        size = dist.get_world_size() if dist.is_initialized() else read_placement().tasks or 1
        steps, rest = divmod(self._length, size * self._batch_size)
        return steps + bool(rest and not self._drop_last)

    def _has_more(self, size: int) -> bool:
        remaining = len(self._returned) + self._length - self._taken
        return remaining >= (size * self._batch_size if self._drop_last else 1)

    def _deal(self, members: Sequence[str], task: str) -> dict[str, int]:
        """Gives the number of examples that each member has in this step."""
        hands = dict(zip(members, next(self._hands(len(members))), strict=True))
        count = sum(map(len, hands.values()))
        self._taken += max(0, count - len(self._returned))
        del self._returned[:count]
        for name, hand in hands.items():
            self._dealt.setdefault(name, []).extend(hand)
        self.indices = hands[task]
        return {name: len(hand) for name, hand in hands.items()}

    def _settle(self, contributors: Collection[str]) -> bool:
        """True if examples went back on the pile."""
        lost = [i for name, hand in self._dealt.items() if name not in contributors for i in hand]
        self._returned += lost
        self._dealt = {}
        return bool(lost)

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the epoch. Examples that are not yet averaged count as unread."""
        return {
            "length": self._length,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "epoch": self.epoch,
            "taken": self._taken,
            "returned": [*self._returned, *chain(*self._dealt.values())],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the place that `state_dict` returned."""
        if state["length"] != self._length:
            raise ConfigError(
                f"the dataset has {self._length} examples here, but {state['length']} in the state"
            )
        self._batch_size, self._shuffle = state["batch_size"], state["shuffle"]
        self._seed = state["seed"]
        self._begin(state["epoch"])
        self._taken, self._returned, self._dealt = state["taken"], list(state["returned"]), {}
