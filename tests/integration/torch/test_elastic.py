import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
from collections import Counter, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import groupcomm
from groupcomm.torch import DiLoCo, Elastic, ElasticSampler, LocalSGD
from tests import ROOT, slow
from tests.cluster import COMMAND, caught, die, hear, tell, until
from tests.torch_tasks import data, network, stock_world, weights


def trainer(seed=0):
    model = network(seed)
    model.append(nn.Linear(1, 16).double()).append(nn.Linear(16, 16).double())
    model[-1].weight = model[2].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6], 0.5)
    return model, optimizer, scheduler


def run_steps(last, seed=0, at_step=lambda _: None, **options):
    """All tasks see the same data, so the outcome does not depend on who takes part."""
    model, optimizer, scheduler = trainer(seed)
    elastic = Elastic(model, optimizer=optimizer, scheduler=scheduler, **options)
    first = elastic.step
    for step in elastic.steps(last):
        at_step(step)
        optimizer.zero_grad()
        elastic(data(step)).square().mean().backward()
        optimizer.step()
        scheduler.step()
    assert model[-1].weight is model[2].weight
    return first, weights(model)


def undisturbed(steps):
    model, optimizer, scheduler = trainer()
    for step in range(steps):
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return weights(model)


def test_newcomers_take_over_from_the_founders(cluster):
    def founder(group):
        last = {"w0": 2, "w1": 5}[group.task]
        run_steps(9, at_step=lambda step: step == last and die(), min_tasks=2)

    def newcomer(_):
        return run_steps(9, seed=7, min_tasks=2)

    cluster.start(2, founder, join=stock_world)
    newcomers = []
    for lost, name in (("w0", "w2"), ("w1", "w3")):
        cluster.await_state(lost, "failed")
        newcomers.append(cluster.spawn(name, newcomer, join=stock_world))
    (first, one), (second, other) = (worker.result() for worker in newcomers)
    assert (first, second) == (3, 6) and np.array_equal(one, other)
    assert np.allclose(one, undisturbed(9))


def test_a_run_resumes_from_the_newest_checkpoint_that_any_member_has(cluster, tmp_path):
    def task(group, last):
        return run_steps(last, checkpoints=tmp_path / group.task, checkpoint_every=2)

    cluster.run(2, lambda group: task(group, 7), join=stock_world)
    assert sorted(path.name for path in (tmp_path / "w1").glob("*.pt")) == [
        "step-000000004.pt",
        "step-000000006.pt",
    ]
    damaged = tmp_path / "w0" / "step-000000006.pt"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    for first, found in cluster.run(3, lambda group: task(group, 9), join=stock_world):
        assert first == 6 and np.allclose(found, undisturbed(9))


def test_a_folder_of_damaged_checkpoints_is_no_fresh_start(cluster, tmp_path):
    (tmp_path / "step-000000002.pt").write_bytes(b"PK")
    (error,) = cluster.run(
        1, lambda _: caught(run_steps, 3, checkpoints=tmp_path), join=stock_world
    )
    assert isinstance(error, groupcomm.ConfigError) and "damaged" in str(error)


def test_a_checkpoint_of_format_1_opens(cluster, tmp_path):
    shutil.copy(ROOT / "tests" / "fixtures" / "checkpoint-1.pt", tmp_path / "step-4.pt")
    ((first, found),) = cluster.run(
        1, lambda _: run_steps(9, checkpoints=tmp_path), join=stock_world
    )
    assert first == 4 and np.allclose(found, undisturbed(9))


def test_state_that_could_not_be_sent_is_refused_at_once(cluster, tmp_path):
    def task(_):
        notes = {}

        def spoil(step):
            notes["best"] = [step, (lambda: 0) if step == 2 else None]

        at_first = caught(Elastic, network(), notes={"path": tmp_path})
        return (
            str(at_first),
            str(caught(run_steps, 9, at_step=spoil, notes=notes)),
            notes["best"][0],
        )

    ((at_first, later, step),) = cluster.run(1, task, join=stock_world)
    assert "notes['path'] is a pathlib" in at_first and "PosixPath" in at_first
    assert "notes['best'][1] cannot be saved" in later and step == 2


