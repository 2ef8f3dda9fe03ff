"""One call of `Trainer.train`: the stock loop counts the batches, and this computes them.

The loop gets markers in place of a step's batches. At the last marker, this task's share of the
real ones runs as one transaction.
"""

import contextlib
import dataclasses
import functools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers.trainer_callback import ExportableState

from groupcomm.errors import ConfigError
from groupcomm.torch.frameworks import orders
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.loop import Loop
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Indexed, Place, Stream
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.rescue import rescuing_name, sole_writer
from groupcomm.torch.training.seeds import derive_seed
from groupcomm.transformers import private
from groupcomm.transformers.loaders import set_epoch, unprepared
from groupcomm.transformers.processes import believing_in

_OWN_FIELDS = "is_local_process_zero", "is_world_process_zero"


class TrainingRun:
    """Holds the trainer's own methods, which markers never reach."""

    loop: Loop
    loader: Any
    _source: Indexed | Stream

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._job = trainer, the_job()
        self._get_loader, self._get_samples = (
            trainer.get_train_dataloader,
            trainer.get_batch_samples,
        )
        self._training_step, self._count_flos = trainer.training_step, trainer.floating_point_ops
        self._position = 0, 0  # the epoch, and the batches that each virtual rank has had in it
        self._counters: dict[str, Any] = {}
        self._places: list[Place] = []
        self._markers: list[dict[str, Any]] = []
        self._ignores_skip = trainer.args.ignore_data_skip
        self.start_time = time.time()

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Stand between the stock loop and the trainer's methods."""
        hooks = {
            "get_train_dataloader": self._make_loader,
            "get_resumed_dataloader": self._resume_in_epoch,
            "get_batch_samples": self._begin_step,
            "training_step": self._run_step,
            "floating_point_ops": lambda _: 0,
        }
        with shadowed(self._trainer, **hooks), private.logging_without_gather(self._trainer):
            try:
                yield
                self.loop.end()
            except BaseException as error:
                if hasattr(self, "loop"):
                    self.loop.save_after(error)
                raise
            finally:
                if hasattr(self, "loop"):
                    self.loop.release()

    def _make_loader(self) -> Any:
        size = self._job.starting_size
        with believing_in(size):
            loader = self._get_loader()
        orders.fit_to_size(loader, size)
        if not hasattr(self, "loader"):  # later calls are the callbacks'
            self.loader = loader
        return loader

    def start(self, position: tuple[int, int]) -> tuple[int, int]:
        """Join the other tasks. Return the place in the data at which this task starts."""
        trainer, args, self._position = self._trainer, self._trainer.args, position
        whole, config = unprepared(self.loader), args.accelerator_config
        if orders.is_indexed(self.loader):
            orders.check_any_task_can_load(self.loader, self._job.starting_size)
        elif config.split_batches or (whole is self.loader and self._job.starting_size > 1):
            raise ConfigError(
                "no other task could take over this one's part of the stream: give the trainer "
                "the whole stream as train_dataset, and do not set split_batches"
            )
        self.loop = Loop(
            self._job,
            self,
            {"model": trainer.model, "optimizer": trainer.optimizer.optimizer},
            batches=args.gradient_accumulation_steps,
            examples=len(whole.dataset) if orders.is_indexed(whole) else 0,
            seed=args.seed,
            device=args.device,
            backend=args.ddp_backend if args.device.type != "cpu" else None,
            has_scaler=bool(trainer.accelerator.scaler),
            timeout=args.ddp_timeout if args.ddp_timeout != type(args).ddp_timeout else None,
        )
        self.loop.start()
        return self._position

    # Epochs and steps

    def begin_epoch(self, epoch: int, skipped: int) -> tuple[()]:
        """Return what the stock loop is to take for the epoch's loader."""
        vars(self._trainer).update(self._counters)
        self._position, self._counters = (epoch, skipped), {}
        self._trainer.args.ignore_data_skip &= not skipped
        loader, loop = self.loader, self.loop
        seed = derive_seed(loop.seed, epoch)
        if orders.is_indexed(loader):
            (order,) = loop.orders([loader], epoch, lambda number: set_epoch(loader, number))
            self._source = Indexed(unprepared(loader), order, loop.ranks, seed)
        else:
            set_epoch(unprepared(loader).dataset, epoch)
            self._source = Stream(unprepared(loader), loop.ranks, seed)
        return ()

    def _resume_in_epoch(self, loader: Any, _: int) -> Any:
        self._trainer.args.ignore_data_skip = self._ignores_skip
        return loader

    def _begin_step(self, _: Any, count: int, __: Any) -> tuple[list[Any], None]:
        first = self._position[1]
        with self.loop.loading():
            self._places = self._source.places(range(first, first + count))
        if not self._places:
            return [], None
        self.loop.before_step(self._trainer.state.global_step)
        self._markers = [{} for _ in range(first, self._places[-1].batch + 1)]
        return list(self._markers), None

    def _plan(self, share: list[Place]) -> Iterator[Place]:
        yield from share
        first, count = self._places[-1].batch + 1, self._trainer.args.gradient_accumulation_steps
        while places := self._source.places(range(first, first + count)):
            yield from self.loop.share(places, spread=True, as_usual=True)
            first += count

    def _run_step(self, model: Any, marker: Any, *rest: Any, **keywords: Any) -> torch.Tensor:
        trainer = self._trainer
        if not any(marker is each for each in self._markers):
            return self._training_step(model, marker, *rest, **keywords)  # type: ignore[no-any-return]
        total = 0.0
        if marker is self._markers[-1]:
            for step in self.loop.attempts(self._places, spread=True):
                with step.transaction:
                    results = self.loop.agree(step, self._compute(step, model))
            self.loop.guard_optimizers()
            for loss, flos, tokens in results.values():
                total += loss
                trainer.current_flos += flos
                trainer.state.num_input_tokens_seen += tokens
            self._position = self._position[0], self._places[-1].batch + 1
        return torch.tensor(total / self.loop.ranks, device=trainer.args.device)

    def _compute(self, step: FrameworkStep, model: Any) -> dict[Place, tuple[float, float, int]]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        step.begin()
        inputs, note_loss, own = {}, {}, step.share or step.shadowed
        for place in own:
            with step.working_on(place):
                inputs[place] = self._source.take(place, self._plan(own))
                again = getattr(self._source, "load_again", None)
                again = again and functools.partial(again, place)
                note_loss[place] = step.observe(place, inputs[place], again)
        items, results = self._count_items(step, inputs), {}
        step.restart_stopwatch()
        for_metrics = accelerator.gather_for_metrics

        def gather_for_metrics(*arguments: Any, **keywords: Any) -> Any:
            with step.for_metrics() as is_shared, believing_in(self.loop.ranks if is_shared else 1):
                return for_metrics(*arguments, **keywords)

        with shadowed(accelerator, gather_for_metrics=gather_for_metrics):
            for place in own:
                with step.working_on(place):
                    batch = send_to_device(inputs.pop(place), trainer.args.device)
                    counts = float(self._count_flos(batch)), private.tokens_in(trainer, batch)
                    with believing_in(self.loop.ranks), step.batch(place):
                        loss = self._training_step(model, batch, items[place.rank])
                step.end_batch(place)
                note_loss[place](loss)
                results[place] = loss, counts
        return {place: (results[place][0].item(), *results[place][1]) for place in step.share}

    def _count_items(self, step: FrameworkStep, inputs: dict[Place, Any]) -> dict[int, Any]:
        """Return what each virtual rank divides its loss by, which is a number of labels."""
        args, own = self._trainer.args, []
        with believing_in(1):
            for place in step.share:
                _, count = self._get_samples(iter([inputs[place]]), 1, torch.device("cpu"))
                own.append((place.rank, count))
        counts = [pair for pairs in step.gather(own) for pair in pairs if pair[1] is not None]

        def total(rank: int) -> Any:
            parts = [n for of, n in counts if of == rank or args.average_tokens_across_devices]
            return torch.as_tensor(sum(parts), device=args.device) if parts else None

        return {rank: total(rank) for rank in {place.rank for place in inputs}}

    # What a newcomer gets

    def _stateful(self) -> list[Any]:
        trainer = self._trainer
        return [each for each in (trainer.lr_scheduler, trainer.accelerator.scaler) if each]

    def _exportable(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        """Return all that a newcomer needs beside the model and the optimizer."""
        fields = dataclasses.asdict(self._trainer.state)
        return {
            "state": {name: value for name, value in fields.items() if name not in _OWN_FIELDS},
            "parts": [part.state_dict() for part in self._stateful()],
            "callbacks": [each.state().get("attributes", {}) for each in self._exportable()],
            "counters": private.counters_of(self._trainer) | self._counters,
            "position": self._position,
            "seconds": time.time() - self.start_time,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a member's `state_dict`."""
        vars(self._trainer.state).update(state["state"])
        for part, saved in zip(self._stateful(), state["parts"], strict=True):
            part.load_state_dict(saved)
        for callback, attributes in zip(self._exportable(), state["callbacks"], strict=True):
            vars(callback).update(attributes)
        self._position, self.start_time = state["position"], time.time() - state["seconds"]
        self._counters = state["counters"] if self.loop.is_newcomer else {}

    def save_for_preemption(self) -> None:
        """Write the trainer's own kind of checkpoint, and tell the callbacks."""
        trainer = self._trainer
        private.save_checkpoint(trainer)
        with believing_in(1):
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def count_steps(self) -> int:
        """Return the number of steps that are done."""
        return int(self._trainer.state.global_step)

    def may_skip_evaluation(self) -> bool:
        """Return False if the scheduler goes by the evaluation, which a resumed run leaves out."""
        return self._trainer.args.lr_scheduler_type not in ("reduce_lr_on_plateau", "greedy")

    def list_examples(self, place: Place) -> list[Any]:
        """Return the indices of a batch's examples."""
        indices = self._source.indices(place)
        return list(indices) if isinstance(indices, list | tuple) else [indices]

    def write_rescue(self, *, is_final: bool) -> Path | None:
        """Write `checkpoint-N` if it is final, or else `rescue-N`, which rotation passes over."""
        folder, step = private.checkpoint_folder(self._trainer), self.count_steps()
        path = folder / f"{'checkpoint' if is_final else 'rescue'}-{step}"
        unfinished = folder / rescuing_name(step)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with sole_writer(folder):
                if path.exists():
                    return None
                private.save_checkpoint_in(self._trainer, unfinished).rename(path)
        except OSError:
            if not path.exists():  # or another survivor was quicker
                raise
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        return path
