"""Gives TRL's trainers that gather only for their metrics the stock values, with no collective.

Their gathers return the one batch's tensor. Each metric is a ratio of two gathered sums, a mean or
an extreme, so its value over all ranks follows from what each rank has gathered and reported.
"""

import contextlib
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.transformers import private

# The tested modules. A gather from any other may feed the loss, even in a subclass of theirs.
_ONLY_FOR_METRICS = {f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward")}
_TOKENS = "num_tokens"
_RATIOS = re.compile(r"entropy|mean_token_accuracy|logits/.*")  # of two gathered numbers
_MEANS = re.compile(r"accuracy|aux_loss|margin|mean_reward|(logps|rewards)/.*")
_ROUNDING = 0.02  # of bfloat16


class BatchMetrics(NamedTuple):
    """What one batch has gathered and reported."""

    terms: list[float]  # the sum of each gathered tensor
    values: dict[str, list[float]]
    tokens: list[int]  # that it has added to the total, if the trainer keeps one


class TrlMetrics:
    """Works on the "train" or the "eval" part of a trainer's metrics, if it has such."""

    def __init__(self, trainer: Any, mode: str) -> None:
        self._trainer, self._mode, self._tables = trainer, mode, private.metrics_of(trainer)

    @contextlib.contextmanager
    def recording(self) -> Iterator[BatchMetrics]:
        """Surround one batch, whose metrics count only once they are given to `add`."""
        record, trainer, accelerator = (
            BatchMetrics([], {}, []),
            self._trainer,
            self._trainer.accelerator,
        )
        if self._tables is None:
            yield record
            return
        sums: list[torch.Tensor] = []

        def gather(usual: Callable[..., Any], tensor: Any, *rest: Any, **keywords: Any) -> Any:
            if sys._getframe(1).f_globals.get("__name__") not in _ONLY_FOR_METRICS:
                return usual(tensor, *rest, **keywords)
            sums.append(tensor.detach().sum(dtype=torch.float64))
            return tensor

        names = "gather", "gather_for_metrics"
        gathers = {name: functools.partial(gather, getattr(accelerator, name)) for name in names}
        kept, self._tables[self._mode] = self._tables[self._mode], defaultdict(list)
        try:
            with shadowed(accelerator, **gathers), private.counting_tokens(trainer) as tokens:
                yield record
            reported = self._tables[self._mode].items()
            record.values.update({name: [*map(float, each)] for name, each in reported if each})
            record.tokens.extend(tokens)
            record.terms.extend(total.item() for total in sums)
        finally:
            self._tables[self._mode] = kept

    def add(self, groups: Iterable[Sequence[Any]]) -> None:
        """Count batches, in the groups that the stock class's ranks would compute at once."""
        for group in groups if self._tables is not None else ():
            assert self._tables is not None
            batches, table = [BatchMetrics(*each) for each in group], self._tables[self._mode]
            first, terms = batches[0], [each.terms for each in batches]
            for name, own in first.values.items():
                values = [each.values[name][-1] for each in batches if name in each.values]
                if name == _TOKENS and first.tokens == own:
                    counted = batches if first.terms else [first]  # or its gather was a real one
                    count = sum(sum(each.tokens) for each in counted)
                    table[name] = [private.add_tokens(self._trainer, count)]
                elif name == _TOKENS:
                    table[name] = own
                elif first.terms and name in ("min_reward", "max_reward"):
                    table[name].append((min if name == "min_reward" else max)(values))
                elif first.terms and _RATIOS.fullmatch(name):
                    table[name].append(_combine(values, terms))
                elif first.terms and _MEANS.fullmatch(name):
                    table[name].append(sum(values) / len(values))
                else:  # the stock class logs rank 0's
                    table[name] += own


def _combine(values: list[float], terms: list[list[float]]) -> float:
    """Find the two terms whose ratio is the value on every rank, and divide their totals."""
    if len(set(values)) == 1:
        return values[0]
    if len(values) == len(terms) and len({*map(len, terms)}) == 1 and terms[0]:
        table, own = np.array(terms), np.array(values)[:, None, None]
        with np.errstate(all="ignore"):
            ratios = np.where(table[:, None] == 0, 0, table[:, :, None] / table[:, None])
            errors = np.nan_to_num(np.abs(ratios - own).max(0) / np.abs(own).max(), nan=np.inf)
        errors += (table == 0).any(0) * _ROUNDING / 2  # dividing by 0 would explain any 0
        above, below = np.unravel_index(errors.argmin(), errors.shape)
        if errors[above, below] < _ROUNDING:
            return float(table[:, above].sum() / table[:, below].sum())
    return sum(values) / len(values)