def test_a_second_elastic_starts_alike_and_what_is_unfrozen_is_averaged(cluster):
    def task(group):
        run_steps(1)
        model = network(group.rank)
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        elastic = Elastic(model, optimizer=optimizer)
        for step in elastic.steps(3):
            model[0].requires_grad_(step > 0)
            optimizer.zero_grad()
            elastic(data(group.rank, step)).square().mean().backward()
            optimizer.step()
        return weights(model)

    assert np.array_equal(*cluster.run(2, task, join=stock_world))


def test_a_save_inside_a_step_counts_it_and_outlives_its_writer(cluster, tmp_path):
    def task(group):
        model, optimizer, scheduler = trainer()
        elastic = Elastic(model, optimizer=optimizer, scheduler=scheduler, checkpoints=tmp_path)
        for step in elastic.steps(9):
            optimizer.zero_grad()
            elastic(data(step)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if step == 4:
                os.fsync = (lambda _: die()) if group.task == "w0" else os.fsync
                elastic.save()
        return elastic.step

    assert cluster.run(2, task, without=[0], join=stock_world) == [9]
    ((first, found),) = cluster.run(
        1, lambda _: run_steps(9, checkpoints=tmp_path), join=stock_world
    )
    assert first == 5 and np.allclose(found, undisturbed(9))


def test_what_would_not_be_averaged_is_refused(cluster):
    def bypass():
        model, optimizer, _ = trainer()
        for step in Elastic(model, optimizer=optimizer).steps(2):
            model(data(step)).sum().backward()
            optimizer.step()

    def task(_):
        return caught(bypass), caught(Elastic, network(), optimizer=trainer()[1])

    ((bypassed, foreign),) = cluster.run(1, task, join=stock_world)
    assert "never called" in str(bypassed) and "not the model's" in str(foreign)


def test_no_newcomer_enters_while_gradients_accumulate(cluster):
    def task(group):
        model, found = Tally(1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        elastic = Elastic(model, optimizer=optimizer)
        for step in elastic.steps(8):
            if step == 1:
                tell()
                until(group.topology_changes)
            elastic([0]).sum().backward()
            if step % 4 == 3:
                found.append(model.seen.grad.item())
                optimizer.step()
                optimizer.zero_grad()
        return found

    founder = cluster.spawn("w0", task, join=stock_world)
    founder.event()
    assert (cluster.spawn("w1", task, join=stock_world).result(), founder.result()) == ([4], [4, 4])


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 1]), (True, [4, 4])])
def test_a_loaders_length_is_the_steps_of_an_epoch(cluster, drop_last, sizes):
    def task(_):
        sampler = ElasticSampler(range(18), 4, drop_last=drop_last)
        loader = DataLoader(range(18), batch_sampler=sampler)
        batches = Elastic(Tally(18), sampler=sampler).batches(loader)
        return [(len(batch), len(loader)) for batch in batches]

    assert cluster.run(2, task, join=stock_world) == [[(size, len(sizes)) for size in sizes]] * 2


def test_diloco_takes_loaded_weights_as_its_start_and_ends_averaged(cluster):
    def task(group, rate):
        model = network()
        optimizer = DiLoCo(torch.optim.SGD(model.parameters(), lr=rate), every=4)
        model.load_state_dict(network(5).state_dict())
        elastic = Elastic(model, optimizer=optimizer)
        for step in elastic.steps(6):
            optimizer.zero_grad()
            elastic(data(group.rank, step)).square().mean().backward()
            optimizer.step()
        return weights(model)

    one, other = cluster.run(2, lambda group: [task(group, 0), task(group, 0.1)], join=stock_world)
    assert np.array_equal(one, other) and np.allclose(one[0], weights(network(5)))


class Tally(nn.Module):
    """The gradient of its output, summed over a batch, marks the examples in the batch."""

    def __init__(self, examples):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(examples, dtype=torch.float64))

    def forward(self, indices):
        return self.seen[indices]


