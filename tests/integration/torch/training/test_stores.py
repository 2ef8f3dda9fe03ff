"""Checkpoints in the background, at URLs, and in folders that tasks may or may not share."""

import os
import shutil
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileSystem

from groupcomm import ConfigError
from groupcomm.torch import Elastic
from groupcomm.torch.state import checkpoints
from groupcomm.torch.state.storage import Storage
from groupcomm.torch.training import saving
from tests import s3
from tests.cluster import PATIENCE, caught, die, until
from tests.integration.torch.training.test_checkpoints import (
    both_kinds,
    collect_warnings,
    steps_in,
    train,
)
from tests.integration.torch.training.test_faults import check
from tests.torch_tasks import stock_world
from tests.training_jobs import INPUTS, STEPS, end_the_job, flat, job, named, network, training


class PlainStore(LocalFileSystem):
    """As an FTP server, it shows a file while that is being written. It has no rename."""

    mv = rename = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("plain://"))


def die_in_a_write(storage_name):
    def writing(self, name, scratch, usual=Storage.writing):
        manager = usual(self, name, scratch)
        if name.startswith(storage_name):
            file = manager.__enter__()
            file.write(bytes(60 << 20))  # which is more than one part of an upload
            die()
        return manager

    Storage.writing = writing


@pytest.fixture(params=["s3", "plain"])
def store(request, tmp_path):
    """Give a URL, and what a task needs in order to reach it."""
    if request.param == "plain":
        yield f"plain://{tmp_path}/run[1]", {}
        return
    with s3.server(tmp_path) as variables:
        yield "s3://bucket/run[1]", variables


def with_stores(work):
    return lambda task: fsspec.register_implementation("plain", PlainStore) or work(task)


@both_kinds
def test_at_a_url_a_checkpoint_is_whole_or_does_not_count(cluster, store, kind):
    url, variables = store
    settings = {"join": named, "environment": variables}

    def attempt(count, *dead, **options):
        def work(task):
            warnings = collect_warnings()
            if dead:
                die_in_a_write(f"step-{options['steps']:09}")
            return job(kind, checkpoints=url, checkpoint_every=2, **options)(task), warnings

        results = cluster.run(count, with_stores(work), dead, **settings)
        end_the_job(cluster)
        return results

    def look(_):
        files, root = fsspec.url_to_fs(url)
        state = {"model": network().state_dict()}
        if kind == "replicated":
            state = torch.load(files.open(f"{root}/step-{STEPS:09}.pt"))["state"]
        else:
            dcp.load(state, checkpoint_id=f"{url}/step-{STEPS:09}", no_dist=True)
        return sorted(Path(each).stem for each in files.ls(root, detail=False)), flat(state).numpy()

    attempt(1, 0, steps=2)  # the very first checkpoint is cut short, and then a later one
    attempt(2, steps=2)
    attempt(1, 0, steps=4)
    results, warnings = zip(*attempt(3), strict=True)
    check(results)
    assert list(results[0][1]) == [2, 3, 4, 5] and not any(warnings)
    ((names, weights),) = cluster.run(1, with_stores(look), **settings)
    assert names == [".folder-id", "step-000000004", "step-000000006"]
    assert np.array_equal(weights, results[0][0]) and not Path("s3:").exists()


def test_a_checkpoint_outlasts_a_failure_to_write_it_again(cluster, tmp_path):
    def work(_, fails):
        def write_state(state, file, usual=checkpoints.write_state):
            usual(state, file)
            if "step-" in file._file.path:
                file._file.truncate(100)
                raise OSError("the connection is lost")

        run = training("replicated", checkpoints=f"plain://{tmp_path}/run", keep_checkpoints=1)
        seen = train(run, 3)
        checkpoints.write_state = write_state
        return seen, fails and str(caught(run.save))

    ((_, error),) = cluster.run(1, with_stores(lambda _: work(_, True)), join=named)
    assert "the connection is lost" in error
    assert cluster.run(1, with_stores(lambda _: work(_, False)), join=named) == [([], False)]


def test_a_replacement_joins_while_the_store_is_down(cluster, tmp_path):
    def work(task):
        folder = tmp_path / "run" if task[0] == "w" else "/dev/null/run"
        faults = {("w1", "forward", 1): die}
        return caught(job("replicated", faults, checkpoints=folder, min_tasks=2), task)

    survivor, victim = cluster.start(2, work, join=named)
    victim.process.join()
    newcomer = cluster.spawn("n0", work, {"GROUPCOMM_REPLACEMENT": "1"}, join=named)
    for worker in newcomer, survivor:  # it has trained to the end, and its folder is still down
        assert "n0 could not save the checkpoint of step 6" in str(worker.result())


