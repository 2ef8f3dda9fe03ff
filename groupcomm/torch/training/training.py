"""`Training`: what a training script calls."""

import contextlib
import copy
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from groupcomm.config.names import check_choice, check_count
from groupcomm.errors import ArgumentError, ConfigError, Evicted, GroupShutdown, Retired
from groupcomm.integration import exits
from groupcomm.log import log
from groupcomm.torch import rescue
from groupcomm.torch.devices import choose_backend, choose_device
from groupcomm.torch.state.digest import digest
from groupcomm.torch.training import batches
from groupcomm.torch.training.buffer_rules import check_rules
from groupcomm.torch.training.coordination import RunCoordinator
from groupcomm.torch.training.dealing import in_turn
from groupcomm.torch.training.evaluation import Evaluation
from groupcomm.torch.training.exact import platform
from groupcomm.torch.training.final_checkpoint import FinalCheckpoint
from groupcomm.torch.training.folder import Folder
from groupcomm.torch.training.generation import make_default
from groupcomm.torch.training.loading import Loader, count_examples
from groupcomm.torch.training.preparation import NewcomersNote, catch_up_on_stream, prepare_to_join
from groupcomm.torch.training.progress import ProgressDisplay
from groupcomm.torch.training.replica import Build, Replica
from groupcomm.torch.training.run import Run, Topic
from groupcomm.torch.training.saving import Saver
from groupcomm.torch.training.settings import TrainingSettings
from groupcomm.torch.training.standing import Intent
from groupcomm.torch.training.step import Step
from groupcomm.torch.training.transaction import Phase, Transaction


