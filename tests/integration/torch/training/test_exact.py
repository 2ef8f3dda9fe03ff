"""An exact run has the same bits on any tasks, in any layout, and through any fault."""

import json
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from groupcomm import CollectiveMismatch, ConfigError
from groupcomm.torch import Training, digest
from groupcomm.torch.state.sharding import local
from groupcomm.torch.training.exact import platform
from groupcomm.torch.training.whole_tensors import whole_of
from tests import slow
from tests.cluster import caught, command, die
from tests.exact_jobs import SIZES, TEXTS, alone, apart, job, run_step
from tests.integration.torch.training.test_checkpoints import collect_warnings
from tests.training_jobs import end_the_job, hold, named, training


@pytest.mark.parametrize(
    ("kind", "tasks", "backend", "name", "dtype"),
    [
        slow("replicated", 3, "gloo", "llama", "float32"),
        ("fsdp", 2, "groupcomm", "mixtral", "bfloat16"),
        slow("hsdp", 5, "groupcomm", "llama", "float32"),
        slow("fsdp", 1, "groupcomm", "llama", "bfloat16"),
        slow("fsdp", 5, "gloo", "mixtral", "float32"),
        slow("hsdp", 4, "gloo", "llama", "bfloat16"),
    ],
)
def test_every_layout_gives_one_digest(cluster, kind, tasks, backend, name, dtype):
    results = cluster.run(tasks, job(kind, backend=backend, name=name, dtype=dtype), join=named)
    assert {found for found, _ in results} == {alone(name=name, dtype=dtype)}


@pytest.mark.parametrize(("kind", "every"), [slow("replicated", 1), ("fsdp", 3), slow("hsdp", 1)])
def test_a_kill_a_newcomer_and_a_resume_keep_the_digest(cluster, tmp_path, kind, every):
    options = {"checkpoints": tmp_path / "saved", "snapshot_every": every}
    faults = {("w1", "forward", 2): die, ("w0", "between", 3): hold}
    first, _, last = cluster.start(3, job(kind, faults, 5, **options), join=named)
    first.event()
    newcomer = cluster.spawn("w3", job(kind, steps=5, **options), join=named)
    first.say()
    assert len({each.result()[0] for each in (first, last, newcomer)}) == 1
    end_the_job(cluster)
    results = cluster.run(2, job(kind, **options), join=named)
    assert results == [(alone(name="llama", dtype="float32"), [5])] * 2


@pytest.mark.slow
def test_a_hang_keeps_the_digest(cluster):
    work = job(
        "replicated", {("w0", "forward", 4): lambda: threading.Event().wait()}, step_timeout=2
    )
    for found, attempts in cluster.run(3, work, [0], join=named):
        assert found == alone(name="llama", dtype="float32") and attempts.count(4) == 2


# Programs of other kinds, each on one replica and on three shards


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4, sparse=True)
        self.image = nn.Conv2d(1, 3, 2).to(memory_format=torch.channels_last)
        self.norm, self.rare = nn.BatchNorm1d(7), nn.Linear(7, 7)
        self.body = nn.Sequential(nn.Linear(7, 66), nn.Tanh(), nn.Dropout(0.1), nn.Linear(66, 67))
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        rows = self.table(x[:, 0].abs().mul(3).long() % 9)
        h = self.norm(torch.cat([rows, self.image(x.view(-1, 1, 2, 2)).flatten(1)], 1))
        return self.body(self.rare(h) if x[0, 0] > 1 else h) * self.gain


