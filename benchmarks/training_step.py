"""`Training` on a transformer: a step beside stock DDP and FSDP2, and the cost of a loss."""

import contextlib
import ctypes
import gc
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.speed_task import peak_mib, reset_peak
from benchmarks.tables import figure, table
from groupcomm.torch import Training
from groupcomm.torch.training.accumulation import Accumulation
from groupcomm.torch.training.attributes import Attributes
from groupcomm.torch.training.buffer_rules import BufferRules
from groupcomm.torch.training.gradients import GradientSums
from groupcomm.torch.training.health.late_changes import LateChanges
from groupcomm.torch.training.health.lateness import StepWatchdog
from groupcomm.torch.training.health.shadow import Shadow
from groupcomm.torch.training.health.state_checks import StateChecks
from groupcomm.torch.training.health.step_checks import StepChecks
from groupcomm.torch.training.passes import Passes
from tests.cluster import die, own_cluster, tell
from tests.training_jobs import named

WARM_UP, STEPS, MICRO_BATCH, STRUCK = 3, 40, 2, 4
BATCH_SECONDS = 0.02


def transformer(mesh=None):
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 7), nn.Linear(512, 10))  # 22 million
    warnings.filterwarnings("ignore", ".*returned a view tensor")
    for part in (*model[0].layers, model) if mesh else ():
        fully_shard(part, mesh=mesh)
    return model


def batch(*_):
    return torch.randn(MICRO_BATCH, 16, 512)


def make_training(sharded, batches, data=batch, **options):
    def build(mesh):
        model = transformer(mesh if sharded else None)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    logging.getLogger("groupcomm").setLevel(logging.ERROR)
    sizes = {"global_batch": batches * MICRO_BATCH, "micro_batch": MICRO_BATCH}
    return Training(build, data, **sizes, **options)


def run_step(step, before_backward=lambda: None):
    with step:
        for inputs in step.batches:
            loss = step.model(inputs).square().mean()
            before_backward()
            step.backward(loss)
        step.optimizer.step()


class AddedWork:
    """Counts the process's CPU time, but for the work that a stock step does too."""

    def __init__(self):
        self.seconds, self._counts, self._since = 0.0, [True], time.process_time()
        self.checking = 0.0
        self.time_checks()
        for owner, name in (torch.Tensor, "backward"), (GradientSums, "send_the_rest"):
            setattr(owner, name, self.counting(False)(getattr(owner, name)))
        for name in "_before_forward", "_after_forward", "_note_route", "_even_out":
            setattr(Passes, name, self.counting(True)(getattr(Passes, name)))

    def time_checks(self):
        """Also count, in `checking`, the time of all that serves only the run's checks."""
        parts = {
            Accumulation: ["_add_up_gradient", "restart_stopwatch"],
            Attributes: ["note"],
            BufferRules: ["begin", "take_batch", "end"],
            LateChanges: ["note_commit", "note_next_step"],
            StateChecks: ["compare"],
            Shadow: ["observe", "note_loss"],
            StepChecks: [
                *("__init__", "note_passes", "news", "take_news"),
                *("guard_optimizers", "may_step", "finding", "note_commit"),
            ],
            StepWatchdog: ["_tick", "_read"],
        }
        for owner, names in parts.items():
            for name in names:
                setattr(owner, name, self._timing(getattr(owner, name)))

    def _timing(self, function):
        def timed(*arguments, **keywords):
            before, began = self.checking, time.thread_time()
            result = function(*arguments, **keywords)
            self.checking = before + time.thread_time() - began  # in place of any nested call's
            return result

        return timed

    @contextlib.contextmanager
    def counting(self, counts):
        self._settle()
        self._counts.append(counts)
        yield
        self._settle()
        self._counts.pop()

    def _settle(self):
        before, self._since = self._since, time.process_time()
        self.seconds += (self._since - before) * self._counts[-1]


