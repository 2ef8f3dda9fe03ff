"""`Trainer`: what a script uses in place of `lightning.Trainer`."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only

from groupcomm.errors import ConfigError
from groupcomm.lightning import evaluation, private
from groupcomm.lightning.metrics import gather_states, metrics_in
from groupcomm.lightning.run import FitRun
from groupcomm.lightning.strategy import HealingStrategy
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.shadowing import shadowed

_trainers: "weakref.WeakSet[Trainer]" = weakref.WeakSet()


class Trainer(private.StockTrainer):  # type: ignore[misc]
    """A Trainer whose run goes on as tasks come and go, to the same weights but for rounding.

    It takes the stock class's arguments. To give them to a subclass of that, inherit from both:
    `class MyTrainer(Trainer, OtherTrainer)`.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        backend, parts = _read_strategy(keywords.pop("strategy", "auto"))
        if keywords.get("sync_batchnorm"):
            raise ConfigError("groupcomm's Trainer cannot repeat a step alike with sync_batchnorm")
        job = the_job()
        job.on_new_rank = _follow_rank
        _follow_rank(is_promoted=False)
        super().__init__(*arguments, strategy=HealingStrategy(backend, **parts), **keywords)
        if keywords.get("devices", "auto") not in ("auto", -1, "-1"):
            _check_size(self.num_devices, self.num_nodes, job.starting_size)
        private.share_processors(int(os.environ.get("LOCAL_WORLD_SIZE") or self.num_devices))
        private.adapt(self, _until_nobody_is_lost, functools.partial(evaluation.sharing, self))
        self._is_newly_main = False
        connector = self._data_connector
        connector.prepare_data = self.strategy.preparing_data()(connector.prepare_data)
        _trainers.add(self)

    @property
    def log_dir(self) -> Any:
        """The folder of the logs. All tasks know it, so this is no collective call."""
        with shadowed(self.strategy, broadcast=lambda own: own):
            return super().log_dir

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(each, BatchSizeFinder | LearningRateFinder) for each in self.callbacks):
            raise ConfigError(
                "groupcomm's Trainer cannot search for a batch size or a learning rate: "
                "do that beforehand, with the stock Trainer"
            )
        own = [logger.version for logger in private.numbered_loggers(self)]
        private.set_versions(self, self.strategy.broadcast(own))
        with private.without_stock_fetcher():
            return super()._run(*arguments, **keywords)

    def _run_stage(self) -> Any:
        for metric in metrics_in(self.lightning_module).values():
            metric.dist_sync_fn = metric.dist_sync_fn or gather_states
        if not self.training:
            return super()._run_stage()
        run = FitRun(self)
        run.before_step = self._show_progress
        if not the_job().is_caught_up:
            self.fit_loop.setup_data()  # before the members have to wait for it
        run.loop.start()
        try:
            with run.stock.run_by(run):
                super()._run_stage()
            return run.loop.end()
        except BaseException as error:
            run.loop.save_after(error)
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


def _check_size(devices: int, nodes: int, tasks: int) -> None:
    if tasks != devices * nodes and (nodes > 1 or tasks % devices):
        raise ConfigError(
            f"devices={devices} and num_nodes={nodes} need {devices * nodes} tasks, and this job "
            f"has {tasks}: start it with `groupcomm run -n {devices}`"
        )