def mixed_program(kind):
    def build(mesh):
        model = Mixed()
        if kind != "replicated":
            fully_shard(model.body[0], mesh=mesh)
            fully_shard(model.body[3], mesh=mesh, shard_placement_fn=lambda p: Shard(p.dim() - 1))
        nn.init.normal_(model.body[0].weight, std=0.3)
        dense = [p for name, p in model.named_parameters() if name.startswith("body")]
        rest = [p for name, p in model.named_parameters() if not name.startswith("body")]
        optimizers = torch.optim.Adafactor(dense[:2]), torch.optim.AdamW(dense[2:], fused=True)
        return {"model": model, "a": optimizers[0], "b": optimizers[1], "c": torch.optim.SGD(rest)}

    def work(_):
        data = lambda *_: torch.randn(5, 4)  # noqa: E731
        run, seen = Training(build, data, global_batch=25, micro_batch=5, exact=True), []
        for step in run.steps(5):
            with step:
                with FlopCounterMode(display=False):  # a mode of the program's own
                    for x in step.batches:
                        loss = step.model(x).square().mean()
                        step.backward(loss, weight=x.abs().mean(), retain_graph=True)
                        step.backward(loss.sqrt(), weight=float(x[0, 0] > 0))
                seen.append((step.loss, step.clip_grad_norm_(0.1).item()))
                for name in "abc":
                    step.state[name].step()
                with torch.no_grad():
                    weight = step.model.body[0].weight
                    weight.div_(weight.norm(dim=0, keepdim=True))
                    first, last = weight[0], weight[20:50]
                    first.zero_(), last.mul_(2)
            weight.detach().add_(torch.randn_like(weight), alpha=0.01)
            if step.is_main:
                weight.detach().norm()  # as for a log
            step.state["a"].zero_grad(set_to_none=False)
        return run.digest(), seen

    return work


@pytest.mark.slow
def test_buffers_passes_and_optimizers_of_all_kinds_give_one_digest(cluster):
    assert (
        cluster.run(3, mixed_program("fsdp"), join=named)
        == [apart(mixed_program("replicated"))] * 3
    )


def small_program(kind, optimizer=torch.optim.SGD, dtype=torch.float32, forward=None, **shard):
    def build(mesh):
        model = nn.Sequential(nn.Linear(67, 67), nn.Linear(67, 5)).to(dtype)
        for part in (*model, model) if kind != "replicated" else ():
            fully_shard(part, mesh=mesh, **shard)
        return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.3)}

    def work(_):
        run = training(kind, build, lambda *_: torch.randn(4, 67).to(dtype), exact=True)
        for step in run.steps(3):
            with step:
                for x in step.batches:
                    step.backward((forward or (lambda m, x: m(x)))(step.model, x).square().mean())
                step.optimizer.step()
        return run.digest()

    return work


def test_sgd_in_bfloat16_does_not_depend_on_where_a_shard_ends(cluster):
    found = cluster.run(3, small_program("fsdp", dtype=torch.bfloat16), join=named)
    assert set(found) == {apart(small_program("replicated", dtype=torch.bfloat16))}


@pytest.mark.slow
def test_mixed_precision_is_alike_at_any_size(cluster):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    found = cluster.run(4, small_program("hsdp", mp_policy=policy), join=named)
    assert set(found) == {apart(small_program("fsdp", mp_policy=policy))}


@pytest.mark.parametrize("kind", ["replicated", slow("fsdp")])
def test_the_sum_is_right_at_any_scale_and_overflows_reach_a_scaler(cluster, kind):
    def gradient(step, batch):
        values = torch.randn(2, 101, generator=torch.Generator().manual_seed(8 * step + batch))
        scales = [[1e-20, 1e-8], [1e20, 1e-30], [1e10 ** (batch % 3), 0], [1, 1], [1, 1]][step]
        values *= torch.tensor(scales)[:, None]
        values[0, 100] = [values[0, 100], 3e38, torch.nan if batch == 5 else 0][max(0, step - 2)]
        return values

    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.other = (nn.Parameter(torch.zeros(101)) for _ in range(2))

        def forward(self, values):
            return 8 * (self.one * values[0] + self.other * values[1]).sum()

    def build(mesh):
        model = Two() if kind == "replicated" else fully_shard(Two(), mesh=mesh)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.GradScaler("cpu", 1.0)
        return {"model": model, "optimizer": optimizer, "scaler": scaler}

    def work(_):
        sums, scales = [], []
        for step in Training(build, gradient, global_batch=8, micro_batch=1, exact=True).steps(5):
            with step:
                scaler = step.state["scaler"]
                for values in step.batches:
                    step.backward(scaler.scale(step.model(values)))
                sums.append(
                    torch.stack([whole_of(p.grad) for p in step.model.parameters()]).numpy()
                )
                scaler.step(step.optimizer)
                scaler.update()
            scales.append(scaler.get_scale())
        return sums, scales

    sums, scales = cluster.run(3, work, join=named)[0]
    for step in range(3):
        right = sum(gradient(step, batch).double() for batch in range(8)).float()
        assert (sums[step] == right.numpy()).all()
    assert scales == [1, 1, 1, 0.5, 0.25]


