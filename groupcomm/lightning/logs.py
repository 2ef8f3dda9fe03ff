"""Makes what `self.log` gets in a batch count once, and alike on all tasks.

Each task logs its own values for the time being. When the batches are agreed, it takes those back
and logs everybody's. So no call of `self.log` is a collective, which unequal shares would upset.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupcomm.lightning import private
from groupcomm.torch.frameworks.shadowing import shadowed


class Entry(NamedTuple):
    """One call of `self.log`. Its value is None for one of the module's torchmetrics."""

    hook: str
    name: str
    value: Tensor | None
    is_synced: bool
    options: dict[str, Any]


class SharedLogs:
    """Works on one loop's collection of results."""

    def __init__(self, module: Any, results: Any) -> None:
        self._module, self._results, self._log = module, results, results.log
        self._before: dict[str, Any] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Entry]]:
        """Note what the block logs."""
        entries: list[Entry] = []

        def log(hook: str, name: str, value: Any, **options: Any) -> None:
            is_synced, fold = options["sync_dist"], options["reduce_fx"]
            own = {key: each for key, each in options.items() if not key.startswith("sync_dist")}
            own["reduce_fx"] = getattr(fold, "__name__", fold)
            if isinstance(value, Tensor):
                key = private.key_of(self._results, hook, name, own["add_dataloader_idx"])
                self._before.setdefault(key, private.sums_of(self._results, key))
            tensor = value.detach() if isinstance(value, Tensor) else None
            self._apply(entry := Entry(hook, name, tensor, is_synced, own))
            own["batch_size"] = own["batch_size"] or self._results.batch_size or 1
            entries.append(entry)

        with shadowed(self._results, log=log):
            yield entries

    def _apply(self, entry: Entry) -> None:
        hook, name, value, _, options = entry
        logged = (
            self._module.get_submodule(options["metric_attribute"])
            if value is None
            else value.to(self._module.device)
        )
        self._log(hook, name, logged, sync_dist=True, **options)  # with no function to sync by

    def replace(self, entries: Iterable[Any]) -> None:
        """Take back what this task has logged since the last time, and log these."""
        for key, sums in self._before.items():
            private.set_sums(self._results, key, sums)
        self._before = {}
        for entry in entries:
            self._apply(Entry(*entry))


def sendable(entries: list[Entry]) -> list[Entry]:
    """Return the entries with their values on the host."""
    return [e if e.value is None else e._replace(value=e.value.cpu()) for e in entries]


def over_ranks(ranks: Iterable[list[Any]]) -> list[Entry]:
    """Return what DDP's rank 0 would log, given each rank's entries of one batch."""
    alike: dict[tuple[str, str, int], list[Entry]] = defaultdict(list)
    for entries in ranks:
        counts: Counter[tuple[str, str]] = Counter()
        for entry in map(Entry._make, entries):
            counts[entry[:2]] += 1
            alike[entry.hook, entry.name, counts[entry[:2]]].append(entry)
    return [_fold(entries) for entries in alike.values()]


def _fold(entries: list[Entry]) -> Entry:
    first, values = entries[0], [entry.value for entry in entries if entry.value is not None]
    if not (first.is_synced and values):
        return first
    fold = getattr(torch, first.options["reduce_fx"].lower().replace("avg", "mean"))
    return first._replace(value=fold(torch.stack(values)))
