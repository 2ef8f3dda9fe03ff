"""What a step computes, against plain torch in one process and against other numbers of tasks."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import groupcomm
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.training import rebuilding
from tests import slow
from tests.cluster import caught, die
from tests.training_jobs import DATA, KINDS, entries, flat, hold, named, network, shard, training

each_kind = pytest.mark.parametrize("kind", KINDS)
both_kinds = pytest.mark.parametrize("kind", ["replicated", "fsdp"])


def same(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), rtol=0, atol=1e-9)


def train(run, steps, on_batch=lambda step, x, y: step.backward(mse_loss(step.model(x), y))):
    losses = []
    for step in run.steps(steps):
        with step:
            for batch in step.batches:
                on_batch(step, *batch)
            step.optimizer.step()
        losses += [step.loss] * step.committed
    return losses


def plain(make, steps, loss_of):
    """`loss_of` takes the model and a global batch of 20, in five parts."""
    torch.manual_seed(0)
    state, losses = entries(make()), []
    for step in range(steps):
        state["optimizer"].zero_grad()
        parts = [
            DATA[torch.arange(start, start + 4) % 50]
            for start in range(20 * step, 20 * step + 20, 4)
        ]
        (loss := loss_of(state["model"], parts)).backward()
        state["optimizer"].step()
        losses.append(loss.item())
    return flat({"model": state["model"].state_dict()}), losses


def compare(cluster, kind, make, on_batch, loss_of, tasks=3, **options):
    def work(_):
        run = training(
            kind, lambda mesh: entries(shard(make(), mesh, kind)), shuffle=False, **options
        )
        losses = train(run, 4, on_batch)
        return flat(run.state_dict()).numpy(), losses

    weights, losses = plain(make, 4, loss_of)
    results = cluster.run(tasks, work, join=named)
    for found, _ in results:
        same(found, weights)
    same(results[0][1], losses)


class Branches(nn.Module):
    """Few batches take the side branch, no batch takes the idle one, and two weights are tied."""

    def __init__(self):
        super().__init__()
        self.first, self.again = nn.Linear(5, 5), nn.Linear(5, 5)
        self.again.weight = self.first.weight
        self.side, self.idle, self.last = nn.Linear(5, 1), nn.Linear(5, 1), nn.Linear(5, 1)
        self.double()

    def forward(self, x):
        hidden = checkpoint(self.again, self.first(x).tanh(), use_reentrant=False)
        return self.last(hidden) + (self.side(hidden) if x[0, 0] > 1 else 0)


def mean_loss(model, parts):
    return sum(mse_loss(model(x), y) for x, y in parts) / 5


@pytest.mark.parametrize(
    ("kind", "tasks"), [("replicated", 7), ("fsdp", 2), ("fsdp", 7), ("hsdp", 4), slow("hsdp", 7)]
)
def test_the_gradient_is_the_global_batchs_even_with_idle_tasks(cluster, kind, tasks):
    def on_batch(step, x, y):
        if kind != "replicated":
            step.model.set_requires_gradient_sync(False)
        step.backward(mse_loss(step.model(x * torch.nan if step.is_stand_in else x), y))

    compare(cluster, kind, lambda: network(0), on_batch, mean_loss, tasks)


@both_kinds
@pytest.mark.parametrize("backend", ["groupcomm", "gloo"])
def test_a_parameter_that_no_task_used_has_no_gradient(cluster, kind, backend):
    def work(_):
        def build(mesh):
            model = Branches()
            return entries(model if kind == "replicated" else fully_shard(model, mesh=mesh))

        run = training(kind, build, shuffle=False, backend=backend)
        train(run, 6)
        return flat(run.state_dict()).numpy()

    for found in cluster.run(3, work, join=named):
        same(found, plain(Branches, 6, mean_loss)[0])


@each_kind
def test_weights_give_a_mean_over_tokens(cluster, kind):
    def on_batch(step, x, y):
        kept = y > 0.5  # in some batches none, whose mean is NaN
        step.backward(mse_loss(step.model(x)[kept], y[kept]), weight=kept.sum())

    def loss_of(model, parts):
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))
        return mse_loss(model(x)[y > 0.5], y[y > 0.5])

    compare(cluster, kind, lambda: network(0), on_batch, loss_of, tasks=4)


@each_kind
def test_batches_may_have_no_pass_or_several(cluster, kind):
    def count(x):
        return int(x[0, 1].abs() * 100) % 4 - 1

    def on_batch(step, x, y):
        if count(x) == 0:
            step.model(x)
        for turn in range(count(x)):
            step.backward(mse_loss(step.model(x + turn), y))

    def loss_of(model, parts):
        return sum(mse_loss(model(x + turn), y) for x, y in parts for turn in range(count(x))) / 5

    compare(cluster, kind, lambda: network(0), on_batch, loss_of, tasks=4)


def alone_and_disturbed(cluster, work, tasks=3, lost=(1,)):
    """The result in one process, and the survivors' results."""
    (expected,) = cluster.run(1, lambda _: work("alone"), join=named)
    return expected, cluster.run(tasks, work, lost, join=named)