@pytest.mark.parametrize("kind", [slow("replicated"), "hsdp"])
def test_clipping_works_in_an_ordinary_run(cluster, kind):
    def work(_):
        found = []
        for step in training(kind).steps(1):
            with step:
                assert isinstance(caught(step.clip_grad_norm_, 1), ConfigError)
                for x, y in step.batches:
                    step.backward((step.model(x) - y).square().mean())
                found = [norm_of(step), step.clip_grad_norm_(0.01).item(), norm_of(step)]
        return found

    for before, returned, after in cluster.run(4, work, join=named):
        assert returned == pytest.approx(before, rel=1e-12) and before > 0.1
        assert after == pytest.approx(0.01, rel=1e-4)


def norm_of(step):
    return torch.cat([whole_of(p.grad).flatten() for p in step.model.parameters()]).norm().item()


def test_the_digest_is_that_of_the_plain_model(cluster):
    def work(_):
        run = training("fsdp")
        state = run.state_dict("model")["model"]
        changed = state | {"0.bias": state["0.bias"].nextafter(torch.tensor(9.0))}
        assert run.digest() == digest(state) == digest(dict(reversed(state.items())))
        return digest(state), digest(changed)

    ((one, other),) = set(cluster.run(2, work, join=named))
    assert one != other and len(one) == 64


# What is refused


def count_tokens(model, x):
    dist.all_reduce(torch.tensor(len(x)))
    return model(x)


def gather_outputs(model, x):
    dist.all_gather([torch.empty_like(x)], x)
    return model(x)


def share_a_layer(model, x):
    x = checkpoint(model[0], x.requires_grad_(), use_reentrant=True)
    return model[1](checkpoint(model[0], x, use_reentrant=True))


@pytest.mark.parametrize(
    ("kind", "forward", "cure"),
    [
        ("replicated", count_tokens, "calls allreduce"),
        ("fsdp", gather_outputs, "calls allgather"),
        ("fsdp", share_a_layer, "use_reentrant=False"),
    ],
)
def test_a_step_that_depends_on_the_layout_is_refused(cluster, kind, forward, cure):
    with pytest.raises(ConfigError, match=cure):
        cluster.run(1, small_program(kind, forward=forward), join=named)


