"""What an exact step costs, and how far rounding takes an ordinary run from the exact one."""

import itertools
import os
import statistics
import time

import torch

from benchmarks.speed_task import peak_mib, reset_peak
from benchmarks.tables import figure, table
from benchmarks.training_step import in_cluster, keep_freed_memory, transformer
from groupcomm.torch import Training
from tests import exact_jobs
from tests.cluster import die

TASKS, ROUNDS, WARM_UP, STEPS, LONG_RUN = 2, 3, 3, 6, 300


def time_steps(sharded, batches, **options):
    """Return the median step, the peak memory, and the bytes that a step sends."""

    def build(mesh):
        model = transformer(mesh if sharded else None)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    keep_freed_memory()
    sizes = {"global_batch": 4 * batches * TASKS, "micro_batch": 4}  # of 128 tokens each
    training, marks = Training(build, lambda *_: torch.randn(4, 128, 512), **sizes, **options), []
    for step in training.steps(WARM_UP + STEPS + 1):
        sent = training._run.active().world.group.stats().bytes_sent
        marks.append((time.perf_counter(), sum(sent.values())))
        if step.number == WARM_UP:
            reset_peak()
        with step:
            for inputs in step.batches:
                step.backward(step.model(inputs).square().mean())
            step.clip_grad_norm_(1.0)
            step.optimizer.step()
    times, sent = zip(*marks[WARM_UP:], strict=True)
    step = statistics.median(b - a for a, b in itertools.pairwise(times))
    return 1e3 * step, peak_mib(), (sent[-1] - sent[0]) / STEPS / 1e6


def cost_rows():
    for sharded, batches in (False, 1), (False, 4), (True, 1):
        found = {False: [], True: []}
        for _, exact in itertools.product(range(ROUNDS), found):  # in turn, as the machine drifts
            work = lambda _, given=(sharded, batches), exact=exact: time_steps(*given, exact=exact)  # noqa: E731
            found[exact].append(in_cluster(TASKS, work, lambda workers: workers[0].result()))
        usual, exact = (
            [*map(statistics.median, zip(*each, strict=True))] for each in found.values()
        )
        times, *rest = (f"{figure(a)} / {figure(b)}" for a, b in zip(exact, usual, strict=True))
        yield (
            "FSDP2" if sharded else "replicated",
            batches,
            times,
            f"{exact[0] / usual[0]:.2f}",
            *rest,
        )


def weights_after(name, dtype, tasks, *, has_kill=False):
    def work(task):
        def reach(point, step, _):
            if has_kill and (task, step.number) == ("w1", LONG_RUN // 10):
                die()

        training = exact_jobs.make_training("replicated", name, dtype, exact=False)
        for step in training.steps(LONG_RUN):
            exact_jobs.run_step(step, reach)
        return torch.cat(
            [t.flatten().double() for t in training.state_dict()["model"].values()]
        ).numpy()

    return torch.from_numpy(in_cluster(tasks, work, lambda workers: workers[0].result()))


def rounding_rows():
    for name, dtype in itertools.product(("llama", "mixtral"), ("float32", "bfloat16")):
        calm = weights_after(name, dtype, 3)
        others = weights_after(name, dtype, 3, has_kill=True), weights_after(name, dtype, 2)
        yield name.title(), dtype, *(f"{(each - calm).norm() / calm.norm():.0e}" for each in others)


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    headings = ["model", "micro-batches a task", "ms", "ratio", "peak MiB", "MB sent"]
    table("A step with micro-batches of 512 tokens: exact / ordinary", headings, cost_rows())
    headings = ["model", "type", "one kill", "2 tasks against 3"]
    table(f"How far apart ordinary runs are after {LONG_RUN} steps", headings, rounding_rows())


if __name__ == "__main__":
    main()