@pytest.mark.parametrize("loaders", [0, 2])
@pytest.mark.parametrize("examples", [37, 41])
def test_each_example_counts_once_and_alike_while_members_come_and_go(cluster, loaders, examples):
    deaths = {"w0": (1, "before"), "w2": (3, "after")}

    def task(group):
        model, sampler = Tally(examples), ElasticSampler(range(examples), 2)
        loader = DataLoader(
            range(examples),
            batch_sampler=sampler,
            num_workers=loaders,
            persistent_workers=bool(loaders),
            multiprocessing_context="fork" if loaders else None,
        )
        record = {"steps": []}
        elastic = Elastic(model, sampler=sampler, record=record, min_tasks=3)
        for epoch in range(sampler.epoch, 2):
            for batch in elastic.batches(loader):
                if deaths.get(group.task) == (elastic.step, "before"):
                    die()
                if (group.task, elastic.step) == ("w1", 7):
                    group.retire()
                model.zero_grad()
                elastic(batch).mean().backward()
                if deaths.get(group.task) == (elastic.step, "after"):
                    die()
                group.barrier()  # a loss seen here does not undo the step
                record["steps"].append((epoch, model.seen.grad.clone()))
        return [(epoch, grad.numpy()) for epoch, grad in record["steps"]]

    cluster.start(3, task, join=stock_world)
    newcomers = []
    for lost, state in (("w0", "failed"), ("w2", "failed"), ("w1", "finished")):
        cluster.await_state(lost, state)
        newcomers.append(cluster.spawn(f"new-{lost}", task, join=stock_world))
    steps = newcomers[-1].result()
    counted = Counter((epoch, i) for epoch, grad in steps for i in np.flatnonzero(grad))
    assert counted == Counter((epoch, i) for epoch in range(2) for i in range(examples))
    for _, grad in steps:
        assert np.allclose(grad[grad != 0], 1 / np.count_nonzero(grad))


def test_a_death_in_the_last_step_of_an_epoch_loses_no_example(cluster):
    def task(group):
        model, sampler = Tally(7), ElasticSampler(range(7), 3, shuffle=False)
        elastic, found = Elastic(model, sampler=sampler), []
        for batch in elastic.batches(DataLoader(range(7), batch_sampler=sampler)):
            if group.task == "w2":
                die()
            model.zero_grad()
            elastic(batch).mean().backward()
            found.append(model.seen.grad.tolist())
        return found

    for found in cluster.run(3, task, without=[2], join=stock_world):
        assert np.allclose(found, [[0.2] * 5 + [0] * 2, [0] * 5 + [0.5] * 2])


def test_accumulated_batches_of_a_lost_task_are_dealt_again(cluster):
    def task(group):
        model, sampler = Tally(12), ElasticSampler(range(12), 2)
        elastic = Elastic(model, sampler=sampler)
        for batch in elastic.batches(DataLoader(range(12), batch_sampler=sampler)):
            if elastic.step == 0:
                with elastic.no_sync():
                    elastic(batch).sum().backward()
                continue
            if group.task == "w1":
                die()
            elastic(batch).sum().backward()
        return model.seen.grad.tolist()

    assert cluster.run(2, task, without=[1], join=stock_world) == [[1] * 12]


@pytest.mark.parametrize("kind", [LocalSGD, DiLoCo])
def test_local_steps_match_the_method_done_by_hand(cluster, kind):
    def local_steps(model, optimizer, rank, steps):
        for step in steps:
            optimizer.zero_grad()
            model(data(rank, step)).square().mean().backward()
            optimizer.step()

    def task(group):
        model = network()
        optimizer = kind(torch.optim.SGD(model.parameters(), lr=0.1), every=3)
        local_steps(model, optimizer, group.rank, range(6))
        return weights(model)

    anchor, momentum = weights(network()), 0
    for steps in (range(3), range(3, 6)):
        models = [network(), network()]
        for rank, model in enumerate(models):
            nn.utils.vector_to_parameters(torch.tensor(anchor), model.parameters())
            local_steps(model, torch.optim.SGD(model.parameters(), lr=0.1), rank, steps)
        change = anchor - np.mean([weights(model) for model in models], axis=0)
        momentum = 0.9 * momentum + change
        anchor = anchor - (change if kind is LocalSGD else 0.7 * (change + 0.9 * momentum))
    one, other = cluster.run(2, task, join=stock_world)
    assert np.array_equal(one, other) and np.allclose(one, anchor)