@both_kinds
def test_all_state_is_rolled_back_wherever_the_program_changes_it(cluster, kind):
    def build(mesh):
        model = network()
        model.register_buffer("drift", torch.zeros(3, dtype=torch.float64), persistent=False)
        average = shard(copy.deepcopy(model).requires_grad_(False), mesh, kind)
        scaler = torch.GradScaler("cpu", growth_interval=2)
        return entries(shard(model, mesh, kind)) | {"average": average, "scaler": scaler}

    def work(task):
        run, losses = training(kind, build), []
        for step in run.steps(5):
            with step:
                step.model[0].bias.requires_grad_(step.number % 2 == 0)
                step.model.drift += torch.rand(3)
                for old, new in zip(
                    step.state["average"].parameters(), step.model.parameters(), strict=True
                ):
                    old.data.lerp_(new.data.mul_(0.99), 0.5)
                for x, y in step.batches:
                    loss = mse_loss(step.model(x) + step.model.drift.sum(), y)
                    step.backward(step.state["scaler"].scale(loss))
                    if (task, step.number) == ("w1", 3):
                        die()
                step.state["scaler"].step(step.optimizer)
                step.state["scaler"].update()
                step.state["log"][step.number] = random.random() + np.random.rand()
            if step.committed:
                losses.append(step.loss)
                step.state["scheduler"].step()
                step.model[4].bias.data.mul_(0.5)
        state = run.state_dict()
        average = flat({"model": state["average"]})
        return (
            torch.cat([flat(state), average, torch.tensor(losses)]).numpy(),
            state["log"],
            state["scaler"],
        )

    expected, results = alone_and_disturbed(cluster, work)
    assert expected[0][-1] < 100, "step.loss is not unscaled"
    for numbers, *rest in results:
        same(numbers, expected[0])
        assert rest == list(expected[1:])


@both_kinds
def test_replicas_share_their_buffers(cluster, kind):
    def work(_):
        make = lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1)).double()  # noqa: E731
        run = training(kind, lambda mesh: entries(shard(make(), mesh, kind)))
        train(run, 2)
        return flat(run.state_dict()).tolist()

    first, *others = cluster.run(3, work, join=named)
    assert others == [first] * 2


def test_sparse_gradients_stay_sparse(cluster):
    def build(_):
        model = nn.Embedding(30, 2, sparse=True).double()
        return {"model": model, "optimizer": torch.optim.SparseAdam(model.parameters())}

    def work(_):
        run = training("replicated", build, lambda step, index: (torch.randint(30, [4]),))
        train(run, 3, lambda step, rows: step.backward(step.model(rows).square().mean()))
        return flat(run.state_dict()).numpy()

    expected, results = alone_and_disturbed(cluster, work, lost=())
    same(results[2], expected)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return DATA[index][0] + torch.rand(5) + np.random.rand() + random.random(), DATA[index][1]


def test_loader_workers_draw_as_one_process_does(cluster):
    def work(task):
        def on_batch(step, x, y):
            if (task, step.number) == ("w1", 2):
                die()
            step.backward(mse_loss(step.model(x), y))

        workers = {"num_workers": 2, "multiprocessing_context": "fork"} if task != "alone" else {}
        run = training("replicated", dataset=Noisy(), **workers)
        train(run, 4, on_batch)
        return flat(run.state_dict()).numpy()

    expected, results = alone_and_disturbed(cluster, work)
    same(results[0], expected)