class Training:
    """A run that ends with the weights that it would have had, whichever tasks come and go.

    That holds to rounding, or with `exact` to the bit. A share `audit` is then computed twice.
    `build(mesh)` returns a dict with the "model", and any optimizers, schedulers and dicts. It is
    called again after a change of tasks if it shards the model. `dataset` has a length and can be
    indexed, or is an `IterableDataset`, or a function of the step and the micro-batch's index that
    returns a micro-batch. Further keywords are a DataLoader's.
    """

    def __init__(
        self,
        build: Build,
        dataset: Any,
        *,
        global_batch: int,
        micro_batch: int,
        checkpoints: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        keep_checkpoints: int | None = 2,
        snapshot_every: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        backend: str | None = None,
        device: torch.device | str | None = None,
        shard_size: int | None = None,
        min_tasks: int | None = None,
        init: Callable[[Any], object] | None = None,
        step_timeout: float | None = None,
        on_bad_batch: str = "stop",
        buffers: Mapping[str, str] | None = None,
        repeatable: bool = True,
        exact: bool = False,
        audit: float = 0.0,
        progress: bool = True,
        **loader_options: Any,
    ) -> None:
        if not callable(build) or isinstance(build, torch.nn.Module):
            raise ArgumentError('build must be a function of the mesh that returns {"model": ...}')
        for name, flag in ("exact", exact), ("progress", progress):
            if flag not in (True, False):
                raise ArgumentError(f"{name} must be True or False, not {flag!r:.200}")
        batches.check_loader_options(loader_options)
        rules = check_rules({} if buffers is None else buffers)
        device = choose_device(backend, device)
        settings = TrainingSettings(
            global_batch,
            micro_batch,
            count_examples(dataset),
            bool(shuffle),
            seed,
            choose_backend(backend, device),
            shard_size,
            min_tasks,
            None if checkpoints is None else check_count("checkpoint_every", checkpoint_every),
            snapshot_every,
            on_bad_batch,
            bool(repeatable),
            tuple(rules.items()),
            bool(exact) or platform.is_asked_for(),
            audit,
        )
        self._options, replica = (
            loader_options,
            Replica(build, init, seed, device, rules, settings.exact),
        )
        self._run = run = Run(settings, replica, step_timeout)
        run.journal.shows_progress = bool(progress)
        self._display = ProgressDisplay(run.journal)
        self._loader = Loader(run, dataset, loader_options)
        if keep_checkpoints is not None:
            check_count("keep_checkpoints", keep_checkpoints)
        self._folder = None if checkpoints is None else Folder(checkpoints, keep_checkpoints)
        run.rescues, run.savers = checkpoints is not None, 2
        self._saver = Saver(run, self._folder) if self._folder else None
        self._coordinator = RunCoordinator(run, self._saver)
        self._coordinator.has_data = self._loader.count_batches
        self._final = FinalCheckpoint(run, self._saver) if self._saver else None
        if self._final:
            run.save_alone = self._final.write
            run.watchdog.save_between_steps = weakref.WeakMethod(self._final.write_beside)
        self._too_late = ""
        self._evaluations = 0  # outside any loop over steps
        self._loop: object = None
        self._note = NewcomersNote(run)
        if not shard_size:
            prepare_to_join(replica)
        catch_up_on_stream(run)
        try:
            run.join()
        except GroupShutdown as error:
            self._too_late = str(error)
            return
        rescue.watch(run.handle, self._write_rescue)
        with run.leaving_on_error():
            if self._folder and not run.is_behind:
                self._folder.storage.renew_token()
            self._prepare_or_rejoin(Intent.START)
            if self._folder and self._folder.storage.token:  # the founders have renewed it by now
                self._folder.storage.read_token()
        self._use_job_group()

    @property
    def is_main(self) -> bool:
        """Whether this is the one task that should log and save."""
        return not (self._too_late or self._run.ended or self._run.is_behind) and self._run.is_main

    def steps(self, until: int) -> Iterator[Step]:
        """Yield each step that is not done, up to `until`. One that a loss cuts short comes again.

        A spare waits in here, and a task that retires or that has come too late exits in here.
        """
        check_count("the number of steps", until, least=0)
        self._check_usable("steps")
        run, coordinator = self._run, self._coordinator
        if run.is_behind and until <= run.progress.step:
            return  # an earlier loop of the program's, which the members have left behind
        if self._loop is not None:  # the program has kept an earlier loop's iterator
            self._forget_steps()
        coordinator.until, self._loop, run.is_in_loop = until, (token := object()), True
        run.journal.steps = until
        if self._final:  # at whose exit a progress bar may still hold this iterator
            exits.register(self._at_exit)
        try:
            with run.leaving_on_error():
                yield from self._go_on(until)
        finally:
            self._display.erase()
            if self._loop is token:
                coordinator.until, self._loop, run.is_in_loop = -1, None, False
                if self._final and not self._final.unsaid:
                    exits.unregister(self._at_exit)
                self._use_job_group()
                self._forget_steps()
                if self._saver:
                    self._saver.wait_alone()
        coordinator.raise_failure_to_save()

    def evaluate(
        self, function: Callable[[Any, Any], Any], dataset: Any, *, batch_size: int | None = None
    ) -> Any:
        """Return the sum of `function(model, batch)` over the dataset's batches. All tasks call it.

        The function returns numbers or tensors, or containers of them. It runs in eval mode and
        with no gradients. Each example counts once, even if a task is lost.
        """
        self._check_usable("evaluate")
        run, coordinator, in_loop = self._run, self._coordinator, self._loop is not None
        size = (
            run.settings.micro_batch
            if batch_size is None
            else check_count("batch_size", batch_size)
        )
        final = self._final if in_loop else None
        evaluation = Evaluation(run, function, dataset, size, self._options, final)
        self._evaluations += not in_loop
        with run.leaving_on_error():
            if run.is_behind and coordinator.await_evaluation(self._evaluations):
                return coordinator.evaluations[self._evaluations - 1]
            total = evaluation.total(coordinator)
        if not in_loop:
            coordinator.evaluations.append(copy.deepcopy(total))
        self._return_to_program()
        return total

    def state_dict(self, *names: str, main_only: bool = False) -> Any:
        """Return the state of these entries, or of all, with whole tensors on the CPU.

        All tasks call it. With `main_only`, it returns None on all but the main one.
        """
        self._check_usable("state_dict")
        if known := self._run.replica.names:  # a spare may never have built the model
            for name in names:
                check_choice("an entry", name, known)
        with self._run.leaving_on_error():
            state = self._coordinator.state_dict(names, bool(main_only))
        self._return_to_program()
        return state

    def digest(self) -> str:
        """Return the SHA-256 of the model's state, whatever its layout. All tasks call it."""
        self._check_usable("digest")
        run, found = self._run, set[str]()
        while not found:  # the main task may be lost before it has told the others
            state = self.state_dict("model", main_only=not run.is_behind)
            own = state and digest(state["model"])
            with run.leaving_on_error():
                told = [own] if run.is_behind else run.exchange(Topic.OUTCOME, own).values()
            found = set(filter(None, told))
        return found.pop()

    def save(self) -> None:
        """Write a checkpoint now, and raise if that fails. All tasks call it, after `with step`."""
        self._check_usable("save")
        if not self._folder:
            raise ConfigError("save() needs a folder: give Training `checkpoints`")
        if self._run.is_behind:  # the members have made this call long ago
            return
        with self._run.leaving_on_error():
            self._coordinator.prepare(Intent.SAVE)
        self._return_to_program()
        self._coordinator.raise_failure_to_save()

    def _save_if_left_early(self) -> None:
        """The loop cannot tell a `break` from an error in its body, which may end the whole run."""
        run = self._run
        if not self._final or run.ended:
            return
        if run.saves_on_leaving:
            self._final.write(is_quiet=True)
        elif run.backs_up_on_leaving:  # no call may follow that would notice the main task's death
            self._final.write_backup()

    def _at_exit(self) -> None:
        if self._loop is not None:
            self._run.replica.stop_intercepting()
            self._save_if_left_early()
            self._loop = None  # so the iterator does no more when Python takes it apart
        if self._final and (exits.uncaught_error() or not self._final.has_saved):
            self._final.say()

    def _forget_steps(self) -> None:
        """Another loop may have another body, so it cannot replay this one's steps."""
        self._run.replica.stop_watching_shards()
        self._run.replica.replay.forget_before()

    def _return_to_program(self) -> None:
        if self._loop is None:
            self._use_job_group()
        else:
            self._run.replica.intercept_shards()

    def _use_job_group(self) -> None:
        self._run.job.skips_call = self._coordinator.before_own_collective
        make_default(self._run.job)

    def _write_rescue(self) -> str | None:
        run = self._run
        if not (run.replica.has_state and (run.step_start or run.progress).step):
            return None
        if not self._folder:
            raise rescue.CannotRescue("Training has no `checkpoints`")
        return self._folder.rescue(run)

    def _check_usable(self, call: str) -> None:
        if self._final and self._final.unsaid:  # so the program has left its loop on purpose
            self._final.unsaid = ""
            exits.unregister(self._at_exit)
        if self._too_late:
            self._exit_as_latecomer(self._too_late)
        if self._run.ended:
            raise self._run.ended
        if self._run.replica.is_in_step:
            raise ConfigError(f"{call}() cannot be called inside `with step`: call it after that")

    def _exit_as_latecomer(self, reason: str) -> NoReturn:
        log.warning(f"{reason}, so there is nothing left to train, and it exits")
        raise Retired(0)

    def _prepare_or_rejoin(self, intent: Intent) -> bool:
        while True:
            try:
                with rescue.waiting():  # the last commit may have ended with `DriverUnavailable`
                    self._run.handle.check_open()
                may_go_on = self._coordinator.prepare(intent)
                self._note.update()
                return may_go_on
            except Evicted as eviction:
                log.warning(f"{eviction}; it joins again as a newcomer")
            catch_up_on_stream(self._run)
            try:
                self._run.rejoin()
            except GroupShutdown as error:
                self._exit_as_latecomer(str(error))
            rescue.watch(self._run.handle, self._write_rescue)

    def _go_on(self, until: int) -> Iterator[Step]:
        run, loader, token = self._run, self._loader, self._loop
        loader.stop()
        try:
            while True:
                self._learn_of_late_changes()
                if not self._prepare_or_rejoin(Intent.STEP):
                    return
                if count := loader.count_batches(first := run.progress.step):
                    is_last = first + 1 == until or not loader.may_go_on(first + 1)
                    loader.until = until
                    yield from self._attempt(
                        Transaction(run, count, in_turn, is_last=is_last), token
                    )
        finally:
            if self._loop is token:
                loader.stop()

    def _learn_of_late_changes(self) -> None:
        self._run.replica.stop_intercepting()
        with self._final.lock if self._final else contextlib.nullcontext():
            self._run.late_changes.note_next_step(self._run.replica.state)

    def _attempt(self, transaction: Transaction, token: object) -> Iterator[Step]:
        run = self._run
        run.active().make_default()
        run.step_start = run.progress
        try:
            yield Step(run, transaction, self._loader, self._display)
        except GeneratorExit:
            run.replica.stop_intercepting()
            if self._loop is token and not sys.is_finalizing():
                self._save_if_left_early()
            raise
        finally:
            run.step_start = None
            run.replica.stop_intercepting()
        transaction.learn_of_late_calls()
        self._check_usable("steps")
        if transaction.phase is not Phase.OVER:
            raise ConfigError("the step was not run: put its work inside `with step:`")
        if transaction.stands and run.replica.state:
            run.replica.state.check_new_optimizer_states()
        is_last = transaction.stands and transaction.number + 1 == run.journal.steps
        self._display.show(is_main=transaction.is_main, is_last=is_last)