def test_diloco_admits_a_newcomer_between_averagings(cluster):
    def task(group):
        model = network(int(group.task[1]))
        optimizer = DiLoCo(torch.optim.Adam(model.parameters()), every=3, compress="bfloat16")
        elastic = Elastic(model, optimizer=optimizer)
        first = elastic.step
        for step in elastic.steps(9):
            if step == 1:
                tell()
                hear()
                until(group.topology_changes)
            optimizer.zero_grad()
            elastic(data(group.rank, step)).square().mean().backward()
            optimizer.step()
        return first, weights(model).tolist()

    founder = cluster.spawn("w0", task, join=stock_world)
    founder.event()
    newcomer = cluster.spawn("w1", task, join=stock_world)
    founder.say()
    assert newcomer.result() == (3, founder.result()[1])


@pytest.mark.parametrize("accumulate", [False, True])
def test_replicas_stay_equal_when_parts_are_frozen_in_turn(cluster, accumulate):
    def train(model, call, steps, ranks, no_sync=contextlib.nullcontext):
        halves = model[:2], model[2:]
        optimizers = [torch.optim.SGD(half.parameters(), lr=0.1) for half in halves]
        for step in steps(optimizers):
            for turn, optimizer in enumerate(optimizers):
                halves[turn].requires_grad_(True), halves[1 - turn].requires_grad_(False)
                optimizer.zero_grad()
                for part in range(1 + accumulate):
                    with no_sync() if part < accumulate else contextlib.nullcontext():
                        inputs = torch.cat([data(rank, step, part) for rank in ranks(step)])
                        call(inputs).square().mean().backward()
                optimizer.step()
        return weights(model)

    def task(group):
        model, made = network(), []

        def steps(optimizers):
            wrap = nn.parallel.DistributedDataParallel  # which compares the replicas
            made.append(Elastic(model, wrap=wrap, first=optimizers[0], second=optimizers[1]))
            for step in made[0].steps(4):
                if step == 1:
                    tell()
                    until(group.topology_changes)
                yield step

        return train(
            model, lambda x: made[0](x), steps, lambda _: [group.rank], lambda: made[0].no_sync()
        )

    founder = cluster.spawn("w0", task, join=stock_world)
    founder.event()
    newcomer, alone = cluster.spawn("w1", task, join=stock_world), network()
    right = train(alone, alone, lambda _: range(4), lambda step: range(1 + (step > 1)))
    assert np.array_equal(found := newcomer.result(), founder.result()) and np.allclose(
        found, right
    )


def embedding_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 1)).double()


@pytest.mark.parametrize("way", ["no_sync", "one backward", "one backward after no_sync"])
def test_gradients_are_averaged_when_parts_are_frozen_within_a_step(cluster, way):
    def train(model, call, steps, optimizer, ranks, no_sync=contextlib.nullcontext):
        for step in steps:
            optimizer.zero_grad()
            loss = 0
            for turn, part in enumerate(model):
                model.requires_grad_(False), part.requires_grad_(True)
                inputs = torch.tensor([(rank + step + turn) % 5 for rank in ranks])
                with no_sync() if "no_sync" in way and turn < 2 else contextlib.nullcontext():
                    loss = loss + call(inputs).square().mean()
                if way == "no_sync" or turn == 2:
                    model.requires_grad_(True)
                    loss.backward()
                    loss = 0
            nn.utils.clip_grad_norm_(model[1:].parameters(), 0.1)
            optimizer.step()
        return weights(model)

    def task(group):
        model = embedding_network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        elastic = Elastic(model, optimizer=optimizer)
        return train(model, elastic, elastic.steps(3), optimizer, [group.rank], elastic.no_sync)

    alone = embedding_network()
    right = train(alone, alone, range(3), torch.optim.SGD(alone.parameters(), lr=0.1), [0, 1])
    one, other = cluster.run(2, task, join=stock_world)
    assert np.array_equal(one, other) and np.allclose(one, right)


def test_a_resumed_run_remembers_what_is_frozen(cluster, tmp_path):
    def task(last, folder):
        model = network()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        elastic = Elastic(model, optimizer=optimizer, checkpoints=tmp_path / folder)
        for step in elastic.steps(last):
            if step == 1:
                model[0].requires_grad_(True), model[2].requires_grad_(False)
            optimizer.zero_grad()
            elastic(data(step)).square().mean().backward()
            optimizer.step()
        elastic.save()
        return weights(model)

    ((_, resumed, right),) = cluster.run(
        1, lambda _: (task(3, "broken"), task(6, "broken"), task(6, "whole")), join=stock_world
    )
    assert np.array_equal(resumed, right)


