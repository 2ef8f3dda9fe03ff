"""Each row is trained on once, and loaders' workers draw as the stock classes' do."""

import functools
import importlib
import os
import random

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from groupcomm import StateDiverged
from tests import slow
from tests.cluster import caught
from tests.integration.trainers import jobs
from tests.integration.trainers.jobs import killed

ROWS = 44  # five and a half steps


class Counts(torch.nn.Module):
    """Each weight goes up by the same amount whenever its row is trained on."""

    def __init__(self):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(ROWS))

    def forward(self, row):
        return {"loss": -self.counts[row].sum()}


class Rows(IterableDataset):
    def __init__(self, seed=0):
        self.seed, self.read = seed, 0

    def __iter__(self):
        for row in random.Random(self.seed).sample(range(ROWS), ROWS):
            self.read += 1
            yield {"row": row}


def shuffled_with_no_seed():
    datasets = importlib.import_module("datasets")
    halves = [datasets.Dataset.from_dict({"row": range(n, ROWS, 2)}) for n in range(2)]
    streams = [half.to_iterable_dataset(num_shards=2).shuffle(buffer_size=8) for half in halves]
    return datasets.concatenate_datasets(streams).shuffle(buffer_size=8)


def count(make_stream, faults=(), resume=None, epochs=1):
    Trainer = importlib.import_module("groupcomm.transformers").Trainer

    class Strike(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            jobs.strike(dict(faults), "end", state.global_step)

    sizes = {"max_steps": 6 * epochs, "per_device_train_batch_size": 4, "max_grad_norm": 0}
    rate = {"optim": "sgd", "learning_rate": 2, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments("run", use_cpu=True, **sizes, **rate)
    trainer = Trainer(Counts(), arguments, train_dataset=make_stream(), callbacks=[Strike()])
    trainer.train(resume)
    return set(trainer.model.counts.round().tolist()), getattr(trainer.train_dataset, "read", None)


def job(*arguments, **settings):
    return functools.partial(count, *arguments, **settings)


def test_a_stream_shuffled_with_no_seed_gives_each_row_once_through_a_kill(cluster):
    script = job(shuffled_with_no_seed, {"w0": killed("end", 2)})
    assert jobs.run(cluster, script, without=[0], tasks=2) == [({1}, None)]


def test_streams_that_differ_follow_the_oldest_tasks_and_stop_without_it(cluster):
    assert [counts for counts, _ in jobs.run(cluster, job(lambda: Rows(None)), tasks=2)] == [
        {1}
    ] * 2
    jobs.end_the_job(cluster)
    _, survivor = jobs.start(cluster, job(lambda: Rows(None), {"w0": killed("end", 2)}), 2)
    assert isinstance(error := caught(survivor.result), StateDiverged) and "seed" in str(error)
    assert (cluster.folder / "run/checkpoint-2").exists()


@pytest.mark.parametrize("is_left_alone", [False, slow(True)])
def test_a_newcomer_reads_a_stream_only_if_no_reader_is_left(cluster, is_left_alone):
    faults = {"w0": [("end", 2, jobs.admit), *killed("end", 4) * is_left_alone]}
    script = job(Rows, faults | {"w1": killed("end", 1)})
    first, _ = jobs.start(cluster, script, 2)
    assert jobs.add_newcomer(cluster, script, first, 2).result() == ({1}, ROWS * is_left_alone)


@pytest.mark.slow
def test_a_resume_finds_its_place_in_a_streams_second_epoch(cluster):
    script = functools.partial(job, shuffled_with_no_seed, resume=True, epochs=2)
    jobs.preempt(cluster, script, "end", 8, tasks=2)
    assert jobs.run(cluster, script(), tasks=1) == [({2}, None)]


class Noisy(Dataset):
    generator = None

    def __init__(self, seed):
        self.seed = seed

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(
            self.seed or get_worker_info().seed
        )
        return torch.tensor([self.generator.random(), os.getpid()])


@pytest.mark.parametrize("persists", [False, True])
def test_workers_draw_anew_in_each_epoch(cluster, persists):
    def work():
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                seen.extend(batch.tolist())
                return self.line(batch[:, :1]).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        module, seen = Module(), []
        module.line = torch.nn.Linear(1, 1)
        options = {"persistent_workers": persists, "multiprocessing_context": "fork"}
        loader = DataLoader(Noisy(7 * persists), 2, num_workers=1, **options)
        Trainer = importlib.import_module("groupcomm.lightning").Trainer
        Trainer(max_epochs=3, barebones=True).fit(module, loader)
        return [set(column) for column in zip(*seen, strict=True)]

    (draws, workers), (others, _) = jobs.run(cluster, work, tasks=2)
    assert len(draws) == 12 and len(workers) == (1 if persists else 3)
    assert persists or draws.isdisjoint(others)
