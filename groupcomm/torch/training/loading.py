"""Loads a `Training`'s batches for one task, and reads ahead for as long as the dealing stays."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from groupcomm.errors import ArgumentError
from groupcomm.log import warn_once
from groupcomm.torch.training import batches
from groupcomm.torch.training.batches import Turn
from groupcomm.torch.training.dealing import Dealing
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.streams import StreamBatches

_FUNCTION, _STREAM = 0, -1  # in place of the number of examples


def count_examples(dataset: Any) -> int:
    """Return the dataset's length, or the number that stands for its kind."""
    if isinstance(dataset, IterableDataset):
        return _STREAM
    is_function = callable(dataset) and not hasattr(dataset, "__getitem__")
    return _FUNCTION if is_function else batches.length_of(dataset)


class Loader:
    """`until` is the step at which it stops reading ahead."""

    def __init__(self, run: Run, dataset: Any, options: dict[str, Any]) -> None:
        settings, collate_fn = run.settings, options.get("collate_fn")
        sizes = settings.global_batch, settings.micro_batch
        self._run, self._source, self._options, self.until = run, dataset, options, 0
        self._is_unchecked = settings.examples == _FUNCTION and settings.repeatable
        self._is_unchecked |= settings.examples != _STREAM and settings.exact
        if settings.examples == _FUNCTION and collate_fn:
            raise ArgumentError("a function as the dataset returns whole batches: drop collate_fn")
        if settings.examples == _STREAM:
            self._source = run.stream = StreamBatches(
                dataset, sizes, settings.seed, collate_fn, settings.repeatable
            )
            self._options = {"pin_memory": options.get("pin_memory", False)}
        elif settings.examples != _FUNCTION:
            seed = settings.seed if settings.shuffle else None
            self._source = batches.Epochs(dataset, *sizes, seed, collate_fn)
        if settings.examples != _FUNCTION:
            run.list_examples = self._source.indices
        self.stop()

    def stop(self) -> None:
        """End any workers."""
        self._loaded: Iterator[Any] | None = None
        self._expected: Iterator[Turn] = iter(())
        self._turns: Iterator[Turn] = iter(())
        self._generation = -1

    def count_batches(self, step: int) -> int:
        """Return how many batches the next step has, which are fewer at the end of a stream."""
        run, progress = self._run, self._run.progress
        if run.settings.examples != _FUNCTION:
            self._source.offset = progress.data_offset
        if not run.stream:
            return run.settings.batches
        oldest = min(step, progress.snapshot_step) if progress.is_sharded else step
        run.stream.forget_before(run.stream.position_of(oldest))
        run.watchdog.begin_step()
        try:
            count = run.stream.count(step)
        finally:
            run.watchdog.end_step()
        if not count and run.is_main:
            warn_once(f"the stream has ended, so the run ends after {step} steps")
        return count

    def may_go_on(self, step: int) -> bool:
        """Return False if a stream ends before this step, and a snapshot depends on that."""
        run = self._run
        return not (run.stream and run.settings.may_replay and not run.stream.count(step))

    def begin_step(self, numbers: Sequence[int], dealing: Dealing) -> list[Turn]:
        """Return this task's turns, whose batches `take` gives."""
        run, step = self._run, self._run.progress.step
        turns = self._share(step, numbers, dealing)
        is_planned = self._generation == run.active().number
        if not (is_planned and list(itertools.islice(self._expected, len(turns))) == turns):
            usual, whole = run.deal(as_usual=True), range(run.settings.batches)
            reads_ahead = not run.stream and self._share(step, whole, usual)
            steps = range(step + 1, self.until if reads_ahead else 0)
            later = (self._share(each, whole, usual) for each in steps)
            self._expected, coming = itertools.tee(itertools.chain.from_iterable(later))
            self._turns, self._loaded = itertools.chain(turns, coming), None
            self._generation = run.active().number
        return turns

    def _share(self, step: int, numbers: Sequence[int], dealing: Dealing) -> list[Turn]:
        task, is_padded = self._run.group.task, self._run.progress.is_sharded
        audits = self._run.plan_audits(step, numbers, dealing)
        return batches.share(step, numbers, dealing, task, audits, padded=is_padded)

    def take(self) -> Any:
        """Return the next turn's batch."""
        if self._loaded is None and self._is_unchecked:
            self._is_unchecked, workers = False, self._options.get("num_workers", 0)
            self._loaded = batches.load_twice_at_first(self._start, self._turns, workers)
        elif self._loaded is None:
            self._loaded = self._start(self._turns)
        return next(self._loaded)

    def load_again(self, turn: Turn) -> Iterator[Any]:
        """Return a turn's batch several times. Only a dataset that is indexed may give others."""
        times = batches.RELOADS + self._options.get("num_workers", 0)
        return self._start([turn] * times) if self._run.settings.examples > 0 else iter(())

    def _start(self, turns: Iterable[Turn]) -> Iterator[Any]:
        run = self._run
        place = run.settings.seed, run.device, self._options, run.replica.generators
        return batches.load(self._source, turns, *place)
