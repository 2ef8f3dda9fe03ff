"""Combines what a step's micro-batches write to buffers, alike on any number of tasks.

Each batch starts from the values that the step began with, and a buffer's rule says how their
changes add up.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from groupcomm.config.names import check_choice
from groupcomm.errors import ArgumentError
from groupcomm.torch import private
from groupcomm.torch.state.tensors import as_bytes
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.state import RunState

_OWN_LAYERS = "torch.nn.utils.parametrizations", "torch.ao.", "torchao."
_SMALL_BYTES = 64 << 10  # of a buffer whose values are compared in every step


class _Rule(IntEnum):
    SUM = 0
    MEAN = 1
    FIRST = 2
    MOVING_AVERAGE = 3  # batch norm's, as if the batches had come one after another
    PLAIN_AVERAGE = 4  # batch norm's with no momentum


class _Ruled(NamedTuple):
    module: Any
    key: str
    buffer: Tensor
    rule: _Rule


def check_rules(rules: object) -> dict[str, str]:
    """Return `Training`'s argument `buffers`, or raise `ArgumentError`."""
    if not (isinstance(rules, Mapping) and all(isinstance(each, str) for each in rules)):
        raise ArgumentError(f'buffers must be a dict such as {{"*.counts": "sum"}}: {rules!r:.200}')
    choices = "sum", "mean", "first"
    return {name: check_choice(f"the rule for {name}", rules[name], choices) for name in rules}


def _momentum(norm: nn.Module) -> Any:
    return getattr(norm, "momentum", 0.1)  # a traced one no longer has its own


def _is_updated(before: Tensor, module: nn.Module, key: str, now: Tensor, is_exact: bool) -> bool:
    """Tell `self.mean = 0.9 * self.mean + ...` from a cache, which grows or is not saved."""
    is_cache = not (is_exact or private.is_persistent(module, key))
    if now is before or now.shape != before.shape or is_cache:
        return False
    return not torch.equal(now.to(before), before)


def _put(ruled: _Ruled, values: Tensor) -> None:
    """A pass may have replaced the buffer, or resized it, as an observer of quantization does."""
    module, key, buffer, _ = ruled
    private.buffers_of(module)[key] = buffer
    if buffer.shape == values.shape:
        buffer.data.copy_(values)
    else:
        buffer.data = values.to(buffer.device, copy=True)