@pytest.mark.parametrize("has_norm", [False, True])
def test_an_optimizer_may_take_its_shards_out_only_for_what_no_cut_changes(cluster, has_norm):
    class Local(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                update = local(parameter.grad) * 0.1
                size = update.norm() if has_norm else torch.ones(9).norm()
                local(parameter).sub_(update / size)

    if has_norm:
        with pytest.raises(ConfigError, match=r"Local calls aten\.linalg_vector_norm"):
            cluster.run(2, small_program("fsdp", Local), join=named)
    else:
        found = cluster.run(2, small_program("fsdp", Local), join=named)
        assert set(found) == {apart(small_program("replicated", Local))}


@pytest.mark.slow
def test_elementwise_work_between_steps_waits_for_no_other_task(cluster):
    def average(task, point, step, _):
        if point == "between" and step.committed:
            weight = step.model.lm_head.weight.detach()
            assert weight.lerp(weight * 2, 0.3).placements == weight.placements

    work = job("fsdp", {("w1", "between", 2): die}, every_time=average, dtype="bfloat16")
    assert cluster.run(3, work, [1], join=named)[0][0] == alone(name="llama", dtype="bfloat16")


def test_a_norm_that_changes_weights_between_steps_is_refused(cluster):
    def normalize(task, point, step, _):
        if point == "between":
            (weight := step.model.lm_head.weight.detach()).div_(weight.norm())

    with pytest.raises(ConfigError, match="do both inside the block"):
        cluster.run(1, job("fsdp", every_time=normalize), join=named)


def test_dynamic_rope_is_refused(cluster):
    def build(_):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        config = transformers.LlamaConfig(
            num_hidden_layers=1, max_position_embeddings=4, rope_parameters=rope, **SIZES
        )
        model = transformers.LlamaForCausalLM(config)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def work(_):
        for step in training("replicated", build, TEXTS, exact=True).steps(1):
            run_step(step)

    with pytest.raises(ConfigError, match=r"carries the buffer .*inv_freq"):
        cluster.run(1, work, join=named)


def test_init_gives_a_sharded_model_the_weights_of_a_whole_one_in_any_run(cluster):
    def init(model):
        model[0].reset_parameters()
        model[0].weight[0].copy_(model[0].weight[5])
        nn.init.trunc_normal_(model[1].weight)
        nn.init.eye_(model[2].weight)
        rows = model[0].weight[2:4]
        nn.init.kaiming_uniform_(model[2].weight.T[:, 3:])
        model[0].weight.add_(1)
        rows.mul_(0.5)
        model[0].weight[7] = 0
        for layer in model[1:]:
            nn.init.normal_(layer.bias)

    def work(_, is_sharded=True):
        def build(mesh):
            with torch.device("meta"):
                model = nn.Sequential(nn.Embedding(8, 7, 5), nn.Linear(7, 50), nn.Linear(7, 7))
            return {"model": fully_shard(model, mesh=mesh) if is_sharded else model}

        return training("fsdp", build, init=init).digest()

    assert set(cluster.run(3, work, join=named)) == {apart(lambda _: work(_, is_sharded=False))}


def test_data_that_is_not_repeatable_is_refused(cluster):
    class Noisy(list):
        def __getitem__(self, index):
            return torch.tensor([float(os.urandom(1)[0] + 256 * os.urandom(1)[0])] * 5).double()

    def work(_):
        for options in (
            {"exact": True, "repeatable": False},
            {"audit": 1},
            {"exact": True, "audit": 2},
        ):
            assert isinstance(caught(training, "replicated", **options), ConfigError)
        for step in training("replicated", dataset=Noisy(range(9)), exact=True).steps(1):
            with step:
                list(step.batches)

    with pytest.raises(ConfigError, match="asked twice"):
        cluster.run(1, work, join=named)


def test_another_platform_is_turned_away_and_named_on_a_resume(cluster, tmp_path):
    options = {"checkpoints": tmp_path / "saved", "steps": 3}
    (member,) = cluster.start(
        1, job("replicated", {("w0", "between", 1): hold}, **options), join=named
    )
    member.event()
    threads = {"OMP_NUM_THREADS": "2"}
    newcomer = cluster.spawn("w1", job("replicated", **options), threads, join=named)
    member.say()
    with pytest.raises(CollectiveMismatch, match="one kind of device"):
        newcomer.result()
    member.result()
    end_the_job(cluster)

    def resume(task):
        warnings = collect_warnings()
        job("replicated", **options)(task)
        return warnings

    ((warning,),) = cluster.run(1, resume, environment=threads, join=named)
    assert "its bits may differ" in warning


@pytest.mark.parametrize(
    ("flags", "chosen", "threads"), [(["--exact"], "", 1), ([], "", 1), slow([], "2", 2)]
)
def test_the_threads_do_not_follow_the_tasks(tmp_path, flags, chosen, threads):
    (tmp_path / "job.py").write_text("import os, json; print(json.dumps(dict(os.environ)))")
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    environment |= {"OMP_NUM_THREADS": chosen} if chosen else {}
    output = command("run", "-n", 1, *flags, tmp_path / "job.py", env=environment).stdout
    with mock.patch.dict(os.environ, json.loads(output.partition("] ")[2]), clear=True):
        assert platform.choose_threads() == threads and platform.is_asked_for() == bool(flags)
