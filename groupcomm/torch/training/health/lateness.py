"""Tells the driver whether this task waits or works, and ends a task that hangs.

The driver evicts a task that others have waited for beyond a limit, since only it hears from all.
"""

import contextlib
import faulthandler
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from groupcomm.integration import GroupHandle, StepVitals
from groupcomm.interruptions import CannotContinue
from groupcomm.log import log
from groupcomm.runtime.settings import STACKS_SIGNAL
from groupcomm.torch import rescue
from groupcomm.torch.training.stacks import format_stack
from groupcomm.transport.resources import start_thread

_LEAST_SECONDS, _TIMES_THE_SLOWEST = 120.0, 10
_FIRST_STEPS = 3  # in which a task may compile
_EVICTION_SECONDS = 6.0  # that the driver needs, so the wait for a late task ends before calls do
_TICK_SECONDS = 0.25
_EXIT_SECONDS = 2.0  # for an evicted task to go on by itself
_NOTICE_SECONDS = 10.0  # from a notice to all tasks to a rescue, if they cannot save together
_STANDARD_ERROR = 2
_STACK_SECONDS, _TIMES_FOR_STACK = 5.0, 3


class StepWatchdog:
    """Counts time in ticks of its own thread, so that a job that is paused whole is never late."""

    _job: GroupHandle

    def __init__(self, step_timeout: float | None) -> None:
        self._given, self._slowest, self._steps = step_timeout, 0.0, 0
        self.holders: Callable[[], tuple[str, ...] | None] = lambda: None  # None: it accuses nobody
        self.save_between_steps: Callable[[], Callable[[], bool] | None] = lambda: None
        self.bad_batch = ""  # names a batch that has hung another task, while this one is in it
        self.is_in_batches = self.is_deciding = self.has_waited_too_long = False
        self.is_spare, self._longest_wait = False, 0.0
        self._stack, self._stack_due = [""], 0.0  # the readings of one delay
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._began: float | None = None
        self._signs_of_life = 0
        self._is_waiting: dict[int, bool] = {}  # by thread; it overrules what the calls say
        self._waited = self._in_step = self._stuck = self._noticed = 0.0

    def watch(self, job: GroupHandle, *, saves_in_batches: bool) -> None:
        """Start on a membership. With `saves_in_batches`, a rescue may run beside the passes."""
        self._job, self._saves_in_batches = job, saves_in_batches
        self._training_thread = threading.get_ident()
        job.set_timeout(max(job.settings.policy.timeout, self.least_timeout))
        faulthandler.register(STACKS_SIGNAL, _STANDARD_ERROR)
        own = weakref.ref(self)
        job.report_steps(lambda: each._read() if (each := own()) else StepVitals())
        self.stop()
        self._stopped = stopped = threading.Event()
        self._thread = start_thread("groupcomm-steps", lambda: _keep_ticking(own, stopped))

    def stop(self) -> None:
        """Undo `watch`."""
        self._stopped.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    @property
    def least_timeout(self) -> float:
        """What the job's calls must be allowed, if a limit on a step was given."""
        return self._given + _EVICTION_SECONDS if self._given else 0.0

    @property
    def is_early(self) -> bool:
        """Whether these are the first steps in the present process groups."""
        return self._steps < _FIRST_STEPS

    @property
    def timeout(self) -> float:
        """The longest wait for any task, wherever it is."""
        whole = min(self._job.settings.policy.timeout, 1e9)
        return max(whole - _EVICTION_SECONDS, min(whole, self._given or whole / 3))

    @property
    def limit(self) -> float:
        """The longest wait for a task that is in a step."""
        usual = self._given or max(_LEAST_SECONDS, _TIMES_THE_SLOWEST * self._slowest)
        return self.timeout if self.is_early else min(usual, self.timeout)

    @property
    def limit_on_device(self) -> float:
        """The longest wait for this task's device, as far as the step sets one."""
        return self.limit if self._began is not None and self._job.group.size > 1 else math.inf

    # The training thread

    def note_rebuild(self) -> None:
        """Let the next steps take as long as a call may."""
        self._steps = 0

    def begin_step(self) -> None:
        """From here on the shorter limit applies."""
        self._began, self._in_step, self.has_waited_too_long = time.monotonic(), 0.0, False
        self.note_life()

    def take_longest_wait(self) -> float:
        """Return the longest wait for other tasks since the last call."""
        longest, self._longest_wait = self._longest_wait, 0.0
        return longest

    def note_life(self) -> None:
        """Note that the step has got further."""
        self._signs_of_life += 1

    def end_step(self, *, stands: bool = False) -> None:
        """Undo `begin_step`."""
        if stands and self._began is not None:
            self._slowest = max(self._slowest, time.monotonic() - self._began)
            self._steps += 1
        self._began, self.bad_batch = None, ""
        self.end_batches()

    def end_batches(self) -> None:
        """The state may change from here on, so a rescue that is under way must end first."""
        if self.is_in_batches:
            self.is_in_batches = False
            rescue.await_saving()

    @contextlib.contextmanager
    def counting_as(self, *, waiting: bool) -> Iterator[None]:
        """Have the block count as a wait for the other tasks, or as none."""
        self._is_waiting[threading.get_ident()] = waiting
        try:
            yield
        finally:
            del self._is_waiting[threading.get_ident()]

    # The other threads

    def _find_wait(self) -> float | None:
        """Return what stays the same for the length of one wait, or None if there is no wait."""
        if not (said := list(self._is_waiting.values())):
            return rescue.waiting_since()
        return 0.0 if all(said) else None

    def _read(self) -> StepVitals:
        waited = 0.0 if self._find_wait() is None else max(self._waited, 1e-3)
        in_step = 0.0 if self._began is None else max(self._in_step, 1e-3)
        if (holders := self.holders() if waited >= 1 else None) is None:
            stack = "" if waited else self._stack[-1]
            return StepVitals(waited, in_step, stack=stack, is_spare=self.is_spare)
        self.has_waited_too_long |= waited >= self.limit
        return StepVitals(waited, in_step, self.limit, self.timeout, holders)

    def _follow_stack(self, is_waiting: bool) -> None:
        """Keep the training thread's stack while that takes far longer than any earlier step."""
        usual = max(_STACK_SECONDS, _TIMES_FOR_STACK * self._slowest)
        seconds = max(self._stuck, 0.0 if self._began is None else self._in_step)
        if is_waiting or seconds < min(usual, self.limit):
            self._stack, self._stack_due = [""], 0.0
        elif seconds >= self._stack_due:
            # Source lines come from files, and a dead file server may be the cause of the hang.
            self._stack_due, box, thread = 1.25 * seconds, self._stack, self._training_thread
            with contextlib.suppress(CannotContinue):
                start_thread("groupcomm-stack", lambda: box.append(format_stack(thread)))

    def _find_place(self) -> tuple[float | None, int, int]:
        return self._find_wait(), self._signs_of_life, self._job.calls_begun

    def _tick(self, before: tuple[float | None, int, int], seconds: float) -> None:
        now, job, stuck = self._find_place(), self._job, self._stuck
        is_waiting = now[0] is not None
        self._waited = self._waited + seconds if is_waiting and now[0] == before[0] else 0.0
        self._in_step, self._longest_wait = (
            self._in_step + seconds,
            max(self._longest_wait, self._waited),
        )
        is_stuck = now == before and not is_waiting and self.holders() is not None
        self._stuck = stuck + seconds if is_stuck else 0.0
        self._follow_stack(is_waiting)
        limit = self.timeout if self._began is None else self.limit
        if stuck < limit <= self._stuck:
            self._print_stacks(f"{job.task} has got no further for {self._stuck:.0f} s")
        if job.was_late and not is_waiting:
            self._exit_if_stuck(f"it was evicted: {job.dismissal}", has_printed=stuck >= limit)
        elif self._is_hopeless():
            rescue.save_now(lambda: self.is_in_batches)
            where = f", in {self.bad_batch}" * bool(self.bad_batch)
            self._exit(f"its step has got no further for {self._stuck:.0f} s{where}")
        self._noticed += seconds * (job.are_all_retiring and not self.is_deciding)
        if self._noticed >= _NOTICE_SECONDS:
            save = self.save_between_steps()
            if (save and not is_waiting and save()) or rescue.save_now(self._may_save_beside_step):
                self._noticed = -math.inf

    def _may_save_beside_step(self) -> bool:
        return self.is_in_batches and self._saves_in_batches

    def _is_hopeless(self) -> bool:
        """With nobody waiting, nobody is evicted. A process of its own may be in a debugger."""
        is_known = not self.is_early or bool(self.bad_batch)
        whole = max(self._job.settings.policy.timeout, _TIMES_THE_SLOWEST * self._slowest)
        is_overdue = self._began is not None and self._stuck >= whole + _EVICTION_SECONDS
        return is_known and is_overdue and bool(self._job.settings.drivers)

    def _print_stacks(self, problem: str) -> None:
        log.warning(f"{problem}. Its threads are at:")
        sys.stderr.flush()
        faulthandler.dump_traceback(_STANDARD_ERROR)

    def _exit_if_stuck(self, reason: str, *, has_printed: bool) -> None:
        job = self._job
        if not has_printed:
            self._print_stacks(f"{job.task} is late")
        if not (self._stopped.wait(_EXIT_SECONDS) or job.ended):
            self._exit(reason)

    def _exit(self, reason: str) -> None:
        """Nothing can be raised in a thread that hangs."""
        job = self._job
        log.error(f"{job.task} ends its process, because {reason}")
        os._exit(job.exit_code or 1 if job.is_retiring else 1)


def _keep_ticking(reference: "weakref.ref[StepWatchdog]", stopped: threading.Event) -> None:
    """Hold the watchdog only during a tick, as it would keep a finished run's model alive."""
    place: tuple[float | None, int, int] = None, -1, -1
    while True:
        began = time.monotonic()
        if stopped.wait(_TICK_SECONDS) or not (watchdog := reference()) or watchdog._job.ended:
            return
        now = watchdog._find_place()
        watchdog._tick(place, min(time.monotonic() - began, 4 * _TICK_SECONDS))
        place, watchdog = now, None
