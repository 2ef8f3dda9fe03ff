"""Adds up a function of every batch of a dataset, in rounds that each count once or not at all."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupcomm.errors import ArgumentError, Retired
from groupcomm.torch.training import batches
from groupcomm.torch.training.coordination import RunCoordinator
from groupcomm.torch.training.dealing import Dealing
from groupcomm.torch.training.final_checkpoint import FinalCheckpoint
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.seeds import derive_seed, seed_generators
from groupcomm.torch.training.standing import Intent
from groupcomm.values.tree import tree_map

_BATCHES_A_ROUND = 64  # for each task: a loss costs no more than these


class Evaluation:
    """One call of `Training.evaluate`."""

    def __init__(
        self,
        run: Run,
        function: Callable[[Any, Any], Any],
        dataset: Any,
        batch_size: int,
        options: dict[str, Any],
        final: FinalCheckpoint | None,
    ) -> None:
        self._final = final
        self._run, self._function, self._options = run, function, options
        length = batches.length_of(dataset)
        self._load = functools.partial(
            _load, dataset, length, batch_size, options.get("collate_fn")
        )
        self._left = range(-(-length // batch_size))
        self._is_interrupted = False

    def total(self, coordinator: RunCoordinator) -> Any:
        """Return the sum over all batches. All members call this, but for spares that follow."""
        run, total = self._run, None
        while self._left:
            coordinator.prepare(Intent.EVALUATE)
            now, own = self._left[: _BATCHES_A_ROUND * len(run.progress.layout.tasks)], None
            with run.noting_loss() as trouble:
                if run.group.task in run.progress.layout.tasks:
                    own = self._own_sums(now)
            stops = self._is_interrupted
            if (
                sums := run.vote(own, trouble=bool(trouble) or stops, finding=(True,) * stops)
            ) is None:
                self._retire_if_interrupted()
            else:
                parts = sorted((p for each in sums.values() for p in each), key=lambda p: p[0])
                total = functools.reduce(_add, (part for _, part in parts), total)
                self._left = self._left[len(now) :]
                run.note_success()
        return tree_map(total, lambda leaf: leaf if leaf.ndim else leaf.item())

    def _should_stop(self) -> bool:
        """After a notice to all tasks, the rest of an evaluation may take longer than they have."""
        if self._final and self._run.handle.are_all_retiring:
            self._is_interrupted = self._final.is_possible()
            self._final = self._final if self._is_interrupted else None
        return self._is_interrupted

    def _retire_if_interrupted(self) -> None:
        run = self._run
        if run.findings:
            if run.saves_on_leaving:
                run.save_alone()
            raise Retired(run.handle.exit_code)

    def _own_sums(self, numbers: range) -> list[tuple[int, Any]] | None:
        """Return numbered sums, to be added in order: one, or in an exact run each batch's."""
        run, generation, totals = self._run, self._run.active(), dict[int, Any]()
        state, accumulation = run.replica.built()
        passes, seed = accumulation.passes, derive_seed(run.settings.seed, "evaluation")
        everyone, generators = Dealing(generation.layout.tasks), state.generators
        turns = batches.share(0, numbers, everyone, run.group.task, padded=bool(passes))
        # Each task would write other values to them, as an MoE does to its counts of tokens.
        buffers = [(each, each.clone()) for each in state.buffers().values() if _is_writable(each)]
        modes = {module: module.training for module in state.submodules()}
        for module in state.modules.values():
            module.eval()
        generation.defer_confirmation()
        try:
            loaded = batches.load(self._load, turns, seed, run.device, self._options, generators)
            for turn, batch in zip(turns, loaded, strict=True):
                if self._should_stop():
                    return None
                run.watchdog.note_life()
                seed_generators(derive_seed(seed, turn.batch), generators)
                in_batch = passes.batch() if passes else contextlib.nullcontext()
                with torch.no_grad(), state.attributes.passes(), in_batch:
                    result = self._function(state.parts["model"], batch)
                if not turn.is_stand_in:
                    number = turn.batch if run.settings.exact else generation.rank
                    totals[number] = _add(totals.get(number), tree_map(result, _summable))
            generation.confirm()
            if passes:
                passes.reshard()
        finally:
            for module, mode in modes.items():
                module.training = mode
            for buffer, values in buffers:
                if buffer.shape == values.shape:
                    buffer.data.copy_(values)
            seed_generators(seed, generators)
        return [(n, tree_map(each, lambda leaf: leaf.cpu())) for n, each in totals.items()]


def _is_writable(buffer: Tensor) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout == torch.strided
    return is_plain and not (buffer.is_inference() or 0 in buffer.stride())


def _load(dataset: Any, length: int, size: int, collate_fn: Any, _: int, batch: int) -> Any:
    return batches.collate(dataset, list(range(length)[batch * size :][:size]), collate_fn)


def _summable(leaf: Any) -> Tensor:
    if not isinstance(leaf, Tensor | np.ndarray | np.number | np.bool_ | int | float):
        raise ArgumentError(
            "evaluate adds up what its function returns, which must be numbers or tensors, or "
            f"dicts, lists and tuples of those, and not {leaf!r:.200}"
        )
    tensor = leaf.detach() if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))
    return tensor.to(
        torch.promote_types(tensor.dtype, torch.float64)
        if tensor.is_floating_point() or tensor.is_complex()
        else torch.int64,
        copy=True,
    )


def _add(total: Any, more: Any) -> Any:
    if total is None or more is None:
        return more if total is None else total
    if isinstance(total, dict) and isinstance(more, dict):
        return {key: _add(total.get(key), more.get(key)) for key in total | more}
    if (
        isinstance(total, list | tuple)
        and isinstance(more, list | tuple)
        and len(total) == len(more)
    ):
        return (list if isinstance(total, list) else tuple)(map(_add, total, more))
    if isinstance(total, Tensor) and isinstance(more, Tensor) and total.shape == more.shape:
        return total + more
    raise ArgumentError(
        "evaluate adds up what its function returns, which must have one form for all batches: "
        "return sums over the batch, and not a value for each example"
    )
