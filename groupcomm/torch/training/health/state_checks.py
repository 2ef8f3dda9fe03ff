"""Says when the tasks compare their state, and acts on what they find."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from groupcomm.config.names import listing
from groupcomm.errors import StateDiverged
from groupcomm.integration import IncidentKind
from groupcomm.log import log
from groupcomm.torch.training.health.comparison import Comparison, ComparisonMemory, Dispute
from groupcomm.torch.training.standing import Intent, Proof, Standings

if TYPE_CHECKING:
    from groupcomm.torch.training.run import Run

_SHARE_OF_TIME = 0.001  # the other checks take most of the 1% that all may
_FIRST_STEPS = 3
_MOST_MISMATCHES = 3
_BY_PROGRAM = (
    "Most likely the program changes it by something that only one task knows, such as its own "
    "batches, its rank, step.is_main or the clock"
)
_BY_DEVICE = "Either that task's memory is faulty, or the program updates it by its own batches"


class StateChecks:
    """One task's schedule of comparisons, and its memory of earlier differences."""

    def __init__(self, is_exact: bool) -> None:
        self._memory = ComparisonMemory(is_exact=is_exact)
        self._mismatches, self._is_urgent = 0, False  # of an exact run's digests, in this step
        self._early_ones = _FIRST_STEPS
        self._due = 0.0
        self._culprits: set[str] = set()  # the tasks and the paths that have differed

    def is_due(self, intent: Intent) -> bool:
        """Return whether this task asks for a comparison."""
        is_time = self._memory.steps and (self._early_ones > 0 or time.monotonic() >= self._due)
        return self._is_urgent or bool(is_time and intent is Intent.STEP)

    def hurry(self) -> None:
        """Compare before anything else is done with the state."""
        self._is_urgent = True

    def are_alike(self, run: "Run", digests: Mapping[str, Sequence[int]]) -> bool:
        """Return whether an exact step may commit, given each task's `digest_weights`."""
        layout, odd = run.progress.layout, set[str]()
        circles = [(0, layout.tasks)]
        circles += [(1, layout.tasks[n :: layout.shard_size]) for n in range(layout.shard_size)]
        for part, tasks in circles:
            counts = Counter(digests[task][part] for task in tasks)
            odd.update(task for task in tasks if 2 * counts[digests[task][part]] <= len(tasks))
        if not odd:
            return True
        self._mismatches, self._is_urgent = self._mismatches + 1, True
        problem = f"the weights or moments of {listing(sorted(odd))} differ from another replica's"
        run.journal.note(IncidentKind.REPLICA, sorted(odd), problem, run.progress.step)
        if self._mismatches >= _MOST_MISMATCHES:
            run.save_and_stop(StateDiverged, f"{problem} in each attempt at a step. {_BY_DEVICE}")
        elif run.is_main:
            log.warning(f"{problem}, so step {run.progress.step} is repeated")
        return False

    def note_step(self, *, was_troubled: bool, is_replay: bool) -> None:
        """Count a step. A corrupt replica may be what has troubled it."""
        self._memory.steps += 1
        self._mismatches = self._mismatches if is_replay else 0
        self._early_ones = max(self._early_ones, was_troubled)

    def note_arrival(self) -> None:
        """Compare after each of the next steps, as after the first ones."""
        self._early_ones = _FIRST_STEPS

    def compare(self, run: "Run", standings: Standings) -> None:
        """Make the replicas alike, or stop the run. All of the job's members call this."""
        replica, me, layout = run.replica, run.group.task, run.progress.layout
        tasks = [task for task, each in standings.items() if each.can_compare]
        proven = [task for task in tasks if standings[task].proof == Proof.GIVEN] or tasks
        run.await_device()
        began = time.monotonic()
        entries, skipped = replica.list_compared() if me in tasks else (None, set[str]())
        comparison = Comparison(run.handle, entries, skipped, run.device, self._memory)
        has_replicas = len(layout.tasks) > layout.shard_size
        # Of two replicas of a shard, the one that has changed between steps is the wrong one.
        voters = [t for t in proven if not (run.settings.exact and standings[t].has_stale_mirror)]
        disputes = comparison.find_disputes(voters, has_replicas=has_replicas) if tasks[1:] else []
        is_refilled = any(each.repair for each in disputes)
        own = replica.find_spoilt_weight(comparison.live) if comparison.live else ""
        spoilt = comparison.gather("" if is_refilled else own)
        self._due = time.monotonic() + (time.monotonic() - began) / _SHARE_OF_TIME
        self._early_ones -= bool(self._memory.steps)
        self._memory.steps, self._is_urgent = 0, False
        for dispute in disputes:
            self._act_on(dispute, run, proven)
        if path := max(spoilt[task] for task in proven):
            run.stop_unsaved(StateDiverged, f"the weight {path} is not finite")
        if run.proof is Proof.SHADOWED:
            run.proof = Proof.GIVEN

    def compare_newcomers(self, run: "Run") -> None:
        """Before a sharded step commits: turn a newcomer away if its state differs."""
        layout = run.progress.layout
        memory = ComparisonMemory(is_exact=run.settings.exact)
        comparison = Comparison(
            run.active().world.handle, *run.replica.list_compared(), run.device, memory
        )
        proven = [task for task in layout.tasks if task not in run.newcomers]
        has_replicas = len(layout.tasks) > layout.shard_size
        for dispute in comparison.find_disputes(proven, has_replicas=has_replicas):
            if dispute.has_majority and run.group.task in run.newcomers:
                _turn_away(dispute, run)

    def _act_on(self, dispute: Dispute, run: "Run", proven: list[str]) -> None:
        far = {task: text for task, text in dispute.differences.items() if task in proven}
        problem = ""
        if far:
            text = next(iter(far.values()))
            path = text.partition(" (")[0]
            problem = f"{listing(far)} and {dispute.source} differ in {text}"
            cause = _BY_DEVICE if run.replica.is_weight(path) else _BY_PROGRAM
            repair = f", so {listing(far)} gets the majority's state" * dispute.has_majority
            suspects = [*far] if dispute.has_majority else [*far, dispute.source]
            run.journal.note(IncidentKind.REPLICA, suspects, problem + repair, run.progress.step)
            if not dispute.has_majority:
                run.stop_unsaved(StateDiverged, f"{problem}, and no majority is right. {cause}")
            if not self._culprits.isdisjoint([path, *far]):
                run.save_and_stop(StateDiverged, f"{problem}, and not for the first time. {cause}")
            elif run.is_main:
                log.warning(problem + repair)
            self._culprits |= {path, *far}
            self._early_ones = _FIRST_STEPS
        if run.group.task not in proven and _turn_away(dispute, run):
            run.replica.forget()
        elif dispute.repair and run.replica.has_state:
            dispute.repair()
            run.replica.note_repair()


def _turn_away(dispute: Dispute, run: "Run") -> bool:
    if text := dispute.differences.get(run.group.task):
        run.turn_away(f"after a step, it differs from {dispute.source} in {text}")
    return bool(text)
