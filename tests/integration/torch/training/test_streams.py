"""Each example of an `IterableDataset` is used once, through losses, newcomers and resumes."""

import random

import pytest
import torch
from torch.utils.data import IterableDataset

from groupcomm import ConfigError
from groupcomm.torch.training import preparation
from groupcomm.torch.training import run as runs
from tests import slow
from tests.cluster import die, tell
from tests.integration.torch.training.test_bad_batches import outcomes
from tests.integration.torch.training.test_checkpoints import collect_warnings
from tests.training_jobs import entries, hold, named, shard, training

LENGTH = 210  # ten steps and a half


class Numbers(IterableDataset):
    reads = 0

    def __iter__(self):
        for number in random.sample(range(LENGTH), LENGTH):
            self.reads += 1
            yield torch.tensor(number)


class Stateful(Numbers):
    def __init__(self, buffered=0):
        self.place, self.buffered = 0, buffered

    def __iter__(self):
        buffer = []  # which its state leaves out
        while self.place < LENGTH or buffer:
            while self.place < LENGTH and len(buffer) <= self.buffered:
                buffer.append(self.place)
                self.place, self.reads = self.place + 1, self.reads + 1
            yield torch.tensor(buffer.pop(random.randrange(len(buffer))))

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def counting(kind, stream, steps=100, fault=None, **options):
    def work(task):
        def build(mesh):
            model = torch.nn.Linear(2, 2)
            model.register_buffer("seen", torch.zeros(LENGTH))
            return entries(shard(model, mesh, kind))

        warnings = collect_warnings()
        run = training(kind, build, stream, buffers={"seen": "sum"}, **options)
        for step in run.steps(steps):
            with step:
                for numbers in step.batches:
                    step.model.seen[numbers] += 1
                    step.backward(step.model(torch.ones(2)).sum())
            if fault and step.committed:
                fault(task, step.number)
        return run.state_dict()["model"]["seen"].tolist(), stream.reads, warnings

    return work


@pytest.mark.parametrize(("kind", "every"), [("replicated", 1), ("fsdp", 4), slow("hsdp", 1)])
def test_each_example_counts_once_through_a_loss_and_a_newcomer(cluster, kind, every):
    def fault(task, step):
        if (task, step) == ("w1", 5):
            die()
        if (task, step) == ("w0", 7):
            hold()

    work = counting(kind, Numbers(), fault=fault, snapshot_every=every)
    first, *_ = cluster.start(3, work, join=named)
    first.event()
    newcomer = cluster.spawn("new", work, join=named)
    first.say()
    assert first.result()[0] == newcomer.result()[0] == [1] * LENGTH


def test_a_newcomer_reads_up_to_the_members_before_it_joins(cluster):
    class Watched(Numbers):
        def __iter__(self):
            for example in super().__iter__():
                if self.reads == 100 and not runs._latest:
                    tell("it has not joined")
                yield example

    def fault(task, step):
        if (task, step) == ("w0", 5):
            hold()

    def work(task):
        preparation._LEAST_PAUSE_SECONDS, preparation._SHARE_OF_TIME = 0, 1e9
        return counting("replicated", Watched(), fault=fault)(task)

    (first,) = cluster.start(1, work, join=named)
    first.event()
    newcomer = cluster.spawn("new", work, join=named)
    assert newcomer.event() == "it has not joined"
    first.say()
    assert newcomer.result()[0] == [1] * LENGTH


@pytest.mark.parametrize(
    ("kind", "stream", "rereads"),
    [
        ("replicated", Stateful(), False),
        ("fsdp", Stateful(), False),
        ("replicated", Stateful(buffered=16), True),
        ("replicated", Numbers(), True),
    ],
)
def test_a_resume_rereads_only_without_a_true_state(cluster, tmp_path, kind, stream, rereads):
    saving = {"checkpoints": tmp_path / "saved"}
    outcomes(cluster, 2, counting(kind, stream, 8, **saving))
    for seen, reads, warnings in outcomes(cluster, 3, counting(kind, stream, **saving)):
        assert seen == [1] * LENGTH and (reads >= LENGTH) == rereads
        assert ("shuffle buffer" in str(warnings)) == bool(getattr(stream, "buffered", 0))


def test_a_stream_that_is_cut_by_rank_is_refused(cluster):
    class Cut(Numbers):
        def __iter__(self):
            return iter(torch.arange(LENGTH)[torch.distributed.get_rank() :: 2])

    for error in outcomes(cluster, 2, counting("replicated", Cut())):
        assert isinstance(error, ConfigError) and "streams give different examples" in str(error)
