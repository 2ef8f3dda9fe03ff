"""Merges the tasks' torchmetrics states, so that a loss afterwards cannot take a part away."""

import contextlib
from collections.abc import Callable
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
    job = the_job()
    with job.step.for_metrics() if job.step else contextlib.nullcontext(True) as is_shared:
        parts = job.gather(tensor.cpu()) if is_shared else [tensor]
    parts = [part.to(tensor.device) for part in parts]
    return [part for part in parts if part.numel()] or parts


def undoing(metrics: list[Metric]) -> Callable[[], None]:
    """Return a function that takes the metrics back, once, to where they are now."""
    saved = [private.snapshot(metric) for metric in metrics]

    def undo() -> None:
        for metric, attributes in zip(metrics, saved, strict=True):
            vars(metric).update(attributes)

    return undo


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
