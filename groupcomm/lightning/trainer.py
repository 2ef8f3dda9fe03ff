"""`Trainer`: what a script uses in place of `lightning.Trainer`."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only

from groupcomm.errors import ConfigError
from groupcomm.lightning import evaluation, packages, private, resuming
from groupcomm.lightning.metrics import gather_states, metrics_in
from groupcomm.lightning.run import FitRun
from groupcomm.lightning.strategy import HealingStrategy
from groupcomm.patching import Mixin, announce
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.record import RunRecord, given_ranks
from groupcomm.torch.frameworks.shadowing import shadowed

_trainers: "weakref.WeakSet[Trainer]" = weakref.WeakSet()


class Trainer(private.StockTrainer, metaclass=Mixin):  # type: ignore[misc]
    """A Trainer whose run goes on as tasks come and go, to the same weights but for rounding.

    It takes the stock class's arguments. To give them to a subclass of that, inherit from both:
    `class MyTrainer(Trainer, OtherTrainer)`.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """Give a script that is written with `pytorch_lightning` the twin of this class."""
        chosen = packages.choose_class(cls, keywords)
        return super().__new__(cls) if chosen is cls else chosen(*arguments, **keywords)

    def __init__(self, **keywords: Any) -> None:
        self._keywords = dict(keywords)
        backend, parts = _read_strategy(keywords.pop("strategy", "auto"))
        if keywords.get("sync_batchnorm"):
            raise ConfigError("groupcomm's Trainer cannot repeat a step alike with sync_batchnorm")
        devices, present = keywords.get("devices"), torch.accelerator.device_count()
        if given_ranks() and str(devices).isdigit() and 0 < present < int(str(devices)):
            keywords["devices"] = present  # the script names the machine that it was written for
        the_job().on_new_rank.add(_follow_rank)
        _follow_rank(is_promoted=False)
        super().__init__(strategy=HealingStrategy(backend, **parts), **keywords)
        private.share_processors(int(os.environ.get("LOCAL_WORLD_SIZE") or self.num_devices))
        private.adapt(self, _until_nobody_is_lost, functools.partial(evaluation.sharing, self))
        self._is_newly_main, self._first_callbacks = False, list(self.callbacks)
        self._fit_run: FitRun | None = None
        self._resume: resuming.Resume | None = None
        self.given_versions = private.list_given_versions(self)
        self.given_accumulation = self.accumulate_grad_batches
        connector = self._data_connector
        connector.prepare_data = self.strategy.preparing_data()(connector.prepare_data)
        private.add_to_checkpoints(self, self._make_record)
        _trainers.add(self)
        announce("Lightning's")

    def _make_record(self) -> dict[str, Any]:
        sizes = private.read_batch_size(self), self.given_accumulation
        record = RunRecord.of_run(sizes, self.strategy.root_device).model_dump_json()
        run = self._fit_run
        return {resuming.RECORD: record} | ({resuming.CHANGES: run.list_changes()} if run else {})

    def note_training_loader(self, loader: Any) -> None:
        """See a loader before it is cut for the ranks. Of several, the first one counts."""
        if resume := self._resume:
            self._resume = None
            resume.fit_to(getattr(loader, "batch_size", None) or 0)

    def _fit_impl(self, model: Any, train: Any, val: Any, data: Any, asked: Any, *rest: Any) -> Any:
        the_job().learn_ranks()
        self.pointer = resuming.Pointer(self, model, asked)
        result = super()._fit_impl(model, train, val, data, self.pointer.choose_checkpoint(), *rest)
        self.pointer.remove()
        return result

    @property
    def log_dir(self) -> Any:
        """The folder of the logs. All tasks know it, so this is no collective call."""
        with shadowed(self.strategy, broadcast=lambda own: own):
            return super().log_dir

    def _run(self, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        if any(isinstance(each, BatchSizeFinder | LearningRateFinder) for each in self.callbacks):
            raise ConfigError(
                "groupcomm's Trainer cannot search for a batch size or a learning rate: "
                "do that beforehand, with the stock Trainer"
            )
        own = [logger.version for logger in private.numbered_loggers(self)]
        private.set_versions(self, self.strategy.broadcast(own))
        with contextlib.ExitStack() as stack:
            if ckpt_path and self.state.fn == "fit":
                load = self._load_early(ckpt_path, weights_only)
                stack.enter_context(shadowed(self.strategy, load_checkpoint=load))
            is_named = self._keywords.get("devices", "auto") not in ("auto", -1, "-1")
            if is_named and not (self._resume or given_ranks()):
                _check_size(self.num_devices, self.num_nodes)
            stack.enter_context(private.without_stock_fetcher())
            return super()._run(model, ckpt_path, weights_only)

    def _load_early(self, path: Any, weights_only: bool | None) -> Callable[..., Any]:
        """The script's set-up must see the checkpoint's ranks. Return what hands it over, once."""
        usual = self.strategy.load_checkpoint
        loaded = [checkpoint := private.read_checkpoint(self, path, weights_only)]
        self.strategy.logged = checkpoint.get(private.LOGGED, [])
        self._resume = resuming.Resume(self, checkpoint, path)
        if the_job().is_main:
            private.purge_boards(self, checkpoint)
            private.continue_logs(self)
        return lambda *rest, **keywords: loaded.pop() if loaded else usual(*rest, **keywords)

    def _run_stage(self) -> Any:
        for metric in metrics_in(self.lightning_module).values():
            metric.dist_sync_fn = metric.dist_sync_fn or gather_states
        if not self.training:
            return super()._run_stage()
        changes = self._resume.changes if self._resume else {}
        if self._resume or not the_job().is_caught_up:
            self.fit_loop.setup_data()  # which settles the ranks, and before members wait for it
        run = FitRun(self)
        run.before_step = self._show_progress
        run.loop.start()
        run.changes = changes
        try:
            with run.stock.run_by(run), shadowed(self, _fit_run=run):
                super()._run_stage()
                return run.loop.end()
        except BaseException as error:
            run.loop.saving.save_after(error)
            raise
        finally:
            run.loop.release()

    def _show_progress(self) -> None:
        """Start the progress bar of a task that has become the main one, between two steps."""
        bar = self.progress_bar_callback
        if self._is_newly_main and bar:
            bar.enable()
            bar.on_train_start(self, self.lightning_module)
            bar.on_train_epoch_start(self, self.lightning_module)
        self._is_newly_main = False


def _follow_rank(is_promoted: bool) -> None:
    vars(rank_zero_only)["rank"] = the_job().rank
    for trainer in list(_trainers) if is_promoted else ():
        trainer._is_newly_main = True
        if trainer.lightning_module:
            private.continue_logs(trainer)
        if trainer._fit_run:
            trainer._fit_run.rows.write_missing()


def _until_nobody_is_lost(action: Callable[[], None]) -> None:
    job, members = the_job(), None
    while members != (members := job.members()):
        action()
        job.gather(None)


def _read_strategy(strategy: Any) -> tuple[str | None, dict[str, Any]]:
    """Return the backend and the plugins of a strategy that keeps the whole model on each task."""
    if isinstance(strategy, str) and (
        strategy in ("auto", "single_device") or strategy[:3] == "ddp"
    ):
        return None, {}
    if type(strategy) in (DDPStrategy, SingleDeviceStrategy):
        parts = {name: vars(strategy)[f"_{name}"] for name in ("checkpoint_io", "precision_plugin")}
        return getattr(strategy, "process_group_backend", None), parts
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    raise ConfigError(
        f"groupcomm's Trainer keeps the whole model on every task, so it cannot use {name}. "
        "To shard a model, use groupcomm.torch.Training, or the stock Trainer under "
        "`groupcomm run --max-restarts N`"
    )


def _check_size(devices: int, nodes: int) -> None:
    tasks = the_job().starting_size
    if the_job().is_caught_up and tasks != devices * nodes and (nodes > 1 or tasks % devices):
        raise ConfigError(
            f"devices={devices} and num_nodes={nodes} need {devices * nodes} tasks, and this job "
            f"has {tasks}: start it with `groupcomm run -n {devices}`, or give that "
            f"--virtual-ranks {devices * nodes}"
        )


def _switching_package(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(private.StockTrainer, name))
    def call(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        model = arguments[0] if arguments else keywords.get("model")
        if twin := packages.find_twin(type(trainer), model):
            given = trainer._keywords
            if trainer.callbacks != trainer._first_callbacks:
                raise ConfigError(
                    "the model is of Lightning's other package than this trainer, whose callbacks "
                    f"have been changed: import Trainer from {twin.__module__.rpartition('.')[0]}"
                )
            _trainers.discard(trainer)
            vars(trainer).clear()
            trainer.__class__ = twin
            trainer.__init__(**given)
            return getattr(trainer, name)(*arguments, **keywords)
        return getattr(super(Trainer, trainer), name)(*arguments, **keywords)

    return call


for _method in Trainer.__new__, Trainer.__init__:  # whose signature LightningCLI reads
    functools.update_wrapper(_method, private.StockTrainer.__init__, ["__doc__"])
for _name in "fit", "validate", "test", "predict":
    setattr(Trainer, _name, _switching_package(_name))
