"""Replicas that differ are refilled or stop the run, and a newcomer must prove itself."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn

from groupcomm import ConfigError, StateDiverged
from groupcomm.torch.state.sharding import local
from tests import slow
from tests.cluster import caught
from tests.integration.torch.training.test_bad_batches import assert_right, outcomes, program
from tests.integration.torch.training.test_checkpoints import collect_warnings, steps_in
from tests.integration.torch.training.test_faults import both_kinds
from tests.training_jobs import DATA, STEPS, entries, flat, hold, named, network, shard, training


def changing(kind, change, steps, **options):
    """w1 changes its state just before the optimizer of these steps."""

    def work(task):
        def before_optimizer(step):
            if task == "w1" and step.number in steps:
                change(step)

        warnings = collect_warnings()
        return program(kind, None, before_optimizer, **options)(task), warnings

    return work


def flip_a_bit(step):
    local(step.model[0].bias.data).view(torch.int64)[0] ^= 1 << 53


def count_twice(step):
    step.state["log"]["begun"] += 1


@pytest.mark.parametrize(
    ("kind", "tasks", "change", "path"),
    [
        ("replicated", 3, flip_a_bit, "model.0.bias"),
        ("hsdp", 6, flip_a_bit, "model.0.bias"),
        ("fsdp", 3, count_twice, "log.begun"),
    ],
)
@pytest.mark.parametrize("number", [slow(1), STEPS - 1])
def test_a_minority_is_named_and_refilled(cluster, kind, tasks, change, path, number):
    found, warnings = zip(*outcomes(cluster, tasks, changing(kind, change, [number])), strict=True)
    assert cluster.last_faults == [("replica", "w1")]
    assert_right(cluster, found)
    (warning,) = [each for each in warnings[0] if "differ" in each]
    assert warning.startswith("groupcomm: w1 and") and path in warning


def test_rounding_is_evened_out_quietly(cluster):
    work = changing("replicated", lambda step: step.model[0].bias.data.mul_(1 + 1e-14), range(9))
    (one, warnings), (other, _) = outcomes(cluster, 2, work)
    assert (one == other).all() and not warnings


def test_a_slow_average_that_only_one_task_updates_is_no_rounding(cluster):
    def work(task):
        def update(step):
            step.state["slow"]["mean"] += 1e-7 * step.is_main

        build = lambda _: entries(network()) | {"slow": {"mean": torch.ones(3)}}  # noqa: E731
        return program("replicated", None, update, build=build)(task)

    for error in outcomes(cluster, 3, work):
        assert isinstance(error, StateDiverged) and "only some tasks change it" in str(error)


@pytest.mark.parametrize(
    ("tasks", "steps", "words", "saved"),
    [(3, [0, 1], "not for the first time", [2]), (2, [1], "no majority", [])],
)
def test_otherwise_the_run_stops(cluster, tmp_path, tasks, steps, words, saved):
    work = changing("replicated", count_twice, steps, checkpoints=tmp_path / "saved")
    for error in outcomes(cluster, tasks, work):
        assert isinstance(error, StateDiverged)
        assert all(part in str(error) for part in (words, "log.begun", "only one task knows"))
    assert steps_in(tmp_path / "saved") == saved


def with_newcomer(cluster, work, tasks=2):
    """Return what w0 has ended with, and the newcomer. `work` must call `hold` on w0."""
    first, *_ = cluster.start(tasks, work, join=named)
    first.event()
    newcomer = cluster.spawn("new", work, join=named)
    first.say()
    return first.result(), newcomer


def edited(kind, edit, dataset=DATA, **options):
    def work(task):
        own = edit if task == "new" else ""
        rows = torch.utils.data.Subset(DATA, range(49, -1, -1)) if own == "data" else dataset
        run = training(kind, dataset=rows, **options)
        for step in run.steps(STEPS):
            with step:
                for x, y in step.batches:
                    loss = nn.functional.mse_loss(step.model(x), y)
                    step.backward(loss + 1 / (own != "typo") + (own == "loss"))
                nn.utils.clip_grad_value_(step.model.parameters(), 1e-3 if own == "clip" else 1)
                step.optimizer.param_groups[0]["lr"] = 0.02 if own == "rate" else 0.01
                step.optimizer.step()
            if (task, step.number, step.committed) == ("w0", 1, True) and edit is not None:
                hold()
        return flat(run.state_dict()).numpy()

    return work


@both_kinds
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        slow("data", "differs from w0's in batch.0"),
        slow("loss", "gives it the loss"),
        ("clip", "after a step, it differs from w"),
        slow("rate", "learning rates differ"),
        slow("typo", "division by zero"),
    ],
)
def test_an_edited_newcomer_is_turned_away(cluster, kind, edit, words):
    kind = "hsdp" if (kind, edit) == ("fsdp", "clip") else kind  # only a replica shows that
    found, newcomer = with_newcomer(cluster, edited(kind, edit), 2 + (kind == "hsdp"))
    error = caught(newcomer.result)
    assert words in str(error) and "turned away" in f"{error} {error.__notes__}"
    assert cluster.faults() == [("turned away", "new")]
    assert_right(cluster, [found], edited("replicated", None))


def test_a_spare_that_has_missed_steps_must_prove_itself_too(cluster):
    def work(task):
        def count(_, step, __):
            if (task, step.number) == ("w0", 2):
                os._exit(1)
            return 1 + len(done)

        done = []
        return program("hsdp", count, after=done.append)(task)

    *_, spare = cluster.start(3, work, join=named)
    error = caught(spare.result)
    assert isinstance(error, StateDiverged) and "gives it the loss" in str(error)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        x, y = DATA[index]
        return x + random.SystemRandom().random(), y


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": Augmented()},
        {"dataset": Augmented(), "num_workers": 2, "multiprocessing_context": "fork"},
        {"dataset": lambda *_: [each + os.getpid() % 7 for each in DATA[:4]], "repeatable": False},
    ],
)
def test_data_that_is_random_by_design_turns_nobody_away(cluster, options):
    found, newcomer = with_newcomer(cluster, edited("replicated", "", **options))
    assert (newcomer.result() == found).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_function_with_a_generator_of_its_own_is_refused(cluster, workers):
    own = np.random.default_rng(0)
    data = lambda *_: [each + own.normal() for each in DATA[:4]]  # noqa: E731
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    for error in outcomes(cluster, 2, program("replicated", dataset=data, **options)):
        assert isinstance(error, ConfigError) and "repeatable=False" in str(error)


def test_generators_in_the_state_are_seeded_for_each_batch(cluster):
    own = {"torch": torch.Generator(), "numpy": np.random.default_rng(), "python": random.Random()}

    def data(*_):
        return [each + own["numpy"].normal() for each in DATA[:4]]

    def noise(_, step, __):
        return torch.rand((), generator=step.state["torch"]) + step.state["python"].random()

    work = program("replicated", noise, dataset=data, build=lambda _: entries(network()) | own)
    assert_right(cluster, outcomes(cluster, 3, work), work)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.offsets, self.mask, self.calls = 1.0, [0.0], torch.ones(1), 0

    def forward(self, x):
        self.calls += 1
        return x * self.scale * self.mask + sum(self.offsets) + getattr(self, "shift", 0)


def with_attributes(kind, steps=STEPS, holds=False, **options):
    def work(task):
        def build(mesh):
            return entries(shard(nn.Sequential(*network(), Scaled()), mesh, kind))

        run = training(kind, build, **options)
        for step in run.steps(steps):
            with step:
                if step.number == 1:
                    last, step.model[2].p = step.model[-1], 0.0
                    last.scale, last.shift = last.scale * 2, np.float64(0.5)
                    last.offsets.append(0.25)
                    last.mask.mul_(0.5)
                    if task == "w1":
                        os._exit(1)
                for x, y in step.batches:
                    step.backward(nn.functional.mse_loss(step.model(x), y))
                step.optimizer.step()
            if (task, step.number, step.committed) == ("w0", 2, holds or None):
                hold()
        assert step.model[-1].calls < 20 or task != "new"
        return flat(run.state_dict()).numpy()

    return work


@both_kinds
def test_changed_attributes_are_undone_and_reach_newcomers_and_checkpoints(cluster, tmp_path, kind):
    saving = {"checkpoints": tmp_path / "saved"}
    found, newcomer = with_newcomer(cluster, with_attributes(kind, 4, True, **saving))
    assert (newcomer.result() == found).all()
    resumed = outcomes(cluster, 1, with_attributes(kind, **saving))
    assert_right(cluster, resumed, with_attributes("replicated"))


class Counting(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("counts", torch.full([2], 10.0, dtype=torch.float64))

    def forward(self, x):
        self.write(self, x.detach()[0, 0])
        return x


WRITES = {
    "in place": lambda module, value: module.counts.add_(value),
    "through data": lambda module, value: module.counts.data.add_(value),
    "replaced": lambda module, value: setattr(module, "counts", module.counts + value),
}


def counting(kind, write, **options):
    def work(_):
        def build(mesh):
            model = nn.Sequential(Counting(WRITES[write]), nn.BatchNorm1d(5), *network())
            return entries(shard(model.double(), mesh, kind))

        run = training(kind, build, shuffle=False, **options)
        for step in run.steps(1):
            with step:
                for x, _ in step.batches:
                    step.backward(step.model(x).sum())
        if write != "replaced":
            run.evaluate(lambda model, batch: model(batch[0]).sum(), DATA)
        return {key: each.numpy() for key, each in run.state_dict()["model"].items()}

    return work


@pytest.mark.parametrize(
    ("kind", "write", "rule", "combine"),
    [
        ("replicated", "in place", "sum", torch.sum),
        ("fsdp", "through data", "sum", torch.sum),
        ("replicated", "replaced", "mean", torch.mean),
        ("fsdp", "in place", "first", lambda values: values[0]),
    ],
)
def test_a_buffer_follows_its_rule_and_batch_norm_is_torchs(cluster, kind, write, rule, combine):
    plain = nn.BatchNorm1d(5).double()
    for batch in DATA[:20][0].split(4):
        plain(batch)
    for state in outcomes(cluster, 3, counting(kind, write, buffers={"*.counts": rule})):
        expected = 10 + combine(DATA[:20:4][0][:, 0]).item()
        assert state["0.counts"] == pytest.approx([expected] * 2, abs=1e-12)
        for key, buffer in plain.named_buffers():
            np.testing.assert_allclose(state[f"1.{key}"], buffer, rtol=0, atol=1e-12)


def test_torchs_own_layers_need_no_rule_and_are_alike_on_any_number_of_tasks(cluster):
    def build(_):
        model = network()
        nn.utils.parametrizations.spectral_norm(model[0])
        nn.utils.spectral_norm(model[3])
        observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)  # which resizes
        model.register_buffer("places", torch.arange(4).expand(3, -1), persistent=False)
        scripted = torch.jit.script(nn.BatchNorm1d(7).double())
        return entries(model.insert(1, observer).insert(1, scripted))

    work = program("replicated", build=build)
    assert_right(cluster, outcomes(cluster, 3, work), work)


@pytest.mark.parametrize(
    ("write", "tasks"), [("in place", 1), ("through data", 3), ("replaced", 2)]
)
def test_a_buffer_with_no_rule_raises_in_the_first_step(cluster, write, tasks):
    for error in outcomes(cluster, tasks, counting("replicated", write)):
        assert isinstance(error, ConfigError) and "model.0.counts" in str(error)


@pytest.mark.parametrize("backend", ["groupcomm", "gloo"])
def test_experts_that_are_sharded_one_by_one_are_refused(cluster, backend):
    class Experts(nn.Sequential):
        def forward(self, x):
            return self[torch.distributed.get_rank()](x)[:, :1]

    def build(mesh):
        return entries(shard(Experts(nn.Linear(5, 2), nn.Linear(5, 2)).double(), mesh, "fsdp"))

    for error in outcomes(cluster, 2, program("fsdp", build=build, backend=backend)):
        assert isinstance(error, ConfigError) and "each expert is sharded by itself" in str(error)
