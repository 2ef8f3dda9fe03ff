"""Checkpoints as people use them: on request, on a full disk, and with an edited script."""

import errno
import logging

import pytest
import torch
from torch import nn

from groupcomm import ConfigError
from groupcomm.torch.state.storage import Storage
from tests.cluster import caught, die
from tests.training_jobs import entries, flat, named, network, shard, training

both_kinds = pytest.mark.parametrize("kind", ["replicated", "fsdp"])


def train(run, steps, after=lambda _: None):
    """Return this task's examples."""
    seen = []
    for step in run.steps(steps):
        with step:
            for x, *_ in step.batches:
                seen += x[:, 0].tolist()
                step.backward(step.model(x).square().mean())
            step.optimizer.step()
        if step.committed:
            after(step)
    return seen


def steps_in(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("step-0*"))


def collect_warnings():
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("groupcomm").addHandler(handler)
    return found


@both_kinds
@pytest.mark.parametrize(("keep", "left"), [(None, [1, 2, 4]), (1, [4])])
def test_save_writes_one_now_and_so_many_stay(cluster, tmp_path, kind, keep, left):
    def work(_):
        def after(step):
            if step.number in (0, 3):
                run.save()
            step.state["log"]["begun"] += 1  # which the last checkpoint must have

        run = training(kind, checkpoints=tmp_path, checkpoint_every=2, keep_checkpoints=keep)
        train(run, 4, after)
        return run.state_dict("log")

    for _ in ("a run", "its resumption"):
        assert cluster.run(2, work, join=named) == [{"log": {"begun": 4}}] * 2
        assert steps_in(tmp_path) == left


@both_kinds
def test_a_last_checkpoint_that_fails_raises_and_the_state_can_still_be_saved(
    cluster, tmp_path, kind
):
    def work(_):
        def fail(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        rename, Storage.rename = Storage.rename, fail
        run = training(kind, checkpoints=tmp_path, checkpoint_every=2)
        errors = caught(train, run, 3), caught(run.save)
        Storage.rename = rename
        run.save() if kind == "fsdp" else train(run, 3)
        return errors

    for errors in cluster.run(2, work, join=named):
        assert all(isinstance(e, ConfigError) and "step 3: [Errno 28]" in str(e) for e in errors)
    assert steps_in(tmp_path) == [3]


@both_kinds
def test_a_resume_with_another_batch_misses_nothing_and_names_what_it_overrides(
    cluster, tmp_path, kind
):
    def resume(steps, batch, rate):
        def build(mesh):
            model = shard(nn.Sequential(nn.Linear(1, 2)), mesh, kind)
            optimizer = torch.optim.SGD(model.parameters(), rate)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

        def work(_):
            warnings, rows = (
                collect_warnings(),
                torch.utils.data.TensorDataset(torch.arange(99.0)[:, None]),
            )
            run = training(
                kind, build, rows, global_batch=batch, shuffle=False, checkpoints=tmp_path
            )
            return train(run, steps, lambda step: step.state["scheduler"].step()), warnings

        return cluster.run(1, work, join=named)[0]

    assert resume(2, 4, 1e-9) == (list(range(8)), [])
    assert resume(3, 12, 1e-9) == (list(range(8, 20)), [])
    seen, (warning,) = resume(4, 8, 2e-9)
    assert seen == list(range(20, 28))
    assert "optimizer['param_groups'][0]['lr'] from 1e-09 to 2e-09" in warning
    assert resume(5, 8, 1e-9) == (list(range(28, 36)), [])


@pytest.mark.parametrize("kind", ["replicated", "fsdp", "hsdp"])
def test_state_dict_gives_only_the_named_entries_and_only_to_the_main_task(cluster, kind):
    def work(task):
        run = training(kind, lambda mesh: entries(shard(network(), mesh, kind)))
        train(run, 2)
        everything = run.state_dict()
        if task == "w0":
            die()
        part = run.state_dict("model", main_only=True)
        is_alike = part and list(part) == ["model"] and torch.equal(flat(part), flat(everything))
        return run.is_main, is_alike, str(caught(run.state_dict, "modle")) if part else ""

    main, other = cluster.run(3, work, [0], join=named)
    assert main[:2] == (True, True) and "did you mean 'model'" in main[2]
    assert other == (False, None, "")


def test_a_copy_in_memory_that_was_taken_ahead_has_its_own_step(cluster, tmp_path):
    def build(_):
        model = network()
        model.register_buffer("large", torch.zeros(5 << 20))
        return entries(model)

    def work(_):
        options = {"checkpoints": tmp_path, "checkpoint_every": 5, "keep_checkpoints": None}
        run, prepared = training("replicated", build, **options), []
        for step in run.steps(11):
            with step:
                list(step.batches)
                step.model.large.add_(1)
            prepared += [step.number] * bool(run._saver._rooms)
        return prepared

    assert cluster.run(1, work, join=named)[0][0] == 4
    for number in 5, 10:
        saved = torch.load(tmp_path / f"step-{number:09}.pt")["state"]["model"]["large"]
        assert saved.unique().tolist() == [number]