def keep_freed_memory():
    """Otherwise glibc's returning of memory adds up to 10% in page faults to either side."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def race(sharded, snapshot_every, folder):
    """Both train in the same tasks, a step in turn, on one backend, with a micro-batch a task."""
    keep_freed_memory()
    dist.init_process_group("groupcomm")
    group, added = dist.new_group(), AddedWork()
    if sharded:
        model = transformer(DeviceMesh.from_group(group, "cpu"))
    else:
        model = DistributedDataParallel(transformer(), process_group=group)
    optimizer, marks = torch.optim.AdamW(model.parameters()), []
    data = added.counting(False)(batch)  # a stock step draws one too
    training = make_training(
        sharded, group.size(), data, snapshot_every=snapshot_every, checkpoints=folder
    )

    def stock_step():
        dist.barrier(group)
        began, worked = time.perf_counter(), time.process_time()
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()
        worked = time.process_time() - worked
        dist.barrier(group)
        # Comparisons take a share of the run's time, and stock's turn is no part of that.
        training._run.state_checks._due += time.perf_counter() - began
        marks.append(
            (
                time.perf_counter(),
                time.perf_counter() - began,
                added.seconds,
                worked,
                added.checking,
            )
        )

    # A loop's last step takes a snapshot, so the short loops take the memory for later ones.
    ends = *range(1, WARM_UP + 1), WARM_UP + STEPS + 1
    for step in itertools.chain.from_iterable(map(training.steps, ends)):
        with added.counting(False):
            for parameter in step.optimizer.param_groups[0]["params"]:
                parameter.grad = None  # or the step would free the gradients, as stock's does
        with step:
            for inputs in step.batches:
                with added.counting(False):
                    stock_step()  # here, where `Training` does not look at the program's calls
                    loss = step.model(inputs).square().mean()
                step.backward(loss)
                with added.counting(False):
                    del loss
            with added.counting(False):
                step.optimizer.step()
    first, *timed = marks[WARM_UP:]
    stock, stock_work = (sum(mark[place] for mark in timed) for place in (1, 3))
    ours, added_work = timed[-1][0] - first[0] - stock, timed[-1][2] - first[2]
    checks = timed[-1][4] - first[4]
    return [1e3 * seconds / STEPS for seconds in (ours, stock, added_work, checks, stock_work)]


def lose_a_task(sharded, tasks, task):
    """Return when each step committed, and the peak memory of a steady step and of the rebuild."""

    def strike():
        if (task, step.number) == ("w0", STRUCK):
            tell(time.monotonic())
            die()

    gc.unfreeze()  # so that collections take as long as in a process that was not forked
    gc.collect()
    commits, peaks = {}, {}
    for step in make_training(sharded, tasks).steps(STRUCK + 5):
        if "failed" in peaks:
            peaks.setdefault("rebuild", peak_mib())
        run_step(step, strike)
        if step.committed:
            commits[step.number] = time.monotonic()
        else:
            peaks["failed"] = reset_peak()
        if step.number == STRUCK - 2:
            reset_peak()
        elif step.number == STRUCK - 1:
            peaks["steady"] = peak_mib()
    return commits, peaks


def in_cluster(tasks, work, use):
    with own_cluster() as cluster:
        return use(cluster.start(tasks, work, join=named))


def step_rows():
    for (sharded, every), tasks in itertools.product([(False, 1), (True, 20), (True, 1)], (2, 4)):
        with tempfile.TemporaryDirectory() as folder:
            work = lambda _, given=(sharded, every, folder): race(*given)  # noqa: E731
            results = in_cluster(tasks, work, lambda workers: [each.result() for each in workers])
        ours, stock, added, checks, whole = map(statistics.mean, zip(*results, strict=True))
        name = f"FSDP2, `snapshot_every={every}`" if sharded else "replicated"
        times = f"{ours:.0f}", f"{stock:.0f}", f"{ours / stock:.2f}"
        yield name, tasks, *times, f"{added:.1f}", f"{added / whole:.1%}", f"{checks / whole:.1%}"


def straggle(task):
    """Return the median step once w1 takes five times as long for a batch as the other two."""

    def build(_):
        model = nn.Linear(8, 8)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    ends = []
    training = Training(build, torch.eye(8), global_batch=12, micro_batch=1)
    for step in training.steps(STEPS):
        seconds = BATCH_SECONDS * (5 if task == "w1" and step.number >= 10 else 1)
        run_step(step, lambda seconds=seconds: time.sleep(seconds))
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(ends[20:]))


def straggler_rows():
    found = in_cluster(3, straggle, lambda workers: workers[0].result())
    even, best = 4 * 5 * BATCH_SECONDS, 6 * BATCH_SECONDS  # the best shares are 6, 1 and 5
    yield *(f"{1e3 * each:.0f}" for each in (even, best, found)), f"{found / best:.2f}"


def loss_rows():
    for sharded, tasks in itertools.product((False, True), (2, 4)):
        work = lambda task, sharded=sharded, tasks=tasks: lose_a_task(sharded, tasks, task)  # noqa: E731
        killed, results = in_cluster(
            tasks, work, lambda w: (w[0].event(), [x.result() for x in w[1:]])
        )
        commits = results[0][0]
        step = statistics.median(commits[n + 1] - commits[n] for n in range(STRUCK, STRUCK + 4))
        peaks = max((peaks for _, peaks in results), key=lambda p: p["rebuild"] / p["steady"])
        name = "FSDP2" if sharded else "replicated"
        times = f"{step:.2f}", f"{commits[STRUCK] - killed - step:.2f}"
        yield (
            name,
            f"{tasks} to {tasks - 1}",
            *times,
            figure(peaks["steady"]),
            figure(peaks["rebuild"]),
        )


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    headings = ["model", "tasks", "Training", "stock", "ratio", "added work", "of stock's work"]
    title = "A step of a transformer with 22 million parameters, ms"
    table(title, [*headings, "the checks' part"], step_rows())
    headings = ["dealt evenly", "the best possible", "Training", "ratio"]
    table("A step with one task of three five times slower, ms", headings, straggler_rows())
    headings = [
        "model",
        "tasks",
        "the repeated step, s",
        "the rest, s",
        "steady MiB",
        "rebuild MiB",
    ]
    table("From a kill to the commit of the repeated step", headings, loss_rows())


if __name__ == "__main__":
    main()