@each_kind
def test_a_model_on_the_meta_device_is_filled_once_and_as_in_one_process(cluster, kind):
    def fill(model):
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def work(task):
        def build(mesh):
            with torch.device("meta"):
                model = network(0)
            return entries(shard(model, mesh, kind))

        def on_batch(step, x, y):
            if (task, step.number) == ("w1", 2):
                die()
            step.backward(mse_loss(step.model(x), y))

        run = training(kind, build, init=fill, shuffle=False)
        train(run, 4, on_batch)
        return flat(run.state_dict()).numpy()

    def make():
        model = network(0)
        torch.manual_seed(0)
        fill(model)
        return model

    same(cluster.run(4, work, [1], join=named)[0], plain(make, 4, mean_loss)[0])


@both_kinds
def test_evaluate_counts_each_example_once_across_a_loss(cluster, kind):
    def work(task):
        def score(model, batch):
            if task == "w1" and batch[0] > 250:
                die()
            assert not model.training and not torch.is_grad_enabled()
            return {
                "seen": torch.bincount(batch, minlength=301),
                "sum": model(DATA[batch % 50][0]).sum(),
            }

        run = training("replicated" if task == "alone" else kind)
        train(run, 1)
        total = run.evaluate(score, range(301), batch_size=1)
        train(run, 2)
        return total["seen"].tolist(), total["sum"], flat(run.state_dict()).numpy()

    (_, total, weights), results = alone_and_disturbed(cluster, work)
    for seen, found, trained in results:
        assert seen == [1] * 301 and found == pytest.approx(total, abs=1e-9)
        same(trained, weights)


@pytest.mark.parametrize("asks_for_weights", [True, False])
def test_a_spare_waits_through_calls_in_the_loop_and_a_break(cluster, asks_for_weights):
    def work(_):
        run, counts = training("hsdp"), []
        for step in run.steps(100):
            with step:
                for x, y in step.batches:
                    step.backward(mse_loss(step.model(x), y))
                step.optimizer.step()
            counts.append(run.evaluate(lambda _, batch: len(batch[0]), DATA))
            weights = flat(run.state_dict())
            if step.number == 1:
                break
        if asks_for_weights:
            dist.barrier()
        return (
            counts,
            asks_for_weights and flat(run.state_dict()).tolist(),
            counts and weights.tolist(),
        )

    first, _, spare = cluster.run(3, work, join=named)
    assert (first[0], spare[0]) == ([50, 50], [])
    assert first[1] == spare[1] == (asks_for_weights and first[2])


@both_kinds
def test_a_newcomer_passes_over_the_loops_and_evaluations_that_are_done(cluster, kind):
    def work(task):
        run, totals = training(kind), []
        dist.barrier()
        for epoch in range(3):
            totals.append(run.evaluate(lambda model, batch: model(batch[0]).sum(), DATA))
            if (task, epoch) == ("w0", 2):
                hold()
            train(run, 2 * epoch + 2)
        return np.append(flat(run.state_dict()), totals)

    (founder,) = cluster.start(1, work, join=named)
    founder.event()
    newcomer = cluster.spawn("n0", work, join=named)
    cluster.await_state("n0", "waiting")
    founder.say()
    same(newcomer.result(), founder.result())


@both_kinds
@pytest.mark.parametrize(
    ("backend", "place"),
    [("gloo", "before the loop"), ("groupcomm", "before the optimizer"), ("groupcomm", "last")],
)
def test_a_loss_in_the_programs_own_collective_never_heals_in_part(cluster, kind, backend, place):
    def work(task):
        def count(step, here):
            if here == place:
                if (task, step.number) == ("w1", 1):
                    die()
                dist.all_reduce(total := torch.ones(()))
                assert total == dist.get_world_size()

        run = training(kind, backend=backend)
        for step in run.steps(3):
            with step:
                count(step, "before the loop")
                for x, y in step.batches:
                    step.backward(mse_loss(step.model(x), y))
                count(step, "before the optimizer")
                step.optimizer.step()
                count(step, "last")
        dist.barrier()
        return flat(run.state_dict()).numpy()

    if (kind, place) == ("replicated", "last"):
        error = caught(cluster.start(3, work, join=named)[0].result)
        assert isinstance(error, groupcomm.MembershipChanged) and "before `optimizer" in str(error)
    else:
        expected, results = alone_and_disturbed(cluster, work)
        same(results[0], expected)