@pytest.mark.parametrize("elastic", [False, True])
@pytest.mark.parametrize("overflow", [0, 1, 3])
def test_a_step_that_gradscaler_skips_on_one_task_still_counts(cluster, elastic, overflow):
    def task(group, scaled):
        model = network()
        optimizer = LocalSGD(torch.optim.SGD(model.parameters(), lr=0.1), every=4)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=scaled)
        for step in Elastic(model, optimizer=optimizer).steps(8) if elastic else range(8):
            optimizer.zero_grad()
            loss = model(data(group.rank, step)).square().mean()
            if (group.rank, step) == (1, overflow):
                loss = loss * (float("inf") if scaled else 0)
            scaler.scale(loss).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return weights(model)

    one, other = cluster.run(
        2, lambda group: [task(group, True), task(group, False)], join=stock_world
    )
    assert np.array_equal(one, other) and np.allclose(*one)


Best = namedtuple("Best", ["loss", "step"])


def varied_state():
    return {
        "numbers": [np.float64(0.5), np.float32(1.5), np.int64(3), np.bool_(True), 2.5],
        "best": Best(np.mean([1.0, 2.0]), 7),
        "by class": {np.int64(1): {np.int8(2)}},
        "recent": deque([1, np.float32(2)], maxlen=3),
        "array": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "random": np.random.RandomState(0).get_state(),
        "awkward": [b"", {b"": 2**3000}, -(2**2039), frozenset([1]), Counter([np.int64(3)])],
        "greatest": torch.eye(2).max(0),
    }


def test_numpy_values_and_named_tuples_reach_a_newcomer_and_a_checkpoint(cluster, tmp_path):
    def task(group, notes, **options):
        run_steps(2, notes=notes, checkpoints=tmp_path, checkpoint_every=1, **options)
        return repr(notes), type(notes["best"]) is Best

    def founder(group):
        wait = lambda step: step or (tell(), until(group.topology_changes))  # noqa: E731
        return task(group, varied_state(), at_step=wait)

    first, right = cluster.spawn("w0", founder, join=stock_world), (repr(varied_state()), True)
    first.event()
    assert cluster.spawn("w1", lambda group: task(group, {}), join=stock_world).result() == right
    assert first.result() == right
    assert cluster.run(1, lambda group: task(group, {}), join=stock_world) == [right]
    assert torch.load(tmp_path / "step-000000002.pt")["format"] == 2


@dataclasses.dataclass
class Record:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


def test_whatever_is_accepted_loads_and_a_refusal_names_the_culprit(cluster, tmp_path):
    def state():
        whole = torch.ones(2)
        return {
            "by name": defaultdict(list, loss=[1.0, np.float32(2)]),
            "records": [Record(np.float32(1)), Record(1), Slotted(Record(b""))],
            "views": [whole, whole.view(torch.int32)],
        }

    def resume(notes):
        model, optimizer, _ = trainer()
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, np.array([3, 5]))
        Elastic(model, scheduler=scheduler, notes=notes, checkpoints=tmp_path).save()
        return repr(notes), scheduler.milestones

    def task(_):
        torch.serialization.add_safe_globals([defaultdict, list, Record, Slotted])
        resume(state())
        marked, loop = torch.ones(1), Record(np.float32(1))
        marked.origin, loop.itself = tmp_path, loop
        bad = Record([tmp_path]), defaultdict(dict), marked, loop
        return resume({}), [str(caught(Elastic, network(), notes={0: each})) for each in bad]

    ((found, (inner, factory, attribute, loop)),) = cluster.run(1, task, join=stock_world)
    assert found == (repr(state()), Counter([3, 5]))
    assert "notes[0].value[0] is a pathlib" in inner and "is builtins.dict" in factory
    assert "notes[0] could not be loaded" in attribute and "contains itself" in loop


def test_a_checkpoint_of_format_2_opens(cluster, tmp_path):
    def task(_):
        notes = {}
        return *run_steps(9, notes=notes, checkpoints=tmp_path), repr(notes)

    shutil.copy(ROOT / "tests" / "fixtures" / "checkpoint-2.pt", tmp_path / "step-4.pt")
    ((first, found, notes),) = cluster.run(1, task, join=stock_world)
    assert (first, notes) == (4, repr(varied_state())) and np.allclose(found, undisturbed(9))


