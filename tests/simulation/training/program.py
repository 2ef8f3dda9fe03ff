"""Random training programs, made of the calls that the manual shows."""

from groupcomm.torch import Training
from tests.simulation.training.job import require

BATCHES, EXAMPLES = 3, 4  # in a step, and in an evaluation


class BatchError(Exception):
    pass


class Crash(Exception):
    pass


class Program:
    def __init__(self, random):
        def some_steps(chance):
            return {step for step in range(self.steps) if random.random() < chance}

        kind = random.choice(["replicated", "fsdp", "hsdp"])
        self.is_sharded, self.steps = kind != "replicated", random.randint(2, 5)
        self.options = {
            "shard_size": random.choice([1, 2, 2, 2, 3]) if kind == "hsdp" else None,
            "min_tasks": random.choice([None, None, None, 2]),
            "checkpoints": random.choice([None, "folder", "folder"]),
            "checkpoint_every": random.choice([1, 2, 2, 1000, 1000]),
            "keep_checkpoints": random.choice([2, 2, None]),
            "snapshot_every": random.choice([1, 1, 2, 3, 4]),
        }
        self.replays = self.is_sharded and self.options["snapshot_every"] > 1
        self.nbytes, self.writing_ticks = random.choice([1, 1 << 30]), random.choice([3, 30, 100])
        # Each loop has its `until`, and the call that follows it. The last may end with `break`.
        calls = ["", "evaluate", "state_dict", "barrier", "save"]
        ends = sorted({self.steps, min(self.steps, random.randint(1, 7))})
        ends[-1] += 10 * (random.random() < 0.3)
        self.loops = [(until, random.choice(calls)) for until in ends]
        self.asks_for_weights = random.random() < 0.7
        density = random.choice([0, 0.15, 0.3])
        self.above, self.below, self.gathers, self.edits, self.own_calls, self.saves = (
            some_steps(density) for _ in range(6)
        )
        self.schedules = some_steps(0.5)  # small state, which changes after the block
        if self.replays and random.random() < 0.8:  # the run would refuse them
            self.edits = set()
        # A batch that raises everywhere, a task on which one step does, and a crash of all tasks.
        self.poison = self._some_place(random, range(BATCHES))
        self.faulty = self._some_place(random, ["w0", "w1"])
        self.crash = self._some_place(random, ["before", "within", "after"])
        if self.crash:  # no run can foresee a change that the program has never made before
            self.edits.discard(self.crash[0])
        self.skips = random.random() < 0.5 and not self.faulty  # or a lone one would skip all
        self.options["on_bad_batch"] = "skip" if self.skips else "stop"
        if self.loops[-1][0] > self.steps:  # a resume from there would pass over the `break`
            self.saves.discard(self.steps - 1)
        self.edited_share = random.choice([0, 0, 0, 0.5])

    def _some_place(self, random, choices):
        place = random.randrange(self.steps), random.choice(choices)
        return place if random.random() < 0.12 else None

    def state(self, steps):
        """The weights and the small state after so many steps of one process."""
        return self.history(steps), steps + 100 * sum(step < steps for step in self.schedules)

    def may_be_unable_to_replay(self):
        """Whether it makes a call, or leaves its loop, after a step that takes no snapshot."""
        ends = {until for until, _ in self.loops}
        places = self.above | {step + 1 for step in self.below | self.gathers | self.saves}
        every = self.options["snapshot_every"]
        return self.replays and any(place % every for place in (places | {self.steps}) - ends)

    def history(self, steps):
        """What the weights are after so many steps of one process."""
        entries = []
        for step in range(steps):
            places = ((step, batch) for batch in range(BATCHES))
            entries += [tuple(each for each in places if each != self.poison)]
            entries += ["edit"] * (step in self.edits)
        return tuple(entries)

    def run(self, process, judge):
        def build(_):
            return {"is_sharded": self.is_sharded}

        sizes = {"global_batch": BATCHES, "micro_batch": 1}
        training = Training(build, range(9), **sizes, device="cpu", **self.options)
        process.task_run = training._run
        for until, call in self.loops:
            for step in training.steps(until):
                self._make_step(process, training, step, judge)
                if step.committed and step.number + 1 == self.steps < until:
                    break
            if call == "evaluate":
                judge.note_evaluation(training.evaluate(None, range(EXAMPLES)))
            elif call == "state_dict":
                judge.note_state(training.state_dict())
            elif call == "save" and self.options["checkpoints"]:
                training.save()
            elif call == "barrier":
                process.member.barrier()
        if self.asks_for_weights:
            judge.note_result(training.state_dict())

    def _may_crash(self, process, step, place):
        if self.crash == (step.number, place):
            process.has_crashed = True
            raise Crash

    def _make_step(self, process, training, step, judge):
        if step.number in self.above:
            judge.note_evaluation(training.evaluate(None, range(EXAMPLES)))
        with step:
            step.model.begun += 1
            for turn in step.batches:
                process.world.wait("computing")
                is_faulty = (step.number, process.name) == self.faulty and process is judge.faulty
                if turn[:2] == self.poison or is_faulty:
                    raise BatchError(*turn[:2])
                step.backward(turn)
            self._may_crash(process, step, "before")
            if step.number in self.own_calls:
                process.task_run.active().allgather(None, "the program's call")
            process.task_run.replica.accumulation.step_optimizer()
            self._may_crash(process, step, "within")
        process.member.has_missed_a_commit = (
            process.task_run.progress.step > step.number + step.committed
        )
        if process.task_run.progress.step > step.number and process.replica.mirrors:
            judge.note_sharded_step(process, step)
        if not step.committed:
            return
        judge.note_commit(process, step, step.model.history)
        self._may_crash(process, step, "after")
        if step.number in self.edits:
            step.model.history += ("edit",)
        step.model.begun += 100 * (step.number in self.schedules)
        if step.number in self.below:
            judge.note_evaluation(training.evaluate(None, range(EXAMPLES)))
        if step.number in self.saves and self.options["checkpoints"]:
            training.save()
        if step.number in self.gathers:
            state = training.state_dict(main_only=step.number % 2)
            require(bool(state) == (training.is_main or not step.number % 2), "the wrong takers")
            judge.note_state(state or (step.model.history, step.model.begun))
