"""Merges the tasks' torchmetrics states, so that a loss afterwards cannot take a part away."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from groupcomm.lightning import private
from groupcomm.torch.frameworks.job import the_job

States = dict[str, dict[str, Any]]  # by the metric's path, and then by the state's name


def metrics_in(module: nn.Module) -> dict[str, Metric]:
    """Return the module's metrics, by their paths."""
    return {path: each for path, each in module.named_modules() if isinstance(each, Metric)}


def gather_states(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Gather one of a metric's states, from those tasks that have anything in it."""
    parts = [part.to(tensor.device) for part in the_job().gather(tensor.cpu())]
    return [part for part in parts if part.numel()] or parts


class TrainingMetrics:
    """Keeps a copy of each task's states on all tasks, and adds a lost one's when they are synced.

    A step sends what it has changed: a whole tensor, or the new items of a list.
    """

    def __init__(self, module: nn.Module) -> None:
        self._metrics = metrics_in(module)
        self._paths = {id(metric): path for path, metric in self._metrics.items()}
        self.copies: dict[Any, States] = {}  # by the task's incarnation
        self._saved: dict[str, dict[str, Any]] = {}
        self.updated_in_hook = ""  # the path of a metric that `on_train_batch_end` updates

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """See each sync and each reset."""
        with private.around_metrics(self._sync, self._note_reset):
            yield

    def begin_attempt(self) -> None:
        """Remember the states, for `undo` and `report`."""
        self._saved = {path: private.snapshot(metric) for path, metric in self._metrics.items()}

    def undo(self) -> None:
        """Take the attempt's updates back."""
        for path, attributes in self._saved.items():
            vars(self._metrics[path]).update(attributes)

    def report(self) -> tuple[Any, dict[str, Any]]:
        """Return what the other tasks' `note` needs."""
        me, report = the_job().incarnation, dict[str, Any]()
        for path, metric in self._metrics.items():
            if metric.update_count != private.count_in(self._saved[path]):
                known, report[path] = self.copies.get(me, {}).get(path, {}), {}
                for name, state in metric.metric_state.items():
                    kept = (
                        min(len(known.get(name, ())), len(state)) if type(state) is list else None
                    )
                    report[path][name] = kept, state if kept is None else state[kept:]
        return me, apply_to_collection(report, Tensor, _detached)

    def note(self, reports: Iterable[Any]) -> None:
        """Take in the reports of a step that stands."""
        for task, report in reports:
            for path, states in report.items():
                own = self.copies.setdefault(task, {}).setdefault(path, {})
                for name, (kept, new) in states.items():
                    if kept is None:
                        own[name] = new
                    else:
                        own.setdefault(name, [])[kept:] = new

    @contextlib.contextmanager
    def watching_hooks(self) -> Iterator[None]:
        """Surround hooks that see only one batch of a task, however many it has computed."""
        counts = {path: metric.update_count for path, metric in self._metrics.items()}
        yield
        updated = (path for path, each in self._metrics.items() if each.update_count > counts[path])
        self.updated_in_hook = next(updated, self.updated_in_hook)

    def list_parts(self) -> list[States]:
        """Return all tasks' states, which a resumed run takes for those of lost tasks."""
        unsaved = {
            p for p, metric in self._metrics.items() if not private.is_saved_by_module(metric)
        }
        return [
            {p: each for p, each in own.items() if p in unsaved} for own in self.copies.values()
        ]

    def _note_reset(self, metric: Metric) -> None:
        for own in self.copies.values() if not the_job().step else ():  # where `forward` resets
            own.pop(self._paths.get(id(metric), ""), None)

    def _sync(self, metric: Metric) -> bool:
        """Return False if no task's copy has this metric, which then syncs as usual."""
        job, path = the_job(), self._paths.get(id(metric), "")
        if not any(path in own for own in self.copies.values()):
            return False
        own = apply_to_collection(metric.metric_state, Tensor, _detached)
        parts = [each for each in job.gather(own if metric.update_count else None) if each]
        present = job.incarnations()
        parts += [c[path] for task, c in self.copies.items() if task not in present and path in c]
        folds = private.reductions_of(metric)
        whole = {name: _fold([p[name] for p in parts or [own]], folds[name]) for name in folds}
        vars(metric).update(apply_to_collection(whole, Tensor, Tensor.to, metric.device))
        return True


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class SharedMetrics:
    """Lasts for one evaluation, which may go through several loaders."""

    def __init__(self, module: nn.Module) -> None:
        self._metrics = metrics_in(module)
        self._merged: States = {}
        self._counts: dict[str, int] = {}

    def begin(self) -> None:
        """Start on a loader. What earlier ones have given is set aside."""
        for path in list(self._merged):
            if not self._metrics[path].update_count:  # the module has reset it
                del self._merged[path]
            self._metrics[path].reset()
        self._counts = {path: metric.update_count for path, metric in self._metrics.items()}

    def _updated(self) -> dict[str, Metric]:
        return {p: m for p, m in self._metrics.items() if m.update_count != self._counts[p]}

    def discard(self) -> None:
        """Forget this task's batches, which were stand-ins."""
        for path, metric in self._updated().items():
            metric.reset()
            self._counts[path] = 0

    def own(self) -> States:
        """Return the states that this task's batches have changed."""
        states = {path: metric.metric_state for path, metric in self._updated().items()}
        moved: States = apply_to_collection(states, Tensor, Tensor.cpu)
        return moved

    def merge(self, tasks: list[States]) -> None:
        """Give each metric the state of all batches so far."""
        for path, metric in self._metrics.items():
            if parts := [each[path] for each in (self._merged, *tasks) if path in each]:
                folds = private.reductions_of(metric)
                state = {name: _fold([p[name] for p in parts], folds[name]) for name in folds}
                self._merged[path] = state
                on_device = apply_to_collection(state, Tensor, Tensor.to, metric.device, copy=True)
                private.set_whole_state(metric, on_device)

    def end(self, *, is_main: bool) -> None:
        """A metric that was not reset will be synced again, so only one task keeps its state."""
        for path in self._merged:
            private.sync_again(self._metrics[path])
            if not is_main:
                self._metrics[path].reset()


def _fold(parts: list[Any], fold: Any) -> Any:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if getattr(fold, "__name__", "") == "dim_zero_cat":
        return torch.cat([part if part.ndim else part[None] for part in parts])
    # With no function, the metric expects a row for each task. An earlier merge has such rows.
    rank = min(part.ndim for part in parts)
    rows = torch.cat([part if part.ndim > rank else part[None] for part in parts])
    return fold(rows) if fold else rows
