"""Deals a validation's or a test's batches, and deals a lost task's again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from groupcomm.lightning import logs, private
from groupcomm.lightning.metrics import SharedMetrics
from groupcomm.log import warn_once
from groupcomm.torch.frameworks import orders, sources
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.sources import Place
from groupcomm.torch.training.seeds import derive_seed, drawing_from, get_draws, seed_generators

_GATHERS = (
    "an evaluation's step gathers from the other tasks, so each task evaluates all the batches: "
    "gather at the end of the epoch, or use self.log or torchmetrics, to share the work"
)


class SharedEvaluationLoop(private.Fetcher):
    """One run of an evaluation loop. Each example counts once, with none added as padding."""

    def __init__(self, trainer: Any, loop: Any, loaders: list[Any]) -> None:
        self._job, self._strategy = the_job(), trainer.strategy
        self._logs = logs.SharedLogs(trainer.lightning_module, private.results_of(loop))
        self._metrics = SharedMetrics(trainer.lightning_module)
        self._seed = derive_seed(private.global_seed(), "evaluation", trainer.global_step)
        self._entries: list[logs.Entry] = []
        self._is_new_loader = self._needs_all = False
        self._evaluated = 0  # real batches, on this task
        limits = enumerate(zip(loaders, loop.max_batches, strict=True))
        self._batches = (each for index, pair in limits for each in self._go_through(index, *pair))

    def __next__(self) -> tuple[Any, int, int]:
        return next(self._batches)

    def run_batch(self, step: Callable[..., None], *arguments: Any) -> None:
        """Make the stock loop's step, in which nothing may wait for another task."""
        if self._is_new_loader:  # only now has Lightning computed the last loader's metrics
            self._is_new_loader = False
            self._metrics.begin()
        self._strategy.has_gathered = False
        with self._job.alone(), self._logs.recording() as self._entries:
            step(*arguments)
        self._needs_all |= self._strategy.has_gathered

    def end(self) -> None:
        """Leave the metrics as the next evaluation needs them."""
        self._metrics.end(is_main=self._job.is_main)

    def _go_through(self, index: int, loader: Any, limit: int) -> Iterator[tuple[Any, int, int]]:
        job, seed = self._job, derive_seed(self._seed, index)
        seed_generators(seed)
        order = orders.Order(loader, get_draws())
        indices_of = functools.partial(_without_padding, loader, order)
        everything = left = sources.places_in(range(min(limit, order.length)), job.ranks)
        done: dict[Place, list[logs.Entry]] = {}
        self._is_new_loader, is_alone = True, not job.is_synchronized
        while left:
            rank, size = (0, 1) if is_alone else (job.rank, job.size)
            share = sources.deal(left, rank, size, spread=True)
            done |= {place: [] for place in share}
            real = {place: indices for place in share if (indices := indices_of(place)) != []}
            # The module's hooks may count on having seen a batch.
            needs_stand_in = not real and self._is_new_loader
            wanted = {left[0]: order.of(0)[0]} if needs_stand_in else real
            for place, batch in zip(
                wanted, sources.load(loader, wanted.items(), seed), strict=True
            ):
                seed_generators(derive_seed(seed, *place))
                yield batch, place.batch, index
                if not needs_stand_in:
                    done[place] = logs.sendable(self._entries)
            if needs_stand_in:
                self._metrics.discard()
            self._evaluated += len(real)
            self._strategy.has_only_stand_ins = not self._evaluated
            own = list(done.items()), self._metrics.own()
            if not is_alone and any(job.gather(self._needs_all)):
                is_alone = True
                warn_once(_GATHERS)
            reports = [own] if is_alone else job.gather(own)
            heard = {Place(*place): entries for pairs, _ in reports for place, entries in pairs}
            left = [place for place in everything if place not in heard]
            if not left:
                self._logs.replace(entry for place in everything for entry in heard[place])
                self._metrics.merge([states for _, states in reports])
                self._strategy.has_merged_metrics |= any(states for _, states in reports)
                self._strategy.evaluated = max(1, self._evaluated)
                self._strategy.evaluators |= set(job.members())


def _without_padding(loader: Any, order: orders.Order, place: Place) -> Any:
    """A DistributedSampler repeats its first examples, until all ranks have equally many."""
    sampler, batches = orders.sharder_of(loader), order.of(place.rank)
    indices = batches[place.batch]
    if sampler is None or place.batch < len(batches) - 1:
        return indices
    is_batched = loader.batch_sampler is not None
    count = sum(map(len, batches)) if is_batched else len(batches)
    if (count - 1) * sampler.num_replicas + place.rank < len(sampler.dataset):
        return indices
    return indices[:-1] if is_batched else []


@contextlib.contextmanager
def sharing(trainer: Any, loop: Any) -> Iterator[None]:
    """Take over one run of the loop, unless its loaders are of a kind that only it can read."""
    size, made = the_job().ranks, list[SharedEvaluationLoop]()

    def make_fetcher(loaders: list[Any]) -> SharedEvaluationLoop | None:
        if not all(orders.any_task_can_load(loader, size) for loader in loaders):
            return None
        trainer.strategy.evaluators = set()  # as a loss costs nothing until the batches are agreed
        made.append(SharedEvaluationLoop(trainer, loop, loaders))
        return made[-1]

    def run_batch(step: Callable[..., None], *arguments: Any) -> None:
        the_job().in_evaluation()
        return made[-1].run_batch(step, *arguments) if made else step(*arguments)

    trainer.strategy.evaluators = set(the_job().members())
    with (
        drawing_from(get_draws()),
        private.evaluating_by(loop, make_fetcher, run_batch),
    ):
        yield
    trainer.strategy.evaluators, trainer.strategy.has_only_stand_ins = set(), False
    trainer.strategy.evaluated, trainer.strategy.has_merged_metrics = 1, False
    for evaluation in made:
        evaluation.end()
