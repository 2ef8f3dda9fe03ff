"""Moves a run to a new layout: new process groups, and the committed state on each of its tasks.

Until the last vote, every task keeps the state that it had. So a loss only means starting over.
"""

import itertools
from typing import Any

from groupcomm.errors import (
    ArgumentError,
    CollectiveMismatch,
    MembershipChanged,
    StateLost,
)
from groupcomm.log import log
from groupcomm.torch import rescue
from groupcomm.torch.devices import free_cached_memory
from groupcomm.torch.state.mirrors import Mirrors, checksum
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.training.dealing import Balancer
from groupcomm.torch.training.decision import Fail, Rebuild, check_alike
from groupcomm.torch.training.exact.platform import warn_of_platform
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.layout import assign_mirrors
from groupcomm.torch.training.mirroring import send_to_mirrors
from groupcomm.torch.training.recovery import Finding, choose_restart, holders_of_shards
from groupcomm.torch.training.resuming import follow_stamp
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.saving import Saver
from groupcomm.torch.training.standing import LastSave, RunProgress, Standings

_CANNOT_REPLAY = (
    "a task was lost before the steps since the last snapshot had reached their mirrors, and they "
    "can be replayed only from the top of the loop that made them. Call evaluate(), state_dict() "
    "and save(), or leave the loop, only after steps that take a snapshot: choose a snapshot_every "
    "that divides their interval, and test step.committed first"
)
_CUT_SHORT = (
    "the checkpoint was written when the program left its loop's body after step {}, so the run "
    "goes on without the rest of that body"
)