def test_averaging_starts_while_the_last_backward_pass_goes_on(cluster):
    def work(_):
        events, usual = [], ProcessGroup.sum_into
        ProcessGroup.sum_into = lambda *a, **k: (events.append("sum"), usual(*a, **k))[1]
        wide = lambda _: entries(nn.Sequential(nn.Linear(5, 2100), nn.Linear(2100, 1000)).double())  # noqa: E731

        def on_batch(step, x, _):
            x.requires_grad_().register_hook(lambda _: events.append("input"))
            step.backward(step.model(x).square().mean())

        train(training("replicated", wide, global_batch=16), 1, on_batch)
        return events

    assert cluster.run(2, work, join=named)[0][:3] == ["input", "sum", "input"]


@pytest.mark.parametrize(
    ("kind", "place"), [("replicated", "above"), ("fsdp", "below"), slow("hsdp", "below")]
)
def test_a_loss_in_an_evaluation_beside_the_block_leaves_no_trace(cluster, kind, place):
    def work(task):
        def score(model, batch):
            if (task, step.number) == ("w1", 2):
                die()
            return model(batch[0]).sum()

        def build(mesh):
            state = entries(shard(network(), mesh, "replicated" if task == "alone" else kind))
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(state["optimizer"], patience=0)
            return state | {"scheduler": plateau, "log": {"sum": 0.0, "all": []}}

        run = training("replicated" if task == "alone" else kind, build)
        for step in run.steps(5):
            if place == "above":
                run.evaluate(score, DATA)
            with step:
                for x, y in step.batches:
                    step.backward(mse_loss(step.model(x), y))
                step.optimizer.step()
            if step.committed and place == "below":
                scheduler, log = step.state["scheduler"], step.state["log"]
                log["all"].append(total := run.evaluate(score, DATA))
                log["sum"] += total
                scheduler.step(total)
        state = run.state_dict()
        others = state["log"]["sum"], *state["log"]["all"], state["scheduler"]["last_epoch"]
        return np.append(flat(state), others)

    expected, results = alone_and_disturbed(cluster, work, tasks=4)
    for found in results:
        same(found, expected)


@both_kinds
def test_a_repeat_undoes_unscaling_new_groups_and_changes_above_the_block(cluster, kind):
    def build(mesh):
        model = shard(network(), mesh, kind)
        optimizer = torch.optim.Adam(model[0].parameters())
        return {"model": model, "optimizer": optimizer, "scaler": torch.GradScaler("cpu")}

    def work(task):
        run = training(kind, build)
        for step in run.steps(4):
            step.optimizer.param_groups[0]["lr"] *= 2
            with step:
                if step.number in (1, 2):
                    layer = step.model[2 + step.number]
                    step.optimizer.add_param_group({"params": layer.parameters()})
                for x, y in step.batches:
                    step.backward(step.state["scaler"].scale(mse_loss(step.model(x), y)))
                step.state["scaler"].unscale_(step.optimizer)
                if (task, step.number) == ("w1", 2):
                    die()
                dist.barrier()
                step.state["scaler"].step(step.optimizer)
                step.state["scaler"].update()
        return flat(run.state_dict()).numpy()

    expected, results = alone_and_disturbed(cluster, work)
    same(results[0], expected)


def test_a_newcomer_passes_over_a_loop_that_the_others_have_left_early(cluster):
    def work(task):
        run = training("replicated")
        for _ in run.steps(50):
            break
        if task == "w0":
            hold()
        return len(train(run, 3))

    (founder,) = cluster.start(1, work, join=named)
    founder.event()
    newcomer = cluster.spawn("n0", work, join=named)
    cluster.await_state("n0", "waiting")
    founder.say()
    assert [founder.result(), newcomer.result()] == [3, 3]


def test_init_runs_once_though_the_first_transfer_meets_a_loss(cluster):
    def work(task):
        def halve(model):
            model[0].weight.mul_(0.5)

        if task == "w1":
            rebuilding.RebuildAttempt._fill_replicas = lambda _: die()
        return flat(training("replicated", init=halve).state_dict()).numpy()

    expected, results = alone_and_disturbed(cluster, work)
    same(results[0], expected)
