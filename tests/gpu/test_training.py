"""`Training` through faults, beside one undisturbed task."""

import functools
import threading
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

from groupcomm import DeviceFailed
from groupcomm.torch import Training
from tests import training_jobs
from tests.cluster import die, freeze, own_cluster, until
from tests.gpu import DEVICE, as_host, needs_gpu
from tests.integration.torch.training.test_optimizers import in_plain_torch
from tests.integration.torch.training.test_optimizers import job as optimizer_job
from tests.odd_optimizers import Lookahead
from tests.training_jobs import KINDS, end_the_job, hold, named, start_impatient_drivers

pytestmark = needs_gpu
TEXTS = torch.randint(97, (200, 64), generator=torch.Generator().manual_seed(0))


def start(cluster, count, work, **arguments):
    return [
        cluster.spawn(f"w{n}", work, as_host(n), join=named, min_tasks=count, **arguments)
        for n in range(count)
    ]


def add_newcomer(cluster, host, number, work):
    host.event()
    environment = as_host(number) | {"GROUPCOMM_REPLACEMENT": "1"}
    newcomer = cluster.spawn(f"w{number}", work, environment, join=named)
    host.say()
    return newcomer


def alone(work):
    with own_cluster() as cluster:
        return start(cluster, 1, work)[0].result()


def hang():
    threading.Event().wait()


def small(kind, faults=None, **options):
    return training_jobs.job(kind, faults, **{"backend": None, "device": DEVICE} | options)


def check(workers):
    results = [worker.result() for worker in workers]
    expected = alone(small("replicated"))[0]
    for weights, *_ in results:
        np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-9)
    return results


@pytest.mark.parametrize(
    ("kind", "count", "point", "backend"),
    [
        ("replicated", 3, "backward", None),
        ("replicated", 3, "connecting", None),
        ("fsdp", 3, "forward", None),
        ("fsdp", 3, "mirroring", None),
        ("hsdp", 4, "backward", None),
        ("replicated", 3, "backward", "groupcomm"),
        ("fsdp", 3, "backward", "groupcomm"),
    ],
)
def test_a_kill_and_a_newcomer_leave_no_trace(cluster, kind, count, point, backend):
    step = -1 if point == "connecting" else 2
    work = small(kind, {("w0", point, step): die, ("w1", "between", 3): hold}, backend=backend)
    _, *survivors = start(cluster, count, work)
    check([*survivors, add_newcomer(cluster, survivors[0], count, work)])


@pytest.mark.parametrize(
    ("kind", "fault"), [("replicated", hang), ("fsdp", hang), ("fsdp", freeze)]
)
def test_the_others_go_on_without_a_task_that_hangs_or_freezes(cluster, kind, fault):
    cluster.embed_driver(heartbeat_timeout=10)
    check(start(cluster, 3, small(kind, {("w1", "forward", 4): fault}, step_timeout=5))[::2])


@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_the_others_go_on_without_a_gpu_that_is_stuck(cluster, kind):
    def spin():
        torch.cuda._sleep(60 * 10**9)  # cycles, which is half a minute or more

    work = small(kind, {("w1", "forward", 4): spin}, step_timeout=4)
    first, _, last = start(cluster, 3, work)
    check([first, last])
    assert cluster.status()["tasks"]["w1"]["reason"].startswith("it is late")


@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_the_others_go_on_after_a_device_side_assertion(cluster, kind):
    def trip():
        torch.zeros(2, device=DEVICE)[torch.tensor([5], device=DEVICE)].sum().item()

    first, broken, last = start(cluster, 3, small(kind, {("w1", "forward", 2): trip}))
    check([first, last])
    with pytest.raises((RuntimeError, DeviceFailed, EOFError)):
        broken.result()


def test_a_replay_leaves_no_trace(cluster):
    work = small("fsdp", {("w0", "backward", 3): die}, snapshot_every=4)
    (_, attempts, _), _ = check(start(cluster, 3, work)[1:])
    assert attempts[1] == 2


@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_a_run_resumes_on_fewer_tasks(cluster, kind):
    options = {"checkpoints": cluster.folder / "checkpoints", "pin_memory": True, "num_workers": 1}
    for worker in start(cluster, 3, small(kind, steps=3, checkpoint_every=2, **options)):
        worker.result()
    end_the_job(cluster)
    assert [*check(start(cluster, 2, small(kind, **options)))[0][1]] == [3, 4, 5]


