"""Shares an evaluation's batches among the tasks, and shows the stock loop all of their results.

So every task computes the metrics that one process would, whoever is lost on the way.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import find_batch_size, send_to_device

from groupcomm.errors import ConfigError
from groupcomm.torch.frameworks import orders
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Indexed, Place
from groupcomm.torch.frameworks.stream import Stream
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.seeds import derive_seed, drawing_from, get_draws, seed_generators
from groupcomm.transformers import private
from groupcomm.transformers.loaders import unprepared
from groupcomm.transformers.processes import believing_in
from groupcomm.transformers.sharded_run import ShardedRun
from groupcomm.transformers.trl import TrlMetrics


class SharedEvaluationLoader:
    """Stands in for the loader. Each round gives every task one batch."""

    end_of_dataloader, remainder = False, -1

    def __init__(self, trainer: Any, loader: Any, shards: ShardedRun | None, *options: Any) -> None:
        self._trainer, self._job, self._options = trainer, the_job(), options
        self._step, self._preprocess = (
            trainer.prediction_step,
            trainer.preprocess_logits_for_metrics,
        )
        self._whole = whole = unprepared(loader)
        self._seed = derive_seed(trainer.args.seed, "evaluation")
        self._result: Any = None
        self._shards, self._metrics = shards, TrlMetrics(trainer, "eval")
        self._source: Indexed | Stream = Stream(whole, 1, self._seed)
        # GRPO compares the completions of a prompt, which may lie in the batches of several ranks.
        self._joins = self._job.ranks if private.completions_of(trainer) else 0
        if orders.is_indexed(whole):
            orders.fit_to_size(whole, 1)
            with drawing_from(get_draws()):
                seed_generators(self._seed)
                order = orders.Order(whole, get_draws())
            order.join_batches(self._joins or 1)
            self._source = Indexed(whole, order, 1, self._seed)

    def __len__(self) -> int:
        return -(-len(self._whole) // (self._joins or 1))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Give the stock loop this object's results in place of the model's."""
        trainer = self._trainer
        hooks = {"prediction_step": lambda *_, **__: self._result}
        with (
            shadowed(trainer, preprocess_logits_for_metrics=None, **hooks),
            private.as_active_loader(trainer.accelerator, self),
            drawing_from(get_draws()),
            believing_in(1),
        ):
            yield

    def __iter__(self) -> Iterator[Any]:
        done, device, source, reports = 0, self._trainer.args.device, self._source, []
        while not self.end_of_dataloader:
            self._job.in_evaluation()
            size = self._job.size if self._job.is_synchronized else 1
            numbers = range(done, done + size + 1)
            places = source.agree(numbers) if isinstance(source, Stream) else source.places(numbers)
            results = self._compute(places[:size])
            self.end_of_dataloader = not places
            for place in places[:size]:
                result, metrics = results.pop(place.batch)
                count, inputs, self._result = send_to_device(result, device)
                reports.append(metrics)
                self.end_of_dataloader = place == places[-1]
                self.remainder = count if count < self._trainer.args.eval_batch_size else -1
                yield {"examples": torch.empty(count)} if inputs is None else inputs
            done += size
        ranks = 1 if self._joins else self._job.ranks
        self._metrics.add(reports[first : first + ranks] for first in range(0, len(reports), ranks))

    def _compute(self, places: list[Place]) -> dict[int, Any]:
        job, results = self._job, dict[int, Any]()
        while left := [place for place in places if place.batch not in results]:
            if self._shards:
                parts = self._shards.together(functools.partial(self._predict_in_step, left))
            else:
                rank, size = (job.rank, job.size) if job.is_synchronized else (0, 1)
                parts = job.gather([(p.batch, self._predict(p, size)) for p in left[rank:][:1]])
            results.update(itertools.chain.from_iterable(parts))
        return results

    def _predict_in_step(self, left: list[Place], generation: Generation) -> list[Any]:
        """A sharded model's passes need all tasks, so one with no batch repeats another's."""
        place = left[min(generation.rank, len(left) - 1)]
        result = self._predict(place, generation.size)
        return [(place.batch, result)] * (generation.rank < len(left))

    def _predict(self, place: Place, size: int) -> Any:
        trainer, (loss_only, ignore_keys) = self._trainer, self._options
        later = (Place(number, 0) for number in range(place.batch, sys.maxsize, size))
        plan = itertools.takewhile(lambda each: each.batch < len(self), later)
        inputs = send_to_device(self._source.take(place, plan), trainer.args.device)
        if not (count := len(inputs) if self._joins else find_batch_size(inputs)):
            raise ConfigError("a batch of the evaluation has no tensor that tells its size")
        seed_generators(derive_seed(self._seed, place.batch))
        as_only_rank = shadowed(self._job, **{"rank": 0} if self._joins else {})
        with self._job.alone(), as_only_rank, self._metrics.recording() as metrics:
            model = trainer.model_wrapped
            loss, logits, labels = self._step(model, inputs, loss_only, ignore_keys=ignore_keys)
        if self._preprocess and logits is not None:
            logits = self._preprocess(logits, labels)
        wanted = dict(inputs) if "inputs" in trainer.args.include_for_metrics else None
        return send_to_device((count, wanted, (loss, logits, labels)), "cpu"), tuple(metrics)
