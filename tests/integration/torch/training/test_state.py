"""What reaches a newcomer and a checkpoint, and what a run leaves on the program's objects."""

import gc

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torchao.optim import AdamW8bit

from groupcomm import ConfigError
from groupcomm.torch import Training
from groupcomm.torch.state import moving
from groupcomm.torch.training import state as states
from tests.cluster import caught, die, hear, tell
from tests.training_jobs import entries, hold, job, named, network, shard, training

ROWS = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))


def train(run, steps, after=lambda _: None):
    for step in run.steps(steps):
        with step:
            for batch in step.batches:
                inputs = batch[0] if isinstance(batch, list) else batch
                step.backward(step.model(inputs).square().mean())
            step.optimizer.step()
        after(step.number)


def quantized(mesh=None):
    torch.compiler.set_stance("force_eager")
    model = nn.Linear(64, 64, bias=False)
    model = fully_shard(model, mesh=mesh) if mesh else model
    return {"model": model, "optimizer": AdamW8bit(model.parameters(), 0.01)}


def with_a_newcomer(cluster, work):
    (founder,) = cluster.start(1, work, join=named)
    founder.event()
    newcomer = cluster.spawn("n0", work, join=named)
    cluster.await_state("n0", "waiting")
    founder.say()
    return founder.result(), newcomer.result()


def test_quantized_moments_reach_a_newcomer_and_a_resumed_run(cluster, tmp_path):
    def work(task, steps=4, **options):
        # So that tensors are cut, calls hold several, and some arrive in reserved memory.
        moving._CALL_BYTES, states.LARGE_BYTES = 5000, 1024
        run = Training(lambda _: quantized(), ROWS, global_batch=4, micro_batch=4, **options)
        train(run, steps, lambda number: (task, number) == ("w0", 1) and hold())
        state = run.state_dict()
        return state["model"]["weight"].tolist(), type(state["optimizer"]["state"][0]["exp_avg"])

    founder, newcomer = with_a_newcomer(cluster, lambda task: work(task, checkpoints=tmp_path))
    assert founder == newcomer and founder[1].__name__ == "OptimState8bit"
    resumed = cluster.run(1, lambda _: work("", 6, checkpoints=tmp_path), join=named)
    assert resumed == cluster.run(1, lambda _: work("", 6), join=named)


class Unloadable(torch.Tensor):
    pass


class Odd(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["moment"] = torch.ones(1).as_subclass(Unloadable)


def test_state_that_could_not_come_back_is_refused_before_a_second_step(cluster):
    def work(_):
        sharded = caught(Training, quantized, ROWS, global_batch=4, micro_batch=4)
        model, done = network(), []
        run = training(
            "replicated", lambda _: {"model": model, "optimizer": Odd(model.parameters())}
        )
        return sharded, caught(train, run, 5, done.append), done

    ((sharded, later, done),) = cluster.run(1, work, join=named)
    assert isinstance(sharded, ConfigError) and "torch.optim.AdamW" in str(sharded)
    assert isinstance(later, ConfigError) and "['moment']" in str(later) and done == [0]


def test_a_newcomer_builds_a_replicated_model_while_the_members_go_on(cluster):
    def newcomer(task):
        def build(_):
            tell(), hear()
            return entries(network())

        step = next(training("replicated", build).steps(6))
        return step.number, step.state["log"]

    faults = {("w0", "between", 1): lambda: (tell(), hear()), ("w0", "between", 3): hold}
    (founder,) = cluster.start(1, job("replicated", faults), join=named)
    founder.event()
    late = cluster.spawn("n0", newcomer, join=named)
    late.event(), founder.say(), founder.event()
    late.say(), founder.say()
    assert late.result() == (4, {"begun": 4})


@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_adagrad_on_the_meta_device_starts_from_its_initial_sums(cluster, kind):
    def work(task, device="meta"):
        def build(mesh):
            with torch.device(device):
                model = shard(network(0), mesh, kind)
            optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
            return {"model": model, "optimizer": optimizer}

        def init(model):
            for parameter in model.parameters():
                nn.init.normal_(parameter)

        run = training(kind, build, init=init)
        train(run, 3, lambda number: (task, number) == ("w1", 1) and die())
        return run.state_dict()["model"]["0.weight"]

    (found,) = cluster.run(2, lambda task: work(task).tolist(), [1], join=named)
    (right,) = cluster.run(1, lambda task: work(task, "cpu").tolist(), join=named)
    torch.testing.assert_close(found, right, rtol=0, atol=1e-9)


def test_twenty_trainings_of_one_model_leave_no_hooks_or_buffers(cluster):
    def work(_):
        parts, counts = entries(network()), []
        for turn in range(20):
            train(training("replicated", lambda _: parts), 1)
            if turn in (2, 19):
                gc.collect()
                tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
                hooks = parts["model"][0].weight._post_accumulate_grad_hooks
                counts.append(
                    (tensors, len(hooks), len(parts["optimizer"]._optimizer_step_pre_hooks))
                )
        return counts

    early, late = cluster.run(1, work, join=named)[0]
    assert early == late and late[1:] == (1, 1)


def test_a_survivor_whose_rank_has_changed_cuts_its_new_rows(cluster):
    """DTensor caches a mesh with each operator, and meshes of one size are equal."""

    def work(task):
        run = training("fsdp", min_tasks=2)
        for step in run.steps(4):
            with step:
                for x, _ in step.batches:
                    step.backward(step.model(x).square().mean())
                if (task, step.number) == ("w0", 2):
                    die()
                weight = step.model[0].weight.detach()
                whole = torch.arange(35.0).double().view(7, 5)
                weight.add_(
                    (DTensor.from_local(whole, weight.device_mesh) * 2).sin() * weight.cos()
                )
        return run.state_dict()["model"]["0.weight"].tolist()

    victim, survivor = cluster.start(2, work, join=named)
    victim.process.join()
    found = cluster.spawn("n0", work, join=named).result(), survivor.result()
    right, _ = cluster.run(2, lambda _: work(""), join=named)
    torch.testing.assert_close(found, (right, right), rtol=0, atol=1e-9)


@pytest.mark.parametrize("layout", ["tensor", "expert"])
def test_other_layouts_than_fsdps_are_refused_at_the_start(cluster, layout):
    def build(mesh):
        model = nn.Sequential(nn.Linear(4, 4))
        if layout == "tensor":
            parallelize_module(model, mesh, {"0": ColwiseParallel()})
        else:
            model[0].weight = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]))
        return entries(model)

    for error in cluster.run(2, lambda _: caught(training, "fsdp", build), join=named):
        assert isinstance(error, ConfigError) and "model.0.weight is a DTensor" in str(error)


@pytest.mark.parametrize("keeps", ["its shard's gradient", "the whole gradient"])
def test_an_optimizers_plain_state_for_a_shard_must_be_alike_on_all_tasks(cluster, keeps):
    class Remembering(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                last = p.grad.to_local() if "shard" in keeps else p.grad.full_tensor()
                self.state[p]["last"] = last.clone()

    def work(_):
        def build(mesh):
            model = fully_shard(nn.Linear(5, 4000).double(), mesh=mesh)
            return {"model": model, "optimizer": Remembering(model.parameters())}

        done = []
        try:
            train(training("fsdp", build), 2, done.append)
        except ConfigError as error:
            return done, "optimizer.0.last is a plain tensor" in str(error)
        return done, False

    expected = ([], True) if "shard" in keeps else ([0, 1], False)
    assert cluster.run(2, work, join=named) == [expected] * 2
