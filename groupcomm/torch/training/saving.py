"""Writes a run's checkpoints in the background, and has the tasks agree on how they went."""

import contextlib
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from torch import Tensor

from groupcomm.errors import ArgumentError
from groupcomm.log import WarningSchedule, log
from groupcomm.torch.state.checkpoints import explain_failure
from groupcomm.torch.state.snapshot import CPU, TensorSpec
from groupcomm.torch.training.folder import Folder
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.standing import Standings, WriteQueue

# Limits on the copies that wait for their turn. One is allowed, however large it is.
_MOST_WRITES, _MOST_BYTES = 8, 256 << 20
_QUICK_SECONDS, _NOTICE_SECONDS = 0.25, 30.0
_LEAD, _LARGE_BYTES = 5, 16 << 20  # a copy's memory is taken a fifth of the interval ahead


class _Outcome(NamedTuple):
    """How one task's part of one checkpoint has gone."""

    call: int  # the job's last call before it was started, which is alike on all its writers
    step: int
    writers: int  # that must all do their part
    problem: str = ""
    is_refusal: bool = False  # the state cannot be saved at all
    is_published: bool = False


class Saver:
    """One thread writes this task's parts, in turn. All members call `start` and `finish`."""

    def __init__(self, run: Run, folder: Folder) -> None:
        self._run, self.folder = run, folder
        self._thread = ThreadPoolExecutor(1, "groupcomm-checkpoints")
        self._writes: list[Future[_Outcome]] = []  # since the last `finish`
        self._rooms: Future[dict[TensorSpec, Tensor]] | None = None  # for the next copy
        self._has_looked = False  # ahead to that copy
        self.is_writer = False  # of the checkpoints, as of the latest step
        self._nbytes, self._latest_call = 0, -1
        self._was_unseen = False  # all parts of the checkpoint before were written, but never met
        self._began, self._took = 0.0, 0.0  # the write that is under way, and the one before it

    @property
    def token(self) -> str:
        """Alike on tasks that are known to share their folder."""
        return self.folder.storage.token or self._run.group.task

    @property
    def backlog(self) -> WriteQueue:
        """Whether this task is writing, and whether another checkpoint could wait behind that."""
        if all(write.done() for write in self._writes):
            return WriteQueue.NONE
        has_memory = (len(self._writes) + 1) * self._nbytes <= _MOST_BYTES
        if has_memory and len(self._writes) < _MOST_WRITES:
            return WriteQueue.SOME
        is_quick = has_memory and max(self._took, time.monotonic() - self._began) < _QUICK_SECONDS
        return WriteQueue.FULL if is_quick or self.folder.keeps_all else WriteQueue.TOO_SLOW

    def _list_writers(self, standings: Standings) -> Collection[str]:
        """One replica writes the shards, and one task of each folder writes a replicated model."""
        layout = self._run.progress.layout
        firsts = {standings[task].folder: task for task in reversed(layout.tasks)}
        is_sharded = self._run.progress.is_sharded
        return layout.tasks[: layout.shard_size] if is_sharded else firsts.values()

    def look_ahead(self, standings: Standings) -> None:
        """Shortly before a checkpoint, touch its memory: page faults cost more than the copy."""
        run, every = self._run, self._run.settings.checkpoint_every or 1
        is_near = 0 < -run.progress.step % every <= every // _LEAD and not self._has_looked
        self.is_writer = run.group.task in self._list_writers(standings)
        if not is_near or self.backlog or not self.is_writer:
            return
        self._has_looked = True
        if (snapshot := run.replica.built()[0].snapshot()).nbytes >= _LARGE_BYTES:
            self._rooms = self._thread.submit(_take_memory, snapshot.list_piece_specs())

    def start(self, standings: Standings, *, in_background: bool) -> None:
        """Begin a checkpoint of the present state: from a copy, or else here and now."""
        run, self._latest_call = self._run, self._call
        rooms, self._rooms, self._has_looked = self._rooms, None, False
        if run.group.task not in (writers := self._list_writers(standings)):
            return
        snapshot = run.replica.built()[0].snapshot()
        run.await_device()
        if in_background:
            snapshot = snapshot.clone_on_host(rooms.result() if rooms else None)
        write = self.folder.prepare_write(run, snapshot)
        self._nbytes = snapshot.nbytes
        plan = _Outcome(self._call, run.progress.step, len(writers))
        if in_background:
            self._began = self._began if self.backlog else time.monotonic()
            self._writes.append(self._thread.submit(self._write, plan, write))
        else:
            self._writes.append(done := Future[_Outcome]())
            done.set_result(self._write(plan, write))

    @property
    def _call(self) -> int:
        return self._run.handle.calls_completed

    def _write(self, plan: _Outcome, write: Callable[[], bool]) -> _Outcome:
        self._began = time.monotonic()
        try:
            return plan._replace(is_published=write())
        except ArgumentError as error:
            return plan._replace(problem=str(error), is_refusal=True)
        except Exception as error:
            return plan._replace(problem=explain_failure(self._run.group.task, plan.step, error))
        finally:
            self._took = time.monotonic() - self._began

    def finish(self) -> str | None:
        """Wait for all tasks' writes. Return what went wrong with the latest, if anything did.

        None says that a loss has cut it short.
        """
        run, own = self._run, list(map(tuple, self._await_writes()))
        token = self.token if run.group.task in run.progress.layout.tasks else None
        told = run.group.allgather((token, self._latest_call, self._was_unseen, own))
        self._writes, latest = [], max(call for _, call, *_ in told)
        outcomes = [(folder, _Outcome(*each)) for folder, *_, many in told for each in many]
        if refusals := [each.problem for _, each in outcomes if each.is_refusal]:
            raise ArgumentError(refusals[0])
        problems = {each.call: each.problem for _, each in outcomes if each.problem}
        for call in problems.keys() - {latest} if run.is_main else ():
            log.warning(problems[call])
        parts = [(folder, each) for folder, each in outcomes if each.call == latest]
        folders = {folder for folder, *_ in told} - {None}
        gap = self._find_gap(parts, folders)
        # An evicted writer that wakes up may have cleared the parts away, so one retry is due.
        self._was_unseen = bool(gap) and not any(was_unseen for _, _, was_unseen, _ in told)
        problem = problems.get(latest) or (None if self._was_unseen else gap)
        if parts and problem != "" and run.progress.is_sharded and run.is_main:
            with contextlib.suppress(Exception):  # the next checkpoint tries again
                self.folder.clear_shards(parts[0][1].step)
        return problem

    def _await_writes(self) -> list[_Outcome]:
        began, warnings = time.monotonic(), WarningSchedule(_NOTICE_SECONDS)
        while wait(self._writes, warnings.next - (time.monotonic() - began)).not_done:
            if warnings.is_due(waited := time.monotonic() - began):
                where = self.folder.storage.label
                log.warning(f"it has waited {waited:.0f} s for its checkpoint to reach {where}")
        return [write.result() for write in self._writes]

    def _find_gap(self, parts: list[tuple[str, _Outcome]], folders: set[str]) -> str | None:
        published = {folder for folder, each in parts if each.is_published}
        if not self._run.progress.is_sharded:
            return "" if published >= folders else None
        if published or not parts or len(parts) < parts[0][1].writers:
            return "" if published else None
        cause = "the tasks do not see each other's files, and a sharded model's must share a folder"
        return explain_failure("the run", parts[0][1].step, cause)

    def wait_alone(self) -> None:
        """Wait for this task's own writes, as before its process may end."""
        problems = [each.problem for each in self._await_writes()]
        if any(problems):
            log.warning(max(problems))


def _take_memory(specs: list[TensorSpec]) -> dict[TensorSpec, Tensor]:
    return {spec: spec.allocate(CPU).zero_() for spec in specs}
