"""Turns the backward passes of all tasks into the gradient of the global batch's mean loss."""

import contextlib
import functools
import math
import operator
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.integration import count_sums_not_finite
from groupcomm.torch import private
from groupcomm.torch.devices import Stopwatch
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.snapshot import CPU
from groupcomm.torch.state.tensors import are_same
from groupcomm.torch.training.buffer_rules import BufferRules
from groupcomm.torch.training.buffers import BufferSharing
from groupcomm.torch.training.exact.exchanges import GradientExchange
from groupcomm.torch.training.exact.sums import OrderedSums
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.gradients import LATE, LATE_AND_SPARSE, GradientSums
from groupcomm.torch.training.health.finiteness import add_up, are_finite
from groupcomm.torch.training.optimizer_checks import OptimizerReport
from groupcomm.torch.training.passes import Passes
from groupcomm.torch.training.reports import LoopReport, add_up_losses, add_up_weights
from groupcomm.torch.training.state import RunState


class Accumulation:
    """Runs the backward passes of one task's steps, and watches for those that bypass it."""

    _generation: Generation

    def __init__(self, state: RunState, buffer_rules: Mapping[str, str] | None) -> None:
        self._state = state
        self._rules = None if buffer_rules is None else BufferRules(state, buffer_rules)
        self.has_scaler = any(each.is_enabled() for each in self._list_scalers())
        self.gradient_sum: Tensor | None = None  # on the device: not finite if the gradient is not
        self.passes: Passes | None = None
        self.in_step = self.in_loop = False
        self._optimizer_steps: Counter[str] = Counter()
        self._in_backward = False
        self._sums: GradientSums | None = None
        self._ordered: OrderedSums | None = None  # in an exact run, in the place of those
        self._plain: list[nn.Parameter] = []
        self._sharded: list[nn.Parameter] = []
        self._numbers: dict[int, int] = {}  # of the plain parameters, by id
        self._hooks: dict[object, RemovableHandle] = {}  # by parameter, or by optimizer's name
        self._calls = 0  # of `backward` in this batch
        self._usual_calls, self._owners, self._steps = 1, -1, 0

    def enter(self, generation: Generation) -> None:
        """Go on in new process groups. A sharded model has only one set of those."""
        self._generation, self._buffers = generation, BufferSharing(self._state, generation)
        if self._state.is_sharded:
            self.passes = Passes(self._state, generation, self._check_backward)
        if self._sums and self._sums.is_in_use:  # abandoned work may still write its buckets
            self._sums = None
        self._ordered = None

    def reserve(self, *, is_exact: bool) -> None:
        """Take memory for the buckets and the gradients, so that the first step need not."""
        self._plain = self._state.parameters()
        if not is_exact:
            self._fit_buckets()
        gradients = [torch.zeros_like(p.detach()) for p in self._plain if p.requires_grad]
        del gradients  # the allocator keeps their memory for the real ones

    def _fit_buckets(self) -> GradientSums:
        modules = self._state.submodules() if self._plain else ()
        tables = {id(m.weight) for m in modules if vars(m).get("sparse") is True}
        numbers = {id(parameter): number for number, parameter in enumerate(self._plain)}
        dense = [n for n, p in enumerate(self._plain) if p.requires_grad and id(p) not in tables]
        if not self._sums or self._sums.bucketed != dense or numbers != self._numbers:
            self._sums, self._numbers = GradientSums(self._plain, dense), numbers
        return self._sums

    def _fit_slices(self) -> OrderedSums:
        parameters = self._plain + self._sharded
        if not (self._ordered and are_same(parameters, self._ordered.parameters)):
            self._ordered = OrderedSums(self._plain, self._sharded, self._generation)
        return self._ordered

    def begin_step(self) -> None:
        """Clear the gradients."""
        contents = self._state.checked_contents()
        self._plain, self._sharded = contents.plain, contents.sharded
        for parameter in contents.parameters:
            parameter.grad = None
        self._hook()
        self.in_step, self.in_loop = True, False
        self._optimizer_steps.clear()

    def _hook(self) -> None:
        for parameter in self._plain:
            if parameter.requires_grad and parameter not in self._hooks:
                hook = parameter.register_post_accumulate_grad_hook(self._note_gradient)  # type: ignore[no-untyped-call]
                self._hooks[parameter] = hook
        for name, optimizer in self._state.optimizers.items():
            if name not in self._hooks:
                note = functools.partial(self._note_optimizer_step, name)
                self._hooks[name] = optimizer.register_step_pre_hook(note)

    def release(self) -> None:
        """Take the hooks off, and let go of the buckets and the parameters, until the next step."""
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._sums, self._ordered, self._plain, self._sharded = None, None, [], []

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has been stepped in this step."""
        return bool(self._optimizer_steps)

    def forget_optimizer_steps(self) -> None:
        """Count only the steps from here on."""
        self._optimizer_steps.clear()

    def find_epsilon(self, losses: Sequence[Tensor] = ()) -> float:
        """Return the precision of the coarsest type in the step, or in these losses."""
        types = {loss.dtype for loss in (*losses, *(each for each, _ in self._losses))}
        types |= self.passes.types if self.passes else set()
        if torch.float32 in types and self._generation.device.type != "cpu":
            types.add(torch.float16)  # whose precision a GPU's float32 products may have
        return max((torch.finfo(each).eps for each in types if each.is_floating_point), default=0)

    def optimizer_report(self) -> OptimizerReport:
        """Return what all tasks' optimizers must have alike after this step."""
        owners = bytes(
            bool(optimizer.state.get(parameter))
            for optimizer in self._state.optimizers.values()
            for group in optimizer.param_groups
            for parameter in group["params"]
        )
        return dict(self._optimizer_steps), self._state.learning_rates(), zlib.crc32(owners)

    def is_check_due(self, report: OptimizerReport) -> bool:
        """Count a step. Return True when an optimizer has new state, and at doubling intervals."""
        before, self._owners = self._owners, report[2]
        self._steps = self._steps + 1 if before == self._owners else 1
        return self._steps.bit_count() == 1

    def begin_loop(
        self,
        batches: Sequence[int],
        unit: float,
        exchanges: Sequence[GradientExchange] | None,
        *,
        looks_closely: bool,
    ) -> None:
        """Start on a share of `batches`. `unit` is about what the step's weights will add up to.

        An exact run has `exchanges`. With `looks_closely`, `is_finite_so_far` may be called after
        each batch.
        """
        self._hook()
        self.restart_stopwatch()
        if exchanges is None:
            self._fit_buckets().begin(self._generation, lambda: self.stopwatch.stop())
        else:
            self._fit_slices().begin(exchanges)
        if self.passes:
            self.passes.begin(self._plain, looks_closely, self._ordered)
        if self._rules:
            self._rules.begin(batches, is_exact=bool(self._ordered))
        self._batches, self._unit, self._weight = len(batches), unit, 0.0
        self._looks_closely, self._overflows = looks_closely, count_sums_not_finite()
        self._kinds: set[bool] = set()
        self._losses: list[tuple[Tensor, float]] = []
        self.in_loop, self._marks = True, self._mark_gradients()

    def restart_stopwatch(self) -> None:
        """Time this task's batches from here."""
        self.stopwatch = Stopwatch(self._generation.device)

    def is_finite_so_far(self) -> bool:
        """Return whether the gradients of this task's own batches are finite."""
        is_finite = not self.passes or self.passes.are_gradients_finite
        held = self._ordered.held() if self._ordered else ()
        return is_finite and are_finite([*held, *(parameter.grad for parameter in self._plain)])

    def begin_batch(self, number: int, *, is_stand_in: bool, is_observed: bool) -> None:
        """Start on a batch. In an exact run, one that `is_observed` gets an entry in `digests`."""
        self._is_stand_in, self._is_compared = is_stand_in, is_observed and bool(self._ordered)
        if self._ordered:
            self._ordered.begin_batch(number, is_stand_in=is_stand_in, is_observed=is_observed)

    def end_batch(self, stage: int) -> None:
        """In an exact run, send the batch's gradient. This waits for the other tasks."""
        if self._ordered and (path := self._state.attributes.find_carried_buffer()):
            raise ConfigError(
                f"the forward pass carries the buffer {path} over from a task's earlier batches, "
                "as dynamic RoPE does, so the bits would depend on the number of tasks: compute "
                "it once when the module is made, or from each batch alone"
            )
        if self._ordered:
            self._ordered.end_batch(stage)
            self._marks = self._mark_gradients()

    @property
    def digests(self) -> dict[int, int]:
        """By batch, a hash of the gradient of each observed one that has given any."""
        return self._ordered.digests if self._ordered else {}

    @contextlib.contextmanager
    def batch(self, number: int, *, is_last: bool) -> Iterator[None]:
        """Surround the program's work on the batch that has been begun."""
        self._is_last, self._calls = is_last and not self._looks_closely, 0
        with self.passes.batch() if self.passes else contextlib.nullcontext():
            yield
            self._check_gradients_are_untouched()
        if self._ordered:  # before the rules put any buffer back
            self._state.attributes.note()
        self._usual_calls = self._calls or self._usual_calls
        if self._rules:
            self._rules.take_batch(None if self._is_stand_in else number)

    def backward(self, loss: Tensor, weight: Any, retain_graph: bool) -> None:
        """Add the gradient of one loss."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)[:200]
            raise ArgumentError(f"step.backward takes a tensor with one number, not {found}")
        amount = 1.0 if weight is None else float(weight)
        if not (0 <= amount < math.inf or self._is_stand_in):
            raise ArgumentError(f"a weight must be a finite number from 0 up, not {amount}")
        self._check_gradients_are_untouched()
        if self._ordered:
            self._ordered.begin_pass(self._calls)
        self._calls += 1
        if counts := bool(amount) and not self._is_stand_in:
            self._weight += amount
            self._losses.append((loss.detach(), amount))
        if not self._is_stand_in:
            self._kinds.add(weight is not None)
        is_real = counts or (self._is_compared and 0 < amount < math.inf)
        factor = amount / (self._batches if weight is None else self._unit) if is_real else 0.0
        with self._in_pass(self._is_last and self._calls >= self._usual_calls):
            if self.passes:
                scaled = loss * (factor * self._divisor)
                run = functools.partial(scaled.backward, retain_graph=retain_graph)
                self.passes.backward(
                    run, muted=not is_real, keeps_graph=retain_graph, counts=counts
                )
            elif is_real:
                (loss * factor).backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
        self._marks = self._mark_gradients()

    @property
    def _divisor(self) -> int:
        """What FSDP's reduction divides by, if the gradients go through it."""
        return self._generation.size if self.passes and not self._ordered else 1

    def plain_backward(self, weight: float, *, is_last: bool) -> AbstractContextManager[None]:
        """Let a framework make one batch's backward passes itself."""
        self._weight, self._calls = self._weight + weight, 0
        self._kinds.add(True)
        return self._in_pass(is_last and not self._looks_closely)

    def sharded_backward(self, loss: Tensor) -> None:
        """Inside `plain_backward`, make a backward pass of a sharded model."""
        assert self.passes
        is_real = not self._is_stand_in or self._is_compared
        if self._ordered:
            self._ordered.begin_pass(self._calls)
        self._calls += 1
        run = (loss * (is_real * self._divisor)).backward
        self.passes.backward(
            run, muted=not is_real, keeps_graph=False, counts=not self._is_stand_in
        )

    @contextlib.contextmanager
    def _in_pass(self, is_last: bool) -> Iterator[None]:
        self._in_backward = True
        if self._sums:
            # A muted pass would send no bucket between FSDP's calls, as the other tasks' do.
            self._sums.is_overlapping = is_last and not self.passes
        try:
            yield
        finally:
            self._in_backward = False
            if self._sums:
                self._sums.is_overlapping = False

    @property
    def is_summing(self) -> bool:
        """Whether the collective that is being called is one of those that sum the gradients."""
        is_in_fsdp = self.passes and self.passes.is_in_fsdp
        return bool(is_in_fsdp or (self._sums and self._sums.is_calling))

    def _mark_gradients(self) -> tuple[int, list[int | None]]:
        counts = private.gradients_write_counts(self._plain + self._sharded)
        return self.passes.imitations if self.passes else 0, counts

    def _check_gradients_are_untouched(self) -> None:
        (imitations, counts), self._marks = self._marks, self._mark_gradients()
        if imitations == self._marks[0] and counts != self._marks[1]:
            raise ConfigError(
                "the gradients were changed inside the loop over step.batches, where they are only "
                "partial sums: leave out zero_grad(), and clip after the loop"
            )

    def end_loop(self, source: int) -> LoopReport:
        """Sum the gradients and pass the `source` rank's buffers on. Return what to exchange."""
        generation, passes, sums = self._generation, self.passes, self._ordered or self._sums
        assert sums
        self.stopwatch.stop()
        if passes:
            passes.reshard()
        flags = sums.send_the_rest()
        flags += bytes(passes is not None and id(p) in passes.used for p in self._sharded)
        trained = self._sums.bucketed if self._sums else [p.requires_grad for p in self._plain]
        plan = zlib.crc32(repr((trained, passes and passes.route)).encode())
        unruled = self._rules.end(generation) if self._rules else ""
        outline = self._buffers.send(self._rules.ruled_paths if self._rules else (), source)
        # The report is a replicated step's vote.
        waits = not passes or self._looks_closely or bool(self._ordered)
        total, is_finite = self._add_up(waits=waits)
        terms = [(w, local(loss).item()) for loss, w in self._losses] if self._ordered else []
        own = self._weight, (*self._kinds,), flags, plan, outline, total, is_finite, unruled
        return LoopReport(*own, terms)

    def _add_up(self, *, waits: bool) -> tuple[float | None, bool]:
        """Return the weighted loss, and whether the gradient is finite.

        Unless this `waits` for an accelerator, both stay there, and it returns None and True.
        """
        generation = self._generation
        gradient = 0.0 if self.has_scaler else self._add_up_gradient()  # scalers expect overflows
        if generation.device.type == "cpu":
            if waits:
                generation.confirm()
            total = sum(weight * local(loss).item() for loss, weight in self._losses)
            return total, math.isfinite(gradient)
        self._totals = torch.zeros(2, dtype=torch.float64, device=generation.device)
        for loss, weight in self._losses:
            self._totals[0].add_(local(loss).reshape(()), alpha=weight)
        self._totals[1].add_(gradient)
        if not waits:
            return None, True
        generation.confirm()
        total, gradient = self._totals.tolist()
        return total, math.isfinite(gradient)

    def _add_up_gradient(self) -> Tensor | float:
        """Return a number that, on some task, is not finite if the summed gradient is not."""
        generation, late = self._generation, [parameter.grad for parameter in self._plain]
        if not self._sums:
            return add_up([*late, *(each.grad for each in self._sharded)], generation.device)
        is_counted = generation.data is generation.world and generation.device == CPU
        if self._looks_closely or self._overflows is None or not is_counted or generation.size == 1:
            shards = (parameter.grad for parameter in self._sharded)
            return add_up([*late, *self._sums.own_slices(), *shards], generation.device)
        if count_sums_not_finite() != self._overflows:
            return math.nan
        return add_up(late, CPU) if any(each is not None for each in late) else 0.0

    def average(self, reports: list[LoopReport]) -> tuple[Tensor | float, float, bool]:
        """Make every gradient the mean, given all tasks' reports.

        Return the mean loss, the sum of the weights if any, and whether that took further calls.
        """
        generation, self.gradient_sum = self._generation, None
        sums = self._ordered or self._sums
        assert sums
        is_weighted = any(True in report.kinds for report in reports)
        weight = add_up_weights(reports) if is_weighted else 0.0
        factor = self._unit / weight if weight else 1.0
        union = functools.reduce(operator.or_, (int.from_bytes(each.flags) for each in reports))
        flags, count = union.to_bytes(len(reports[0].flags)), len(self._plain)
        sums.finish(flags[:count], factor / self._divisor)
        for parameter, is_used in zip(self._sharded, flags[count:], strict=True):
            if not is_used:
                parameter.grad = None
            elif factor != 1 and parameter.grad is not None:
                local(parameter.grad).mul_(factor)
        outline = next((each.buffers for each in reports if each.buffers is not None), None)
        self._buffers.take(outline)
        self.in_loop = False
        divisor = (weight if is_weighted else self._batches) or math.nan  # no weight, no mean
        if reports[0].loss is None:
            dist.all_reduce(self._totals, group=generation.data)
            mean: Tensor | float = self._totals[0] / divisor
            self.gradient_sum = self._totals[1]
        else:
            mean = add_up_losses(reports) / divisor
        if len(scalers := self._list_scalers()) == 1 and scalers[0].is_enabled():
            scale = scalers[0].scale(torch.ones((), dtype=torch.float64, device=generation.device))
            mean = torch.div(mean, scale)  # `/` would multiply a float by the reciprocal
        has_late_sums = any(flag & (LATE | LATE_AND_SPARSE) for flag in set(flags[:count]))
        return mean, weight, has_late_sums or outline is not None

    def _list_scalers(self) -> list[torch.GradScaler]:
        return [part for part in self._state.parts.values() if isinstance(part, torch.GradScaler)]

    def _note_gradient(self, parameter: Tensor) -> None:
        if self.passes and self.passes.is_muted:
            return
        self._check_backward()
        if self._in_backward and self._sums:
            self._sums.note_gradient(self._numbers[id(parameter)])

    def _check_backward(self) -> None:
        if self.in_step and not self._in_backward:
            raise ConfigError(
                "call step.backward(loss) inside the loop over step.batches, and not "
                "loss.backward(), whose gradient would not be the global batch's mean"
            )

    def _note_optimizer_step(self, name: str, *_: object) -> None:
        if self.in_step and self.in_loop:
            raise ConfigError(
                f"{name}.step() was called inside the loop over step.batches, where the gradients "
                "are only this task's: call it after the loop"
            )
        self._optimizer_steps[name] += 1