@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_a_task_with_no_majority_saves_behind_a_stuck_collective(cluster, kind):
    start_impatient_drivers(cluster)
    folder = cluster.folder / "checkpoints"
    start(cluster, 2, small(kind, {("w0", "backward", 3): freeze}, checkpoints=folder))
    until(lambda: list(folder.glob("rescue-*")))
    end_the_job(cluster)
    assert [*check(start(cluster, 1, small(kind, checkpoints=folder)))[0][1]] == [3, 4, 5]


@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_losses_leave_no_memory_behind_and_give_no_warning_of_torchs(cluster, kind):
    def work(task):
        used, faults = [], {("w1", "backward", 1): die, ("w2", "backward", 3): die}
        note = lambda: used.append(torch.cuda.memory_allocated())  # noqa: E731
        faults |= {("w0", "between", number): note for number in (0, 5)}
        with warnings.catch_warnings(record=True) as said:
            small(kind, faults)(task)
        return used, [str(each.message) for each in said if "groupcomm" in each.filename]

    (before, after), said = start(cluster, 3, work)[0].result()
    assert after < before + (1 << 20) and not said


@pytest.mark.parametrize(("kind", "every"), [("replicated", 1), ("fsdp", 4)])
def test_an_optimizer_keeps_what_its_state_dict_leaves_out(cluster, kind, every):
    options = {"backend": None, "device": DEVICE, "snapshot_every": every}
    work = optimizer_job(kind, Lookahead, 10, {("w0", 5): die}, **options)
    for survivor in start(cluster, 3, work)[1:]:
        np.testing.assert_allclose(survivor.result(), in_plain_torch(Lookahead), rtol=0, atol=1e-9)


def language_model(task, kind, name, faults=(), steps=8, scaled=False, compiled=False, **options):
    """With the kernels that transformers chooses, in mixed precision."""

    def build(mesh):
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
        config = transformers.AutoConfig.for_model(name, vocab_size=97, **sizes, **heads)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for layer in model.model.layers if compiled else ():
            layer.mlp.compile()
        for part in (*model.model.layers, model) if kind != "replicated" else ():
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=not options.get("exact"))
        scaler = torch.amp.GradScaler(DEVICE, enabled=scaled)
        return {"model": model, "optimizer": optimizer, "scaler": scaler}

    pending, losses = dict(faults), {}
    training = Training(build, TEXTS, global_batch=20, micro_batch=4, **KINDS[kind], **options)
    for step in training.steps(steps):
        with step:
            scaler = step.state["scaler"]
            for tokens in step.batches:
                with torch.autocast(DEVICE, torch.float16 if scaled else torch.bfloat16):
                    loss = step.model(tokens, labels=tokens, use_cache=False).loss
                pending.pop((task, step.number), lambda: None)()
                step.backward(scaler.scale(loss))
            scaler.unscale_(step.optimizer)
            torch.nn.utils.clip_grad_norm_(step.model.parameters(), 1.0)
            scaler.step(step.optimizer)
            scaler.update()
        if step.committed:
            losses[step.number] = step.loss
    return training.digest(), losses


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("replicated", {"scaled": True}),
        ("replicated", {"compiled": True}),
        ("fsdp", {"snapshot_every": 4}),
    ],
)
def test_a_language_model_keeps_its_losses_through_a_kill(cluster, kind, options):
    work = functools.partial(language_model, kind=kind, name="llama", **options)
    _, survivor, _ = start(cluster, 3, functools.partial(work, faults={("w0", 6): die}))
    assert survivor.result()[1] == pytest.approx(alone(work)[1], rel=2e-3)


@pytest.mark.parametrize(
    ("kind", "count", "name"),
    [("replicated", 3, "mixtral"), ("fsdp", 3, "llama"), ("hsdp", 4, "mixtral")],
)
def test_an_exact_run_has_one_digest(cluster, kind, count, name):
    work = functools.partial(language_model, name=name, exact=True)
    struck = functools.partial(work, kind=kind, faults={("w0", 3): die}, audit=0.5)
    digests = {worker.result()[0] for worker in start(cluster, count, struck)[1:]}
    assert digests == {alone(functools.partial(work, kind="replicated"))[0]}