@pytest.mark.parametrize(
    ("notices", "floor", "last"), [((3, 3), None, 4), ((3, 5), None, 6), ((3, 4), 2, 5)]
)
def test_the_last_members_write_a_checkpoint_before_they_retire(
    cluster, tmp_path, notices, floor, last
):
    def task(group):
        def notice(step):
            if step == notices[int(group.task[1])]:
                group.retire(75)

        return caught(run_steps, 9, at_step=notice, checkpoints=tmp_path, min_tasks=floor).code

    assert cluster.run(2, task, join=stock_world) == [75, 75]
    assert [path.name for path in tmp_path.glob("*.pt")] == [f"step-{last:09}.pt"]
    ((first, found),) = cluster.run(
        1, lambda _: run_steps(9, checkpoints=tmp_path), join=stock_world
    )
    assert first == last and np.allclose(found, undisturbed(9))


@pytest.mark.parametrize("late", [False, True])
def test_with_fixed_ranks_the_first_notice_brings_a_checkpoint(cluster, tmp_path, late):
    def task(group):
        def notice(step):
            if (step, group.task) == (3, "w0") and late:
                vote = Elastic._is_anyone_retiring
                Elastic._is_anyone_retiring = lambda self: vote(self) or group.retire()
            elif (step, group.task) == (3, "w0"):
                group.retire()

        return type(caught(run_steps, 9, at_step=notice, checkpoints=tmp_path / group.task))

    cluster.environment["GROUPCOMM_RESTART_ID"] = "launcher"
    assert cluster.run(2, task, join=stock_world) == [
        groupcomm.Retired,
        groupcomm.MembershipChanged,
    ]
    writers = sorted(path.parent.name for path in tmp_path.glob("*/step-000000004.pt"))
    assert writers == (["w0"] if late else ["w0", "w1"])


@pytest.mark.parametrize("trouble", ["it waits for company", "the driver is gone"])
def test_a_notice_ends_in_a_checkpoint_even_if(cluster, tmp_path, trouble):
    def task(group):
        def pause(step):
            if step == 2:
                tell()
                if hear():
                    die()

        return caught(run_steps, 99_999, at_step=pause, checkpoints=tmp_path, min_tasks=2).code

    cluster.start_daemon()
    cluster.environment["GROUPCOMM_PREEMPTION_CODE"] = "75"
    workers = cluster.start(2, task, join=stock_world)
    workers[0].event(), workers[1].event()
    if trouble == "the driver is gone":
        cluster.kill_daemon()
    workers[1].say(trouble != "the driver is gone"), workers[0].say(False)
    if trouble != "the driver is gone":
        workers.pop()
        until(lambda: "admitting" in (cluster.status()["tasks"]["w0"]["waiting_in"] or ""))
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert {worker.result() for worker in workers} == {75} and len(list(tmp_path.glob("*.pt"))) == 1


def test_a_task_that_retires_alone_can_still_save(cluster, tmp_path):
    def task(group):
        model, optimizer, _ = trainer()
        elastic = Elastic(model, optimizer=optimizer, checkpoints=tmp_path)
        try:
            for step in elastic.steps(4):
                if (step, group.task) == (1, "w1"):
                    group.retire()
                elastic(data(step)).sum().backward()
                optimizer.step()
        except groupcomm.Retired:
            elastic.save()

    cluster.run(2, task, join=stock_world)
    assert [path.name for path in tmp_path.glob("*.pt")] == ["step-000000002.pt"]


@pytest.mark.parametrize("method", ["fork", slow("spawn")])
def test_sigterm_to_every_process_of_the_job_ends_in_a_checkpoint(cluster, tmp_path, method):
    cluster.start_daemon()
    script = ROOT / "tests" / "programs" / "preemptible.py"
    with subprocess.Popen(
        [*COMMAND, "run", "-n", "2", "--driver", cluster.address, script],
        env=os.environ | {"START_METHOD": method},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        run.stdout.readline(), run.stdout.readline()
        cluster.daemon.terminate()
        os.killpg(run.pid, signal.SIGTERM)
        errors = run.communicate()[1]
    assert run.returncode == 143 and "Traceback" not in errors, errors
    assert list((tmp_path / "checkpoints").glob("step-*.pt")) and cluster.daemon.wait() == 0