class RebuildAttempt:
    """All members make one together."""

    def __init__(self, run: Run, standings: Standings, order: Rebuild, saver: Saver | None) -> None:
        self._run, self._standings, self._order, self._saver = run, standings, order, saver
        self._replica, self._progress = run.replica, run.progress
        self._layout = layout = order.layout
        self._is_active = run.group.task in layout.tasks
        self._notices, self._is_fresh = list[str](), False
        self._mirrored: tuple[Mirrors, Snapshot] | None = None
        self._records: dict[int, Snapshot] = {}  # for a replay
        self._has_lost_steps = False

    def make(self) -> None:
        """Change `run.progress` if it succeeds. Raises if a loss stops one of the job's calls."""
        run, layout, number = self._run, self._layout, self._run.handle.calls_completed
        if (is_sharded := self._connect_and_build()) is None:
            return
        received, own_checksum = self._fetch_shard() if is_sharded else None, None
        if not is_sharded:
            self._fill_replicas()
        with run.noting_loss() as trouble:  # none of the job's own calls may be in here
            if is_sharded and self._is_active:
                own_checksum = self._mirror(received)
        own = self._progress, own_checksum, self._offer_journal()
        if (outcomes := run.vote(own, trouble=bool(trouble), tasks=layout.tasks)) is None:
            return
        self._check_replicas_are_alike([each for _, each, _ in outcomes.values()])
        progress = RunProgress.received(outcomes[layout.tasks[0]][0])
        run.progress = progress._replace(generation=number, layout=layout, is_sharded=is_sharded)
        if len(layout.tasks) == 1 < len(self._standings[layout.tasks[0]].progress.layout.tasks):
            self._owe_checkpoint_if_in_doubt()
        self._take_journal([journal for *_, journal in outcomes.values() if journal])
        self._commit(is_sharded)
        if self._has_lost_steps:
            run.save_and_stop(StateLost, _CANNOT_REPLAY)

    def _offer_journal(self) -> tuple[Any, ...] | None:
        """Only a task that has trained until now has the whole record."""
        run, earlier = self._run, self._run.progress.layout.tasks
        trained = (t for t in self._layout.tasks if t in earlier and self._standings[t].has_state)
        members = (task for task in self._layout.tasks if not self._standings[task].is_behind)
        source = next(itertools.chain(trained, members), None)
        return run.journal.export() if source == run.group.task else None

    def _take_journal(self, offered: list[Any]) -> None:
        run = self._run
        for each in offered:
            run.journal.adopt(each)
        run.journal.go_on_from(run.progress.step)
        run.journal.tasks, run.journal.slow_task = self._layout.tasks, ""

    def _owe_checkpoint_if_in_doubt(self) -> None:
        """The last task may not be able to save as it leaves, if its program makes late changes."""
        run = self._run
        is_done = run.progress.last_save == LastSave.DONE and run.progress.saved < run.progress.step
        if self._is_active and is_done and run.late_changes.has_seen_any:
            run.progress = run.progress._replace(last_save=LastSave.CUT_SHORT.value)

    def _connect_and_build(self) -> bool | None:
        """Return whether the model is sharded, or None if the attempt has failed."""
        run, replica, layout = self._run, self._replica, self._layout
        run.close_generation()
        run.generation = None
        run.await_device()
        if run.progress.is_sharded:
            run.late_changes.release()
        replica.drop_sharded_model()
        free_cached_memory(run.device)  # the backend cannot use what torch's allocator holds
        with run.noting_loss() as trouble:
            if self._is_active:
                run.generation = Generation(
                    run.job, layout, run.settings.backend, run.device, run.watchdog
                )
                with rescue.waiting():
                    run.generation.connect(two_dimensions=run.settings.shard_size is not None)
                replica.enter(run.generation)
        own = replica.outline, bool(replica.state and replica.state.is_sharded)
        if (builds := run.vote(own, trouble=bool(trouble), tasks=layout.tasks)) is None:
            return None
        if not self._are_builds_alike({task: outline for task, (outline, _) in builds.items()}):
            return None
        is_sharded: bool = builds[layout.tasks[0]][1]
        if run.settings.shard_size and not is_sharded:
            raise ArgumentError(
                "Training was given a shard_size, but build has sharded nothing: call "
                "fully_shard(module, mesh=mesh) in it"
            )
        return is_sharded

    def _are_builds_alike(self, outlines: dict[str, list[str]]) -> bool:
        def explain(first: str, other: str) -> CollectiveMismatch:
            pairs = itertools.zip_longest(outlines[first], outlines[other], fillvalue="nothing")
            expected, found = next(pair for pair in pairs if pair[0] != pair[1])
            return CollectiveMismatch(
                f"build gave the tasks different states: {first} has {expected}, where {other} "
                f"has {found}",
                {first: expected, other: found},
            )

        action = check_alike(self._standings, self._run.group.task, outlines, explain)
        if isinstance(action, Fail):
            raise action.error
        return action is None

    def _commit(self, is_sharded: bool) -> None:
        run, replica = self._run, self._replica
        run.balancer = Balancer(len(self._layout.tasks))
        run.watchdog.note_rebuild()
        if self._is_active:
            replica.has_state, replica.is_spoilt, replica.has_stale_mirror = True, False, False
        if self._mirrored:
            replica.mirrors, live = self._mirrored
            replica.replay.records = self._records
            run.commit_snapshot(live)
        elif is_sharded:
            replica.forget()
        replica.has_begun_resuming = False
        replica.forward_references(keeps_values=not self._order.may_go_back)
        for notice in filter(None, self._notices) if self._run.is_main else ():
            log.warning(notice)

    def _fill_replicas(self) -> None:
        """Give every task of the layout the whole state."""
        run, replica, me = self._run, self._replica, self._run.group.task
        holders, own = [t for t, each in self._standings.items() if each.has_state], None
        if not holders and (found := self._find_checkpoint(is_sharded=False)):
            holders, own = [found[0]], self._resume(found[1]) if found[0] == me else None
        elif not holders:
            holders = [self._layout.tasks[0]]
            if holders[0] == me:
                replica.initialize()
        takers = [task for task in self._layout.tasks if task not in holders]
        # If a fresh start loses its source, another task's first values must still be whole.
        received = replica.replicate(run.handle, own, holders[0], takers, not self._is_fresh)
        if received:
            if replica.rollback and self._standings[holders[0]].has_state:
                replica.rollback.is_on_trial = False  # if it cannot undo a step, members refill it
            if replica.has_begun_resuming:
                replica.built()[0].move_entries_to_device()
            self._note_stamp(received)

    def _fetch_shard(self) -> Snapshot | None:
        """Load this task's shard, unless the run starts afresh. Return what other tasks sent."""
        run = self._run
        holders = holders_of_shards(self._standings, self._progress.layout.shard_size)
        if holders and all(holders):
            self._go_back_to_snapshot(holders[0][0])
            return self._replica.reshard(run.handle, holders, self._layout)
        if (found := self._find_checkpoint(is_sharded=True)) and self._is_active:
            self._resume(found[1])
        return None

    def _go_back_to_snapshot(self, source: str) -> None:
        """Give the new layout's tasks the records of any steps that are to be replayed."""
        progress, reach = self._progress, self._standings[source].replay_reach
        self._progress = progress._replace(step=progress.snapshot_step)
        self._has_lost_steps = progress.lacks_snapshot and not self._order.may_replay
        if self._has_lost_steps:
            return
        takers = [task for task in self._layout.tasks if not self._standings[task].shards]
        steps = range(progress.snapshot_step + 1, reach + 1)
        self._records = self._replica.share_records(self._run.handle, steps, source, takers)

    def _mirror(self, received: Snapshot | None) -> int | None:
        """Send the shard to its mirror. On a fresh start, return a checksum for other replicas."""
        run, layout = self._run, self._layout
        if self._is_fresh:
            self._replica.initialize()
        hosts = {task: standing.host for task, standing in self._standings.items()}
        mirrors = self._replica.make_mirrors(run.active(), assign_mirrors(layout, hosts), received)
        live = send_to_mirrors(self._replica.built()[0], run.active(), mirrors)
        self._mirrored = mirrors, live
        return checksum(live) if self._is_fresh and len(layout.tasks) > layout.shard_size else None

    def _look_in_folders(self, *, is_sharded: bool) -> dict[str, Finding]:
        """One task looks in each folder, as that may take reading a whole checkpoint."""
        run, replica, token, newest = self._run, self._replica, None, None
        if saver := self._saver:
            self._notices.append(saver.finish() or "")
            token = saver.folder.storage.read_token()
            told = run.group.allgather(token, on_failure="raise")
            tokens = dict(zip(run.group.members, told, strict=True))
            if not token or run.group.task == next(
                (t for t in self._layout.tasks if tokens.get(t) == token), ""
            ):
                newest = saver.folder.newest(is_sharded=is_sharded)
        own = Finding(*newest or (-1, ""), token, replica.loss_of_state, replica.has_begun_resuming)
        told = run.group.allgather(own, on_failure="raise")
        if lost := tuple(set(self._layout.tasks) - set(run.group.members)):
            raise MembershipChanged("a task was lost while the run looked for a checkpoint", lost)
        return {task: Finding(*each) for task, each in zip(run.group.members, told, strict=True)}

    def _find_checkpoint(self, *, is_sharded: bool) -> tuple[str, str] | None:
        """Return who has the newest checkpoint, and its name. None is a fresh start."""
        run, replica = self._run, self._replica
        findings = self._look_in_folders(is_sharded=is_sharded)
        source, step, notice = choose_restart(
            findings,
            self._standings,
            self._progress,
            is_sharded=is_sharded,
            may_go_back=self._order.may_go_back,
        )
        self._notices.append(notice)
        if source is None:
            self._progress, self._is_fresh = RunProgress.at_start(run.settings.global_batch), True
            return None
        self._progress = self._progress._replace(
            step=step, saved=step, last_save=LastSave.DONE.value, snapshot_step=step, losses=()
        )
        replica.has_begun_resuming = True
        return source, findings[source].name

    def _resume(self, name: str) -> Snapshot:
        assert self._saver
        snapshot = self._saver.folder.load(self._run, name)
        self._replica.restore(snapshot)
        self._replica.built()[0].move_entries_to_device()
        self._note_stamp(snapshot)
        return snapshot

    def _note_stamp(self, snapshot: Snapshot) -> None:
        self._progress, warning = follow_stamp(snapshot, self._run.settings, self._progress)
        if self._run.stream:
            self._run.stream.offer_mark(snapshot.skeleton.get("stream") or b"")
        if snapshot.skeleton.get("cut_short"):
            self._notices.append(_CUT_SHORT.format(snapshot.skeleton["step"] - 1))
        self._notices.append(
            warn_of_platform(snapshot.skeleton.get("platform"), self._run.platform)
        )
        if "training" in snapshot.skeleton:
            self._notices += warning, self._replica.built()[0].name_overrides()

    def _check_replicas_are_alike(self, checksums: list[int | None]) -> None:
        width = self._layout.shard_size
        if any(each != checksums[rank % width] for rank, each in enumerate(checksums)):
            raise CollectiveMismatch(
                "build or init gave the replicas different weights: draw only from the global "
                "generators of torch, NumPy and Python, which Training seeds"
            )