def test_a_write_that_fails_leaves_the_object_as_it_was(cluster, tmp_path):
    def work(_):
        assert "bucket does not exist" in str(caught(Storage("s3://bukcet/run").open))
        storage = Storage("simplecache::s3://bucket/run").open()
        with storage.writing("file", "") as file:
            file.write(b"old")
        for nbytes in 10, 60 << 20:
            with pytest.raises(KeyError), storage.writing("file", "") as file:
                file.write(bytes(nbytes)), {}["failure"]
        return storage.read("file")

    with s3.server(tmp_path) as variables:
        assert cluster.run(1, work, join=named, environment=variables) == [b"old"]


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("gs://bucket/run", "install gcsfs"),
        ("s4://user:hidden@bucket/run", "in s4://bucket/run: Protocol not known: s4"),
        ("", "checkpoints is empty"),
        (Path("s3://bucket/run"), "lost a slash"),
        ("memory://old/run", "there is a local folder memory:/old/run"),
    ],
)
def test_a_store_that_cannot_serve_is_named_at_the_start(location, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("memory:/old/run").mkdir(parents=True)
    with pytest.raises(ConfigError, match=words):
        Storage(location)


@both_kinds
def test_steps_go_on_while_a_checkpoint_is_written_from_a_copy(cluster, tmp_path, kind):
    def work(_):
        def rename(*arguments, usual=Storage.rename):
            assert is_free.wait(PATIENCE)
            usual(*arguments)

        def after(step):
            if step.number == 6:
                assert not steps_in(tmp_path)
                run.state_dict()  # so all tasks have looked
                is_free.set()
                until(lambda: steps_in(tmp_path) == [2])  # with no further call of the run's
                until(lambda: not run._saver.backlog)
                run.state_dict()

        is_free, Storage.rename, saving._MOST_BYTES = threading.Event(), rename, 0
        warnings = collect_warnings()
        run = training(kind, checkpoints=tmp_path, checkpoint_every=2, keep_checkpoints=3)
        train(run, 8, after)
        return [each for each in warnings if "mirroring" not in each]

    (warning,), _ = cluster.run(2, work, join=named)
    assert steps_in(tmp_path) == [2, 7, 8] and "is put off" in warning

    def weights(_, **options):
        train(run := training(kind, **options), 2)
        return flat(run.state_dict()).tolist()

    for path in tmp_path.glob("step-*[78]*"):
        path.rename(path.with_name(f"aside{path.name}"))
    resumed = cluster.run(1, lambda _: weights("", checkpoints=tmp_path), join=named)
    np.testing.assert_allclose(resumed, cluster.run(1, weights, join=named), rtol=0, atol=1e-9)


def test_copies_of_a_folder_are_told_apart_and_a_change_of_mode_is_no_copy(cluster, tmp_path):
    def work(task, kind, steps):
        folder = tmp_path / kind / task
        return job(kind, steps=steps, checkpoints=folder)(task)

    for kind in "replicated", "fsdp":
        cluster.run(1, lambda task, kind=kind: work(task, kind, 2), join=named)
        shutil.copytree(tmp_path / kind / "w0", tmp_path / kind / "w1")
    check(cluster.run(2, lambda task: work(task, "replicated", STEPS), join=named))
    assert steps_in(tmp_path / "replicated/w0") == steps_in(tmp_path / "replicated/w1") == [2, 6]
    workers = cluster.start(2, lambda task: work(task, "fsdp", STEPS), join=named)
    assert all("that all tasks share" in str(caught(each.result)) for each in workers)

    def after_chmod(task):
        (tmp_path / "fsdp/w0/.folder-id").chmod(0o600 + int(task[1]))
        return job("fsdp", checkpoints=tmp_path / "fsdp/w0")(task)

    check(cluster.run(2, after_chmod, join=named))


def test_a_newcomer_that_does_not_share_the_folder_fails_the_last_checkpoint(cluster, tmp_path):
    def work(task):
        faults = {("w1", "forward", 1): die}
        return job("fsdp", faults, checkpoints=tmp_path / task[0], min_tasks=2)(task)

    survivor, victim = cluster.start(2, work, join=named)
    victim.process.join()
    for worker in cluster.spawn("n0", work, join=named), survivor:
        assert "must share a folder" in str(caught(worker.result))


def test_elastic_resumes_from_a_url(cluster, tmp_path):
    def work(_):
        elastic = Elastic(network(), checkpoints=f"plain://{tmp_path}/run", checkpoint_every=2)
        first = elastic.step
        for _ in elastic.steps(first + 2):
            elastic(INPUTS).sum().backward()
        elastic.save()
        return first

    assert [cluster.run(2, with_stores(work), join=stock_world) for _ in "ab"] == [[0, 0], [2, 2]]