class BufferRules:
    """All tasks call `begin` and `end` in each step, and `take_batch` after each batch."""

    def __init__(self, state: RunState, rules: Mapping[str, str]) -> None:
        self._state, self._rules = state, rules
        self._found: dict[str, _Rule | None] = {}
        self._ruled: list[_Ruled] = []
        self._plan: object = None
        self.ruled_paths: set[str] = set()
        self._steps = 0

    def _find_rule(self, path: str, module: nn.Module, key: str) -> _Rule | None:
        for pattern, rule in self._rules.items():
            if any(fnmatch.fnmatchcase(each, pattern) for each in (path, path.partition(".")[2])):
                return _Rule[rule.upper()]
        if private.is_norm(module) and key in private.NORM_BUFFERS:
            return _Rule.SUM if key == private.NORM_COUNTER else _Rule.MOVING_AVERAGE
        is_spectral = key.endswith(("_u", "_v")) and hasattr(module, f"{key[:-2]}_orig")
        is_own = any(each.__module__.startswith(_OWN_LAYERS) for each in type(module).__mro__)
        return _Rule.FIRST if is_spectral or is_own else None

    def begin(self, batches: Sequence[int], *, is_exact: bool) -> None:
        """Note the values with which each of these batches starts."""
        self._changes: list[tuple[int, Tensor]] | None = [] if is_exact else None
        self._batches, self._steps = batches, self._steps + 1
        ruled: dict[int, _Ruled] = {}
        self._others, self.ruled_paths = dict[str, tuple[Tensor, int, Tensor | None]](), set()
        for path, (module, key, buffer) in self._state.contents().buffers.items():
            if path not in self._found:
                self._found[path] = self._find_rule(path, module, key)
            if isinstance(buffer, DTensor):
                continue
            if (rule := self._found[path]) is None:
                self._others[path] = buffer, private.write_count(buffer), self._copy_if_due(buffer)
                continue
            if rule is _Rule.MOVING_AVERAGE and _momentum(module) is None:
                rule = _Rule.PLAIN_AVERAGE
            ruled.setdefault(id(buffer), _Ruled(module, key, buffer, rule))
            self.ruled_paths.add(path)
        combined = (each for each in ruled.values() if each.rule is not _Rule.FIRST)
        self._ruled = sorted(combined, key=lambda each: str(each.buffer.dtype))
        self._firsts = [(r, r.buffer.clone()) for r in ruled.values() if r.rule is _Rule.FIRST]
        self._after_first: list[Tensor] | None = None
        if self._ruled:
            self._prepare()
            self._start = self._read()
            self._total = torch.zeros_like(self._start)

    def _copy_if_due(self, buffer: Tensor) -> Tensor | None:
        """torch does not count a write through `.data`. A device's values would need a wait."""
        is_cheap = (
            buffer.is_cpu and buffer.layout == torch.strided and buffer.nbytes <= _SMALL_BYTES
        )
        is_due = is_cheap or self._steps <= 2 or not self._steps % 100
        return (
            buffer.clone() if is_due and type(buffer) is Tensor and not buffer.is_sparse else None
        )

    def _prepare(self) -> None:
        """Spread each buffer's rule over its elements, so that a batch costs only a few calls."""
        lengths = [each.buffer.numel() for each in self._ruled]
        kept = [
            1 - _momentum(r.module) if r.rule is _Rule.MOVING_AVERAGE else 1 for r in self._ruled
        ]
        plan = lengths, kept, [(id(each.module), each.key, each.rule) for each in self._ruled]
        if plan == self._plan:
            return
        starts, place = {}, 0
        for each, length in zip(self._ruled, lengths, strict=True):
            starts[id(each.module), each.key], place = place, place + length
        counters = [starts.get((id(r.module), private.NORM_COUNTER), 0) for r in self._ruled]
        rows = [[r.rule for r in self._ruled], kept, counters]
        table = torch.tensor(rows, dtype=torch.float64, device="cpu")
        spread = table.repeat_interleave(torch.tensor(lengths, device="cpu"), dim=1)
        rules, self._kept, counters_ = spread.to(self._state.device)
        self._counters, self._plan, self._lengths = counters_.long(), plan, lengths
        self._has = {rule: rules == rule for rule in _Rule}

    def _read(self) -> Tensor:
        parts: dict[torch.dtype, list[Tensor]] = {}
        for (module, key, buffer, _), length in zip(self._ruled, self._lengths, strict=True):
            now = getattr(module, key, None)  # a pass may have replaced it
            if now is None or now.numel() != length:
                raise ArgumentError(
                    f'the buffer {key} changes its shape, which only "first" allows'
                )
            parts.setdefault(buffer.dtype, []).append(now.detach().reshape(-1))
        return torch.cat([torch.cat(each).double() for each in parts.values()])

    def _write(self, values: Tensor) -> None:
        targets, sources, start = [], [], 0
        for dtype in dict.fromkeys(each.buffer.dtype for each in self._ruled):
            own = [each.buffer.data for each in self._ruled if each.buffer.dtype == dtype]
            lengths = [each.numel() for each in own]
            flat = values[start : (start := start + sum(lengths))]
            flat = (flat if dtype.is_floating_point else flat.round()).to(dtype)
            parts = zip(flat.split_with_sizes(lengths), own, strict=True)
            targets += own
            sources += [part if each.dim() == 1 else part.view(each.shape) for part, each in parts]
        private.copy_each(targets, sources)
        for module, key, buffer, _ in self._ruled:
            private.buffers_of(module)[key] = buffer

    @torch.no_grad()
    def take_batch(self, batch: int | None) -> None:
        """Count what a batch has written, unless it is a stand-in, and then undo that."""
        if batch is not None and batch == self._batches[0]:
            now = (private.buffers_of(each.module)[each.key] for each, _ in self._firsts)
            self._after_first = [each.detach().clone() for each in now]
        for each, start in self._firsts:
            _put(each, start)
        if not self._ruled:
            return
        if batch is not None:
            values, has, count = self._read(), self._has, len(self._batches)
            change = torch.where(values == self._start, 0, values - self._start)
            calls, before = change[self._counters].clamp(min=1), self._start[self._counters]
            place = self._batches.index(batch)
            weights = self._kept ** (calls * (count - 1 - place))  # which is 1 for other rules
            weights = torch.where(has[_Rule.MEAN], 1 / count, weights)
            plain = (before + calls) / (before + calls * count)
            change *= torch.where(has[_Rule.PLAIN_AVERAGE], plain, weights)
            if self._changes is None:
                self._total += change
            else:
                self._changes.append((batch, change))
        self._write(self._start)

    def _add_in_order(self, generation: Generation, own: list[tuple[int, Tensor]]) -> None:
        generation.confirm()
        generation.defer_confirmation()
        told = generation.world.group.allgather([(batch, each.cpu()) for batch, each in own])
        for _, change in sorted((each for pairs in told for each in pairs), key=lambda e: e[0]):
            self._total += change.to(generation.device)

    @torch.no_grad()
    def end(self, generation: Generation) -> str:
        """Give the buffers their new values. Return any that was written and has no rule."""
        if self._ruled and self._batches:
            if self._changes is not None:
                self._add_in_order(generation, self._changes)
            elif generation.size > 1:
                dist.all_reduce(self._total, group=generation.data)
            self._write(self._start + self._total)
        if self._firsts and self._batches:
            generation.confirm()
            generation.defer_confirmation()
            own = self._after_first and [each.cpu() for each in self._after_first]
            (values,) = filter(None, generation.world.group.allgather(own))
            for (each, _), value in zip(self._firsts, values, strict=True):
                _put(each, value)
        others, self._others = self._others, {}
        places = self._state.contents().buffers if others else {}
        for path, (buffer, writes, copy) in others.items():
            if path in places and _is_updated(buffer, *places[path], self._changes is not None):
                return path
            is_same = copy is None or torch.equal(as_bytes(buffer), as_bytes(copy))
            if private.write_count(buffer) != writes or not is_same:
                return path
        return ""
